import { useState } from "preact/hooks";
import { type Params, useLoad } from "../../shell/api";
import { percent, STATISTICS, short } from "../numbers";
import { Name, Prose } from "../Prose";
import { t } from "../strings";
import type { Preview, TensorRow } from "../types";
import type { View } from "../view";
import { Facts } from "./parts";
import { TensorPreview } from "./TensorPreview";

const IN_HEAD = ["dtype", "shape"];
const LONGEST_NUMBER = 9;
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
  const differs = row.names.length > 1 && row.names.every(Boolean) && head[0] !== head[1];
  // A weight may be on one side only.
  const shown = row.names[own] ? own : 1 - own in row.names ? 1 - own : own;
  const isInferring = view.sheet.shapesPending && !view.inferredEnds.value;
  const { shape, value, dtype } = row.fields[shown];
  const names = [...new Set(row.fields.flatMap(Object.keys))].filter((name) => differs || !IN_HEAD.includes(name));
  // A statistic's relative error goes in its row, unless it is that of the elements.
  const inline =
    "Cosine" in row.errors ? [] : STATISTICS.map((name) => `${name}RelativeErr`).filter((name) => name in row.errors);
  const others = Object.entries(row.errors).filter(([name]) => !inline.includes(name));
  const tree = view.trees[where.side];
  return (
    <div class="tensor">
      <header>
        <b>
          <Name text={row.names[shown]} />
        </b>
        {shown !== own && <span class="muted">{t().onlyIn[sides[shown]]}</span>}
        <span class="mono">
          <Name text={head[shown]} />
          {!shape && !value && dtype !== "control" && ` ${isInferring ? t().inferringShape : t().unknownShape}`}
        </span>
      </header>
      {row.neighbours[own].map((entry) => (
        <button
          key={entry}
          type="button"
          class="link neighbour"
          onClick={() => view.reveal({ side: where.side, entry })}
        >
          <Name text={`${where.role === "outputs" ? "↓" : "↑"} ${tree.title(entry)}`} />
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
                  <Cell key={side} text={row.fields[at][name]} isStatistic={STATISTICS.includes(name)} />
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
                <Prose text={value} />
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
      {looking && <LoadedLook view={view} where={where} />}
    </div>
  );
}

function brief(error = ""): string {
  const share = /^([\d.e+-]+)%/.exec(error);
  return share ? percent(Number(share[1]) / 100) : error;
}

/** A statistic keeps the file's digits if they fit. */
function Cell({ text = "–", isStatistic }: { text?: string; isStatistic: boolean }) {
  if (isBroken(text)) return <td class="problem">{text}</td>;
  if (!isStatistic || Number.isNaN(Number(text))) {
    return (
      <td class="setting">
        <Prose text={text} />
      </td>
    );
  }
  const shorter = [7, 6, 5, 4, 3].map((digits) => short(Number(text), digits));
  return <td title={text}>{[text, ...shorter].find((form) => form.length <= LONGEST_NUMBER) ?? shorter.at(-1)}</td>;
}

function LoadedLook({ view, where }: { view: View; where: Params }) {
  const { data, error } = useLoad((signal) => view.ask<Preview>("look", where, signal), []);
  if (error) return <p class="problem">{error.message}</p>;
  return data ? <TensorPreview preview={data} /> : <div class="spinner" />;
}
