import { linkTo, route } from "../../shell/route";
import type { Numeric } from "../catalog";
import { identity } from "../columns";
import { number, shown } from "../format";
import { Card, Code, RunName, useParts } from "../parts";
import { t as common } from "../strings";
import { t } from "./strings";

interface Split {
  /** How many curves have a step in common with the first run's. */
  shared: number;
  step: number | null;
  /** The commands that capture both runs there. */
  commands: string[];
  curves: { tag: string; parts_at: number; apart_at: number | null; values: Numeric[] }[];
}

export interface Compared {
  names: string[];
  /** By fact, a value for each run. */
  differences: Record<string, unknown[]>;
  same: number;
  /** Of each run but the first. */
  splits: Split[];
}

interface Props {
  compared: Compared;
  brief: boolean;
}

const BRIEF_ROWS = 5;
const MOST_HINTS = 10;

/** Causes come before results. */
const tier = (key: string) =>
  key.startsWith("config.") ? 0 : /^(metrics\.|status|checkpoints|error|command|host)/.test(key) ? 2 : 1;

const isMain = (key: string) => /^(status|error|metrics\..*(loss|acc))/i.test(key);

export function Differences({ compared, brief, onBaseline }: Props & { onBaseline(name: string): void }) {
  // A package that only some runs happened to import is no difference between them.
  const isReal = ([key, values]: [string, unknown[]]) =>
    !key.startsWith("packages.") || new Set(values.filter(Boolean)).size > 1;
  const facts = Object.entries(compared.differences)
    .filter(isReal)
    .sort(([a], [b]) => tier(a) - tier(b) || +isMain(b) - +isMain(a));
  const [part, more] = useParts(facts, brief ? BRIEF_ROWS : 60);
  if (!facts.length) return <Card title={t().differs} hint={t().nothingDiffers} />;
  const rest = facts.length > part.length && (
    <a href={linkTo({ ...route.value, tab: "differences" })}>{common().showMore(facts.length - part.length)}</a>
  );
  return (
    <Card title={t().differs} hint={t().same(compared.same)} tools={brief && rest}>
      <div class="run-table run-differences">
        <table class="table">
          <thead>
            <tr>
              <td />
              {compared.names.map((name, at) => (
                <th key={name}>
                  <RunName name={name} />
                  {!brief && (
                    <button type="button" class="chip" disabled={!at} onClick={() => onBaseline(name)}>
                      {at ? t().makeBaseline : t().baseline}
                    </button>
                  )}
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            {part.map(([key, values]) => (
              <tr key={key}>
                <th>{key}</th>
                {values.map((value, at) => {
                  const text = key === "pipeline" && Array.isArray(value) ? value.join(", ") : shown(value);
                  const isMarked = tier(key) < 2 && identity(value) !== identity(values[0]);
                  return <td key={compared.names[at]}>{isMarked ? <mark>{text}</mark> : text}</td>;
                })}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      {!brief && more}
    </Card>
  );
}

export function Splits({ compared: { names, splits }, brief }: Props) {
  const most = splits.length > 1 && (brief || splits.length > 3) ? 1 : brief ? BRIEF_ROWS - 1 : undefined;
  return (
    <Card title={t().split} hint={t().splitHint(names[0])}>
      <div class="run-table">
        <table class="table run-splits">
          <thead>
            <tr>
              <th>{t().curve}</th>
              <th class="figure">{t().firstDiffers}</th>
              <th class="figure">{t().valuesThere}</th>
              <th class="figure">{t().clearly}</th>
            </tr>
          </thead>
          {splits.map(({ shared, step, curves }, at) => (
            <tbody key={names[at + 1]}>
              <tr>
                <th colSpan={4}>
                  <RunName name={names[at + 1]} />{" "}
                  {step !== null ? t().partsAt(number(step)) : shared ? t().agrees : t().unshared}
                </th>
              </tr>
              {curves.slice(0, most).map((curve) => (
                <tr key={curve.tag}>
                  <td>{curve.tag}</td>
                  <td class="figure">{number(curve.parts_at)}</td>
                  <td class="figure">{toldApart(curve.values)}</td>
                  <td class="figure">{curve.apart_at === null ? t().never : number(curve.apart_at)}</td>
                </tr>
              ))}
            </tbody>
          ))}
        </table>
      </div>
      {splits.slice(0, brief ? 1 : MOST_HINTS).map(
        ({ commands }, at) =>
          commands.length > 0 && (
            <details key={names[at + 1]} class="run-capture" open={!brief && !at}>
              <summary>{t().findWhy(names[at + 1])}</summary>
              <p class="muted">{t().captureHint}</p>
              <Code text={commands.join("\n")} />
            </details>
          ),
      )}
    </Card>
  );
}

function toldApart([first, second]: Numeric[]): string {
  const digits = number(first) === number(second) ? 8 : 4;
  return `${number(first, digits)} → ${number(second, digits)}`;
}
