import { computed } from "@preact/signals";
import { translated } from "../../shell/messages";
import { addressed, NAMES, oneOf, TEXT } from "../address";
import { folded, isContinued } from "../attempts";
import { type Row, rows } from "../catalog";
import { allMetrics, allSettings, cell, label } from "../columns";
import { toNumber } from "../format";
import { ORDER, sorted } from "../sorting";

export const search = addressed("search", TEXT);
export const facet = addressed("only", oneOf("all", "running", "findings", "failed"));
export const order = addressed("sort", ORDER);
/** The ticked runs, which are also those of the comparison. */
export const chosen = addressed("runs", NAMES);

export const FACETS = {
  all: () => true,
  running: (row: Row) => row.status === "running",
  findings: (row: Row) => row.findings.length > 0,
  // A job that was preempted and taken up again has not failed.
  failed: (row: Row) => (row.status === "failed" || row.status === "killed") && !isContinued(row),
};

const OWN = ["name", "status", "tool", "step", "findings", "tag"];
const CONDITION = /^([^<>=!]+)(<=|>=|!=|==|=|<|>)(.*)$/;

/** Words and conditions such as lr<0.1, which must all hold. `unknown` is a key that no run has. */
export const query = computed(() => {
  const tests: ((row: Row) => boolean)[] = [];
  let unknown: string | undefined;
  const terms = search.value.replace(/\s*([<>=!]=?)\s*/g, "$1").match(/(?:[^\s"]|"[^"]*"?)+/g) ?? [];
  for (const term of terms.map((quoted) => quoted.replaceAll('"', ""))) {
    const [, key, relation, wanted] = CONDITION.exec(term) ?? [];
    const columns = key ? columnsNamed(key) : [];
    const columnFor = (row: Row) => columns.find((column) => OWN.includes(column) || cell(row, column) !== undefined);
    // Folders are often named like conditions, as "lr=0.1" is.
    if (columns.length) tests.push((row) => !wanted || holds(row, columnFor(row) ?? columns[0], relation, wanted));
    else tests.push((row) => wordsOf(row).includes(term.toLowerCase()));
    if (key && !columns.length) unknown ??= key;
  }
  return { tests, unknown };
});

export const matching = computed(() =>
  rows.value.filter((row) => FACETS[facet.value](row) && query.value.tests.every((test) => test(row))),
);

export const shownRows = computed(() => folded(sorted(matching.value, order.value, cell)));

/** The best first. Runs may keep one name in different places, or spell it in another letter case. */
function columnsNamed(key: string): string[] {
  const columns = [...OWN, ...allSettings.value, ...allMetrics.value];
  const named = (spell: (name: string) => string) =>
    columns.filter((column) => spell(column) === spell(key) || spell(label(column)) === spell(key));
  const isRecorded = key.startsWith("recorded.") && columns.includes(`config.${label(key)}`);
  return isRecorded ? [key] : [...named((name) => name), ...named((name) => name.toLowerCase())];
}

function wordsOf(row: Row): string {
  const findings = row.findings.flatMap(({ title }) => [title, translated(title)]);
  const settings = Object.values({ ...row.recorded, ...row.config }).filter((value) => typeof value === "string");
  return [row.name, row.notes.note, ...row.notes.tags, ...findings, ...settings].join("\n").toLowerCase();
}

function holds(row: Row, column: string, relation: string, wanted: string): boolean {
  const value = cell(row, column);
  if (relation.includes("<") || relation.includes(">")) {
    const [found, limit] = [toNumber(value) ?? Number.NaN, Number(wanted)];
    return (relation[0] === "<" ? found < limit : found > limit) || (relation.length > 1 && found === limit);
  }
  const kinds = row.findings.map((finding) => finding.kind);
  const candidates = column === "tag" ? row.notes.tags : column === "findings" ? [value, ...kinds] : [value];
  return candidates.some((candidate) => equals(candidate, wanted)) === (relation !== "!=");
}

function equals(value: unknown, wanted: string): boolean {
  if (typeof value === "number") return Math.abs(value - Number(wanted)) <= 1e-7 * Math.abs(value);
  const pattern = wanted.replace(/[^\w*]/g, "\\$&").replace(/\*+/g, ".*");
  return new RegExp(`^${pattern}$`, "i").test(String(value ?? "none"));
}
