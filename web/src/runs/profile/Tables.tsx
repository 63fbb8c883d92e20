import { useState } from "preact/hooks";
import { Icon } from "../../shell/Icon";
import { addressed } from "../address";
import { bytes, duration, number, percent } from "../format";
import { Bar, useParts } from "../parts";
import { ORDER, SortingHeading, sorted } from "../sorting";
import { t } from "./strings";

interface Cost {
  calls: number;
  seconds: number;
  backward_seconds: number;
  bytes: number;
}

export interface ModuleRow extends Cost {
  module: string;
  type: string;
  self_seconds: number;
  forward_seconds: number;
}

export interface OperatorRow extends Cost {
  operator: string;
}

/** A module that takes this much of a step starts out open. */
const NOTABLE = 0.15;

const order = addressed("order", ORDER);
const fieldOf = (row: Cost, column: string) => row[column as keyof Cost];

type Column = [heading: string, field: keyof ModuleRow | keyof OperatorRow];

const parentOf = (module: string) => module.slice(0, Math.max(module.lastIndexOf("."), 0));

/** `rows` has each module before those in it, and the model itself as "". */
export function Modules({ rows, whole }: { rows: ModuleRow[]; whole: number }) {
  const [toggled, setToggled] = useState<ReadonlyMap<string, boolean>>(new Map());
  const parents = new Set(rows.filter(({ module }) => module).map(({ module }) => parentOf(module)));
  const isOpen = ({ module, seconds }: ModuleRow) => toggled.get(module) ?? (!module || seconds >= NOTABLE * whole);
  const closed = new Set<string>();
  const visible = sortedAsTree(rows).filter((row) => {
    const isHidden = row.module !== "" && closed.has(parentOf(row.module));
    if (isHidden || !isOpen(row)) closed.add(row.module);
    return !isHidden;
  });
  const [part, more] = useParts(visible, 200);
  return (
    <div class="run-card run-table">
      <table class="table">
        <Headings
          name={[t().module, "module"]}
          time={[t().time, "seconds"]}
          more={[
            [t().own, "self_seconds"],
            [t().phases.forward, "forward_seconds"],
          ]}
        />
        <tbody>
          {part.map((row) => (
            <tr key={row.module}>
              <td>
                <span
                  class="run-module"
                  style={{ marginLeft: `${row.module ? 16 * row.module.split(".").length : 0}px` }}
                >
                  {parents.has(row.module) && (
                    <button
                      type="button"
                      aria-label={t().toggle(row.module)}
                      aria-expanded={isOpen(row)}
                      onClick={() => setToggled(new Map(toggled).set(row.module, !isOpen(row)))}
                    >
                      <Icon name={isOpen(row) ? "down" : "right"} size={12} />
                    </button>
                  )}
                  {row.module || t().wholeModel} <small class="muted">{row.type}</small>
                </span>
              </td>
              <Figures cost={row} seconds={row.seconds} whole={whole} more={[row.self_seconds, row.forward_seconds]} />
            </tr>
          ))}
        </tbody>
      </table>
      {more}
    </div>
  );
}

/** Each module stays under the one that holds it. */
function sortedAsTree(rows: ModuleRow[]): ModuleRow[] {
  if (!order.value) return rows;
  const known = new Set(rows.map(({ module }) => module));
  const children = new Map<string | undefined, ModuleRow[]>();
  for (const row of sorted(rows, order.value, fieldOf)) {
    const parent = row.module && known.has(parentOf(row.module)) ? parentOf(row.module) : undefined;
    children.set(parent, [...(children.get(parent) ?? []), row]);
  }
  const below = (parent?: string): ModuleRow[] =>
    children.get(parent)?.flatMap((row) => [row, ...below(row.module)]) ?? [];
  return below();
}

/** By their own time, so that a container does not stand above the layers in it. */
export function Layers({ rows, whole }: { rows: ModuleRow[]; whole: number }) {
  const slowest = rows.filter((row) => row.self_seconds > 0).sort((a, b) => b.self_seconds - a.self_seconds);
  const [part, more] = useParts(sorted(slowest, order.value, fieldOf), 50);
  return (
    <div class="run-card run-table">
      <table class="table">
        <Headings
          name={[t().module, "module"]}
          time={[t().own, "self_seconds"]}
          more={[
            [t().time, "seconds"],
            [t().phases.forward, "forward_seconds"],
          ]}
        />
        <tbody>
          {part.map((row) => (
            <tr key={row.module}>
              <td>
                {row.module || t().wholeModel} <small class="muted">{row.type}</small>
              </td>
              <Figures cost={row} seconds={row.self_seconds} whole={whole} more={[row.seconds, row.forward_seconds]} />
            </tr>
          ))}
        </tbody>
      </table>
      {more}
    </div>
  );
}

export function Operators({ rows, whole }: { rows: OperatorRow[]; whole: number }) {
  const [part, more] = useParts(sorted(rows, order.value, fieldOf), 50);
  return (
    <div class="run-card run-table">
      <table class="table">
        <Headings name={[t().operator, "operator"]} time={[t().time, "seconds"]} more={[]} />
        <tbody>
          {part.map((row) => (
            <tr key={row.operator}>
              <td class="mono">{row.operator}</td>
              <Figures cost={row} seconds={row.seconds} whole={whole} more={[]} />
            </tr>
          ))}
        </tbody>
      </table>
      {more}
    </div>
  );
}

function Headings({ name, time, more }: { name: Column; time: Column; more: Column[] }) {
  const last: Column[] = [
    [t().phases.backward, "backward_seconds"],
    [t().allocated, "bytes"],
    [t().calls, "calls"],
  ];
  const figure = ([text, column]: Column) => (
    <SortingHeading key={column} {...{ order, column, text }} kind="figure" largestFirst />
  );
  return (
    <thead>
      <tr>
        <SortingHeading order={order} text={name[0]} column={name[1]} />
        {figure(time)}
        <td colSpan={2} />
        {[...more, ...last].map(figure)}
      </tr>
    </thead>
  );
}

function Figures({ cost, seconds, whole, more }: { cost: Cost; seconds: number; whole: number; more: number[] }) {
  const texts = [...[...more, cost.backward_seconds].map(duration), bytes(cost.bytes), number(cost.calls)];
  return (
    <>
      <td class="figure">{duration(seconds)}</td>
      <td class="bar">
        <Bar share={seconds / whole} />
      </td>
      <td class="figure muted">{percent(Math.round((1000 * seconds) / whole) / 1000)}</td>
      {texts.map((text, column) => (
        <td key={column} class="figure">
          {text}
        </td>
      ))}
    </>
  );
}
