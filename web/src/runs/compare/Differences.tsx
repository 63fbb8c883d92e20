import { useRef } from "preact/hooks";
import { linkTo, route } from "../../shell/route";
import type { Numeric } from "../catalog";
import { identity } from "../columns";
import { number, shown } from "../format";
import { Card, Code, RunName, useParts } from "../parts";
import { useSize } from "../sizing";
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

type Fact = [key: string, values: unknown[]];

const BRIEF_ROWS = 5;
const MOST_HINTS = 10;

/** Causes come before results. */
const tier = (key: string) =>
  key.startsWith("config.") ? 0 : /^(metrics\.|status|checkpoints|error|command|host)/.test(key) ? 2 : 1;

const isFigure = (value: unknown) => typeof value === "number" || /^[-+.\de]{1,24}$/.test(String(value));
const isMain = (key: string) => /^(status|error|metrics\..*(loss|acc))/i.test(key);

export function Differences({ compared, brief, onBaseline }: Props & { onBaseline(name: string): void }) {
  // A package that only some runs happened to import is no difference between them.
  const isReal = ([key, values]: Fact) => !key.startsWith("packages.") || new Set(values.filter(Boolean)).size > 1;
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
      <Facts names={compared.names} facts={part} onBaseline={brief ? undefined : onBaseline} />
      {!brief && more}
    </Card>
  );
}

/** In pixels, for a fact's name, a character, and the space around a value. */
const [NAME_WIDTH, CHARACTER_WIDTH, MARGINS] = [170, 8, 34];

/** A column for each run while they all fit. Otherwise a fact's values are listed under it, so that none is cut. */
function Facts({ names, facts, onBaseline }: { names: string[]; facts: Fact[]; onBaseline?(name: string): void }) {
  const area = useRef<HTMLDivElement>(null);
  const { width } = useSize(area);
  const texts = facts.map(textsOf);
  const lengths = facts.flatMap(([, values], row) =>
    values.map((value, at) => (isFigure(value) ? texts[row][at].length : 0)),
  );
  const needed = NAME_WIDTH + names.length * (MARGINS + CHARACTER_WIDTH * lengths.reduce((a, b) => Math.max(a, b), 8));
  const isListed = width > 0 && needed > width;
  return (
    <div ref={area} class={isListed ? "run-differences listed" : "run-differences"}>
      <table class="table">
        <thead hidden={isListed && !onBaseline}>
          <tr>
            <td />
            {names.map((name, at) => (
              <th key={name}>
                <RunName name={name} />
                {onBaseline && (
                  <button type="button" class="chip" disabled={!at} onClick={() => onBaseline(name)}>
                    {at ? t().makeBaseline : t().baseline}
                  </button>
                )}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {facts.map(([key, values], row) => (
            <tr key={key}>
              <th>{key}</th>
              {values.map((value, at) => {
                const isMarked = tier(key) < 2 && identity(value) !== identity(values[0]);
                const Value = isMarked ? "mark" : "span";
                return (
                  <td key={names[at]}>
                    {isListed && <RunName name={names[at]} />}
                    <Value class={isFigure(value) ? "whole" : undefined}>{texts[row][at]}</Value>
                  </td>
                );
              })}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

/** Numbers that differ get the digits that show it. */
function textsOf([key, values]: Fact): string[] {
  const texts = values.map((value) => (key === "pipeline" && Array.isArray(value) ? value.join(", ") : shown(value)));
  const areTold = new Set(texts).size === new Set(values.map(identity)).size;
  return areTold ? texts : values.map((value, at) => (typeof value === "number" ? String(value) : texts[at]));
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

function toldApart([first, second]: Numeric[]) {
  const digits = number(first) === number(second) ? 8 : 4;
  return (
    <>
      <span class="whole">{number(first, digits)}</span> <span class="whole">→ {number(second, digits)}</span>
    </>
  );
}
