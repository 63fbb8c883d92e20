import { Empty } from "../../shell/States";
import { attemptsOf, isEarlier } from "../attempts";
import { rows as everyRow, type Row } from "../catalog";
import { cell, label } from "../columns";
import { number } from "../format";
import { FindingChips } from "../list/RunTable";
import { Code, RunName, StatusMark } from "../parts";
import { t } from "./strings";

const partsOf = (path: string) => path.split(/[/\\]/).filter(Boolean).reverse();

/** A folder of runs may have been moved since, so the parent is the run whose path ends most like the recorded one. */
function parentOf(row: Row, all: Row[]): Row | string | undefined {
  if (row.parent) return attemptsOf(row).find(({ attempt }) => attempt === row.parent?.attempt);
  if (!row.resumed) return undefined;
  const { run, time = Number.POSITIVE_INFINITY } = row.resumed;
  const [recorded, folders] = [partsOf(run), all.filter((each) => !isEarlier(each))];
  const likeness = folders.map(({ path }) => [...partsOf(path), ""].findIndex((part, at) => part !== recorded[at]));
  const most = Math.max(...likeness);
  const best = folders.filter((_, at) => likeness[at] === most);
  if (best.length > 1 || most < partsOf(best[0].name).length) return run;
  if (best[0].name === row.latest) return undefined;
  // The checkpoint is from the first attempt that was still being written when it was saved.
  return attemptsOf(best[0]).findLast(({ updated }) => Number(updated) >= time) ?? best[0];
}

export function Family({ rows, metric }: { rows: Row[]; metric?: string }) {
  const parents = new Map(everyRow.value.map((row) => [row, parentOf(row, everyRow.value)]));
  const rootOf = (member: Row | string, seen = new Set<Row | string>()): Row | string => {
    const parent = typeof member === "string" ? undefined : parents.get(member);
    return parent && !seen.has(member) ? rootOf(parent, seen.add(member)) : member;
  };
  const childrenOf = (member: Row | string) => everyRow.value.filter((row) => parents.get(row) === member);
  const begetters = new Set(parents.values());
  const roots = [...new Set(rows.map((row) => rootOf(row)))].filter((root) => begetters.has(root));
  if (!roots.length) {
    return (
      <Empty title={t().noFamily} hint={t().noFamilyHint}>
        <Code text={'layerglass.watch(model, optimizer, "runs/second", resume="runs/first")'} />
      </Empty>
    );
  }
  const branch = (member: Row | string, above: (Row | string)[]) => (
    <li key={typeof member === "string" ? member : member.name}>
      {typeof member === "string" ? (
        <div>
          <span class="mono">{member}</span> <span class="chip">{t().elsewhere}</span>
        </div>
      ) : (
        <div>
          {above.length > 0 && (
            <span class="chip">{t().fromStep(number(member.resumed?.step ?? member.parent?.step))}</span>
          )}
          <RunName name={member.name} />
          <StatusMark status={member.status} />
          {metric && cell(member, metric) !== undefined && (
            <span class="muted">{`${label(metric)} ${number(cell(member, metric) as number)}`}</span>
          )}
          <FindingChips row={member} />
        </div>
      )}
      <ul>{childrenOf(member).map((child) => !above.includes(child) && branch(child, [...above, member]))}</ul>
    </li>
  );
  return <ul class="run-card run-family">{roots.map((root) => branch(root, []))}</ul>;
}
