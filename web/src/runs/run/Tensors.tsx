import { get, useLoad } from "../../shell/api";
import { TEXT, useAddressed } from "../address";
import type { Numeric } from "../catalog";
import { number } from "../format";
import type { RunProps } from "./details";
import { Gallery } from "./Gallery";
import { type Entry, Stepped } from "./Media";
import { t } from "./strings";

interface Window {
  dtype: string;
  shape: number[];
  /** The index on each axis at which the cells begin. */
  start: number[];
  statistics: Partial<Record<"min" | "max" | "mean" | "std", number>>;
  nonfinite: number;
  cells: Numeric[][];
}

export function Tensors(run: RunProps) {
  const card = (tag: string) => (
    <Stepped key={tag} run={run.name} tag={tag} kind="tensor">
      {(entry) => <Tensor {...entry} />}
    </Stepped>
  );
  return <Gallery {...run} kind="tensor" card={card} />;
}

function Tensor(entry: Entry) {
  const [wanted, setWanted] = useAddressed(`from.${entry.tag}`, TEXT);
  const { data, error } = useLoad(
    (signal) => get<Window>("runs/tensor", { ...entry, start: wanted }, signal),
    [entry.position, wanted],
  );
  if (!data) return <p class="run-hint">{error?.message}</p>;
  const { shape, start, statistics, cells } = data;
  const largest = Math.max(Math.abs(statistics.min ?? 0), Math.abs(statistics.max ?? 0)) || 1;
  const [firstRow, firstColumn] = [0, 0, ...start].slice(-2);
  const isWhole = cells.length * (cells[0]?.length ?? 0) === shape.reduce((count, size) => count * size, 1);
  const move = (axis: number, index: number) => setWanted(start.with(axis, Math.max(Math.floor(index) || 0, 0)).join());
  return (
    <>
      <p class="run-chips">
        <span class="chip mono">{`${data.dtype}[${shape.join(", ")}]`}</span>
        {Object.entries(statistics).map(([key, value]) => (
          <span key={key} class="chip">{`${key} ${number(value)}`}</span>
        ))}
        {data.nonfinite > 0 && <span class="chip danger">{t().nonfinite(number(data.nonfinite))}</span>}
      </p>
      {!isWhole && (
        <p class="run-chips">
          <span class="muted">{t().showFrom}</span>
          {shape.map((size, axis) => (
            <input
              key={axis}
              class="field run-index"
              type="number"
              aria-label={t().axisIndex(axis)}
              min={0}
              max={size - 1}
              value={start[axis]}
              onInput={(event) => move(axis, event.currentTarget.valueAsNumber)}
            />
          ))}
        </p>
      )}
      <div class="run-tensor">
        <table>
          <thead>
            <tr>
              <td />
              {cells[0]?.map((_, column) => (
                <th key={column}>{firstColumn + column}</th>
              ))}
            </tr>
          </thead>
          <tbody>
            {cells.map((values, row) => (
              <tr key={row}>
                <th>{firstRow + row}</th>
                {values.map((value, column) => (
                  <td
                    key={column}
                    title={String(value)}
                    class={typeof value === "number" ? undefined : "not-finite"}
                    style={{ background: tint(value, largest) }}
                  >
                    {number(value, 3)}
                  </td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
    </>
  );
}

function tint(value: Numeric, largest: number): string {
  if (typeof value !== "number") return "var(--danger-soft)";
  return `color-mix(in srgb, var(--series-${value < 0 ? 2 : 1}) ${(55 * Math.abs(value)) / largest}%, transparent)`;
}
