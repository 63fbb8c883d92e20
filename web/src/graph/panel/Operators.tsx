import { useMemo } from "preact/hooks";
import { count } from "../numbers";
import { t } from "../strings";
import { OPERATOR } from "../tree";
import type { Sheet } from "../types";
import { FORGOTTEN, type View } from "../view";
import { Section } from "./parts";

const MOST_OPERATORS = 40;

/** How often each operator occurs. A click lists its nodes. */
export function Operators({ view }: { view: View }) {
  const { report, folded } = view.sheet;
  const { kinds, ops } = view.trees[0].data;
  const drawn = useMemo(() => {
    const counts = new Map<string, number>();
    for (const op of ops.filter((_, entry) => kinds[entry] === "call")) counts.set(op, (counts.get(op) ?? 0) + 1);
    return counts;
  }, [ops]);
  const tallies = view.sheet.tallies ?? { ops: [...drawn].sort((a, b) => b[1] - a[1]) };
  const list = (op: string, times: number) => {
    const unfolded = folded && (drawn.get(op) ?? 0) < times ? { ...FORGOTTEN, constants: "1" } : {};
    view.address.change({ ...unfolded, find: OPERATOR + op.replaceAll(" ", "_") });
  };
  return (
    <>
      {(Object.keys(tallies) as (keyof NonNullable<Sheet["tallies"]>)[]).map((place) => (
        <Section key={place} title={t().operators[place]} closed={!!report}>
          {tallies[place]?.slice(0, MOST_OPERATORS).map(([op, times], _, [[, most]]) => (
            <button key={op} type="button" class="tally" onClick={() => list(op, times)}>
              <span>{op}</span>
              <i style={{ width: `${(100 * times) / most}px` }} />
              <span class="muted">{count(times)}</span>
            </button>
          ))}
        </Section>
      ))}
    </>
  );
}
