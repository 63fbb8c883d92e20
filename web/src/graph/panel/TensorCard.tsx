import { useState } from "preact/hooks";
import { get, type Params, useLoad } from "../../shell/api";
import { STATISTICS } from "../numbers";
import { t } from "../strings";
import type { Preview, TensorRow } from "../types";
import type { View } from "../view";
import { Facts } from "./parts";
import { TensorPreview } from "./TensorPreview";

const IN_HEAD = ["dtype", "shape"];
const isBroken = (text = "") => /^-?(nan|inf)/i.test(text);

interface Props {
  view: View;
  row: TensorRow;
  /** Those that the row's columns belong to. */
  sides: number[];
  where: Params & { side: number; role: string };
}

export function TensorCard({ view, row, sides, where }: Props) {
  const [looking, setLooking] = useState(false);
  const own = sides.indexOf(where.side);
  const head = row.fields.map((fields) =>
    IN_HEAD.map((name) => fields[name] ?? "")
      .join(" ")
      .trim(),
  );
  const differs = head.length > 1 && head[0] !== head[1];
  const names = [...new Set(row.fields.flatMap(Object.keys))].filter((name) => differs || !IN_HEAD.includes(name));
  // A statistic's relative error goes in its row, unless it is that of the elements.
  const inline =
    "Cosine" in row.errors ? [] : STATISTICS.map((name) => `${name}RelativeErr`).filter((name) => name in row.errors);
  const others = Object.entries(row.errors).filter(([name]) => !inline.includes(name));
  const tree = view.trees[where.side];
  return (
    <div class="tensor">
      <header>
        <b>{row.names[own] || row.names[1 - own]}</b>
        <span class="mono">{head[own]}</span>
      </header>
      {row.neighbours[own].map((entry) => (
        <button
          key={entry}
          type="button"
          class="link neighbour"
          onClick={() => view.reveal({ side: where.side, entry })}
        >
          {`${where.role === "outputs" ? "↓" : "↑"} ${tree.title(entry)}`}
        </button>
      ))}
      {names.length > 0 && (
        <table class="numbers">
          {sides.length > 1 && (
            <thead>
              <tr>
                <td />
                {t().sides.map((name) => (
                  <th key={name}>{name}</th>
                ))}
                {inline.length > 0 && <th>{t().relativeError}</th>}
              </tr>
            </thead>
          )}
          <tbody>
            {names.map((name) => (
              <tr
                key={name}
                class={sides.length > 1 && row.fields[0][name] !== row.fields[1][name] ? "apart" : undefined}
              >
                <th>{name}</th>
                {sides.map((side, at) => (
                  <td key={side} class={isBroken(row.fields[at][name]) ? "problem" : undefined}>
                    {row.fields[at][name] ?? "–"}
                  </td>
                ))}
                {inline.length > 0 && sides.length > 1 && (
                  <td title={row.errors[`${name}RelativeErr`]}>{brief(row.errors[`${name}RelativeErr`])}</td>
                )}
              </tr>
            ))}
          </tbody>
        </table>
      )}
      {others.length > 0 && (
        <details class="more-errors" open={!inline.length}>
          <summary>{t().errorsInFile}</summary>
          <Facts
            rows={others.map(([name, value]) => [
              name,
              <span key={name} title={view.sheet.tips?.[name]}>
                {value}
              </span>,
            ])}
          />
        </details>
      )}
      {row.kept && !looking && (
        <button type="button" class="button small" onClick={() => setLooking(true)}>
          {t().showValues}
        </button>
      )}
      {looking && <LoadedLook params={{ ...view.params, ...where }} />}
    </div>
  );
}

function brief(error = ""): string {
  const share = /^([\d.e+-]+)%/.exec(error);
  return share ? `${Number(Number(share[1]).toPrecision(3))}%` : error;
}

function LoadedLook({ params }: { params: Params }) {
  const { data, error } = useLoad((signal) => get<Preview>("graphs/look", params, signal), []);
  if (error) return <p class="problem">{error.message}</p>;
  return data ? <TensorPreview preview={data} /> : <div class="spinner" />;
}
