import { computed, signal } from "@preact/signals";
import { folded, isContinued } from "../attempts";
import { type Row, rows } from "../catalog";
import { allMetrics, allSettings, cell, label } from "../columns";
import { toNumber } from "../format";

export const search = signal("");
export const facet = signal<"all" | "running" | "findings" | "failed">("all");
export const order = signal<{ column: string; descending: boolean } | undefined>(undefined);
export const chosen = signal<string[]>([]);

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
    const column = key && columnNamed(key);
    // Folders are often named like conditions, as "lr=0.1" is.
    if (column) tests.push((row) => !wanted || holds(row, column, relation, wanted));
    else tests.push((row) => wordsOf(row).includes(term.toLowerCase()));
    if (key && !column) unknown ??= key;
  }
  return { tests, unknown };
});

export const shownRows = computed(() => {
  const kept = rows.value.filter((row) => FACETS[facet.value](row) && query.value.tests.every((test) => test(row)));
  if (!order.value) return folded(kept);
  const { column, descending } = order.value;
  const keyed = kept.map((row) => ({ row, key: toNumber(cell(row, column)) ?? cell(row, column) }));
  const isMissing = (key: unknown) => key === undefined || key === null || Number.isNaN(key);
  const collator = new Intl.Collator("en", { numeric: true });
  keyed.sort((a, b) => {
    if (isMissing(a.key) || isMissing(b.key)) return +isMissing(a.key) - +isMissing(b.key);
    const areNumbers = typeof a.key === "number" && typeof b.key === "number";
    const sign = areNumbers ? Number(a.key) - Number(b.key) || 0 : collator.compare(`${a.key}`, `${b.key}`);
    return descending ? -sign : sign;
  });
  return folded(keyed.map(({ row }) => row));
});

function columnNamed(key: string): string | undefined {
  const columns = [...OWN, ...allSettings.value, ...allMetrics.value];
  const [exact, plain] = [key, key.toLowerCase()];
  return (
    columns.find((column) => column === exact || label(column) === exact) ??
    columns.find((column) => label(column).toLowerCase() === plain)
  );
}

function wordsOf(row: Row): string {
  const findings = row.findings.map((finding) => finding.title);
  const settings = Object.values(row.config).filter((value) => typeof value === "string");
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
