import { Icon } from "../../shell/Icon";
import { remembered } from "../../shell/remembered";
import { rows as everyRow, type Row, unread } from "../catalog";
import { Chart } from "../charts/Chart";
import { ResetZoom, Smoothing } from "../charts/Controls";
import type { LineSource } from "../charts/lines";
import { runColor } from "../colors";
import { label, listedMetrics, listedSettings } from "../columns";
import { compareLink } from "../links";
import { ColumnMenu, Filters, NoMatch } from "./Filters";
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
  const tags = listedMetrics.value.map(label).filter((tag) => charted.some((row) => row.curves.includes(tag)));
  // Runs of another tool or script may have none of those.
  for (const { curves, spark } of charted) {
    if (spark && tags.length < FEWEST_CHARTS && !tags.some((tag) => curves.includes(tag))) tags.push(spark.tag);
  }
  return (
    <>
      <div class="chart-grid strip">
        {tags.map((tag) => (
          <Chart
            key={tag}
            title={tag}
            sources={linesOf(
              charted.filter((row) => row.curves.includes(tag)),
              tag,
            )}
            legend={false}
            log={spansDecades(charted, tag)}
          />
        ))}
      </div>
      {wanted.length > charted.length && !unread.value && (
        <p class="run-hint">{t().chartsShow(charted.length, wanted.length)}</p>
      )}
    </>
  );
}

export function linesOf(rows: Row[], tag: string): LineSource[] {
  return rows.map(({ name }) => ({ run: name, tag, label: name, color: runColor(name) }));
}

/** On a linear scale, one run whose loss has blown up would press all others flat. */
export function spansDecades(rows: Row[], tag: string): boolean {
  const lasts = rows.filter((row) => row.curves.includes(tag)).map((row) => row.metrics[tag]);
  const finite = lasts.filter((last) => typeof last === "number");
  const hasBlownUp = rows.some((row) => row.findings.some(({ kind }) => /divergence|exploding/.test(kind)));
  const isWide = hasBlownUp || Math.max(...finite) > 100 * Math.min(...finite);
  return /loss|norm/i.test(tag) && isWide && finite.every((last) => last > 0);
}
