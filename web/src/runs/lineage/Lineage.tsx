import { useMemo, useState } from "preact/hooks";
import { Dialog } from "../../shell/Dialog";
import { navigate, route } from "../../shell/route";
import { byName, type Row } from "../catalog";
import { rampColor } from "../colors";
import { allMetrics, allSettings, cell, isIdentifier, isMetric, label } from "../columns";
import { compareLink } from "../links";
import { ColumnMenu, Filters, NoMatch } from "../list/Filters";
import { differing, listedMetrics, metrics as ownMetrics, settings as ownSettings, picked } from "../list/listed";
import { chosen, shownRows } from "../list/query";
import { RunTable } from "../list/RunTable";
import { t as listed } from "../list/strings";
import { Card, Segments } from "../parts";
import { Notes } from "../run/Notes";
import { dimensionOf } from "./dimensions";
import { Family } from "./Family";
import { Importance } from "./Importance";
import { Parallel } from "./Parallel";
import { Pipelines } from "./Pipelines";
import { isInRange, ranges } from "./ranges";
import { t } from "./strings";

const MOST_SETTINGS = 9;

export function Lineage() {
  const rows = shownRows.value;
  const [editing, setEditing] = useState<string>();
  const tab = route.value.tab === "pipelines" || route.value.tab === "family" ? route.value.tab : "table";
  const heldOut = listedMetrics.value.find((column) => /val|eval|test/i.test(label(column)));
  const metric: string | undefined =
    ownMetrics.value.find((column) => label(column) === route.value.tag) ?? heldOut ?? ownMetrics.value[0];
  const telling = useMemo(
    () => differing.value.filter((column) => !isIdentifier(column, rows)),
    [rows, differing.value],
  );
  // An axis with a range is always there, so that nothing unseen narrows the runs.
  const ranged = Object.keys(ranges.value).filter((column) =>
    [allSettings, allMetrics].some(({ value }) => value.includes(column)),
  );
  const usual = [...picked(ownSettings.value, telling.slice(0, MOST_SETTINGS)), ...listedMetrics.value];
  const columns = [...new Set([...usual, ...ranged])].filter((column) => column !== metric);
  const settings = columns.filter((column) => !isMetric(column));
  const metrics = [...columns.filter(isMetric), ...(metric ? [metric] : [])];
  const dimensions = useMemo(
    () => [...settings, ...metrics].map((column) => dimensionOf(column, rows)),
    [rows, ...settings, ...metrics],
  );

  const kept = rows.filter((row) => ranged.every((column) => isInRange(row, column)));
  const colorOf = useMemo(() => colorsBy(metric, rows), [metric, rows]);
  const edited = byName.value?.get(editing ?? "");
  const narrowed = ranged.length > 0 && (
    <>
      <span class="muted">{t().kept(kept.length, rows.length)}</span>
      <button type="button" class="button" onClick={() => (ranges.value = {})}>
        {t().clearBrushes}
      </button>
    </>
  );
  return (
    <div class="runs-scroller">
      <div class="runs-toolbar">
        <Filters />
        <span class="spacer" />
        <label class="run-picker">
          <span class="muted">{t().metric}</span>
          <select
            class="field"
            value={metric}
            onChange={(event) => navigate({ tag: label(event.currentTarget.value) }, { replace: true })}
          >
            {ownMetrics.value.map((column) => (
              <option key={column} value={column}>
                {label(column)}
              </option>
            ))}
          </select>
        </label>
        <ColumnMenu listed={[...settings, ...metrics]} />
        <a
          class="button primary"
          href={compareLink(chosen.value.length ? chosen.value : narrowed ? kept.map(({ name }) => name) : [])}
        >
          {listed().compare(chosen.value.length || kept.length)}
        </a>
      </div>
      {!rows.length && <NoMatch />}
      {rows.length > 0 && (
        <>
          <Card
            title={t().parallel}
            hint={dimensions.length ? t().parallelHint(label(metric ?? "–")) : t().nothingVaries}
            tools={narrowed}
          >
            {dimensions.length > 0 && <Parallel rows={rows} kept={kept} dimensions={dimensions} colorOf={colorOf} />}
          </Card>
          {metric && <Importance rows={kept} settings={telling} metric={metric} colorOf={colorOf} />}
          <div class="runs-toolbar">
            <Segments
              label={t().view}
              options={t().tabs}
              value={tab}
              onChange={(next) => navigate({ tab: next }, { replace: true })}
            />
          </div>
          {tab === "table" && (
            <RunTable rows={kept} columns={[...metrics.toReversed(), ...settings]} onEdit={setEditing} />
          )}
          {tab === "pipelines" && <Pipelines rows={kept} />}
          {tab === "family" && <Family rows={kept} metric={metric} />}
        </>
      )}
      {edited && (
        <Dialog title={t().editNotes(edited.name)} onClose={() => setEditing(undefined)}>
          <Notes row={edited} />
        </Dialog>
      )}
    </div>
  );
}

/** By rank, so that one run that has blown up does not leave all others in one colour. */
function colorsBy(metric: string | undefined, rows: Row[]): (row: Row) => string {
  const values = rows.map((row) => metric && cell(row, metric)).filter((value) => typeof value === "number");
  const ranks = new Map(
    values.sort((a, b) => a - b).map((value, at) => [value as unknown, at / Math.max(values.length - 1, 1)]),
  );
  return (row) => {
    const rank = metric ? ranks.get(cell(row, metric)) : undefined;
    return rank === undefined ? "var(--text-muted)" : rampColor(rank);
  };
}
