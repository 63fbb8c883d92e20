import { Icon } from "../../shell/Icon";
import { remembered } from "../../shell/remembered";
import { rows as everyRow, type Row, unread } from "../catalog";
import { Chart } from "../charts/Chart";
import { ResetZoom, Smoothing } from "../charts/Controls";
import { chartsOf, linesOf, spansDecades, titleOfChart } from "../charts/tags";
import { label, rankedTags } from "../columns";
import { compareLink } from "../links";
import { ColumnMenu, Filters, NoMatch } from "./Filters";
import { listedMetrics, listedSettings } from "./listed";
import { chosen, shownRows } from "./query";
import { RunTable } from "./RunTable";
import { t } from "./strings";

const MOST_CHARTED = 100;
const FEWEST_CHARTS = 3;
const showsCharts = remembered("runs.charts", true);

export function RunList() {
  const rows = shownRows.value;
  return (
    <div class="runs-scroller run-list">
      <div class="runs-toolbar">
        <Filters />
        <span class="spacer" />
        <ResetZoom />
        {showsCharts.value && <Smoothing />}
        <button
          type="button"
          class="button"
          aria-pressed={showsCharts.value}
          onClick={() => (showsCharts.value = !showsCharts.value)}
        >
          <Icon name="chart" />
          {t().charts}
        </button>
        <ColumnMenu />
        <a class="button primary" href={compareLink(chosen.value)}>
          {t().compare(chosen.value.length)}
        </a>
      </div>
      {rows.length > 0 && showsCharts.value && <MetricCharts rows={rows} />}
      {rows.length ? <RunTable rows={rows} columns={[...listedMetrics.value, ...listedSettings.value]} /> : <NoMatch />}
    </div>
  );
}

function MetricCharts({ rows }: { rows: Row[] }) {
  // A ticked attempt stays in the charts when it is folded away.
  const listed = new Set(rows.map(({ name }) => name));
  const picked = everyRow.value.filter(
    ({ name, latest }) => chosen.value.includes(name) && (listed.has(name) || listed.has(latest)),
  );
  const wanted = picked.length ? picked : rows;
  const charted = wanted.slice(0, MOST_CHARTED);
  const charts = chartsOf(rankedTags(charted.map(({ curves }) => curves)), charted);
  const chartOf = (tag: string) => charts.find((tags) => tags.includes(tag));
  const shown = new Set(
    listedMetrics.value
      .map(label)
      .map(chartOf)
      .filter((tags) => !!tags),
  );
  // Runs of another tool or script may have none of those.
  for (const { curves, spark } of charted) {
    const own = spark && shown.size < FEWEST_CHARTS && chartOf(spark.tag);
    if (own && ![...shown].flat().some((tag) => curves.includes(tag))) shown.add(own);
  }
  return (
    <>
      <div class="chart-grid strip">
        {[...shown].map((tags) => (
          <Chart
            key={tags[0]}
            title={titleOfChart(tags)}
            sources={linesOf(charted, tags)}
            legend={false}
            log={spansDecades(charted, tags)}
          />
        ))}
      </div>
      {wanted.length > charted.length && !unread.value && (
        <p class="run-hint">{t().chartsShow(charted.length, wanted.length)}</p>
      )}
    </>
  );
}
