import { computed } from "@preact/signals";
import { type Row, rows } from "./catalog";

/** A column is "config.KEY", "recorded.KEY", "metric.TAG", or the name of a field of the row. */
export function cell(row: Row, column: string): unknown {
  const dot = column.indexOf(".");
  if (dot < 0) return column === "findings" ? row.findings.length : row[column as keyof Row];
  // One run names its optimizer in its config, and of another it was recorded.
  const groups = isMetric(column)
    ? [row.metrics]
    : column.startsWith("config.")
      ? [row.config, row.recorded]
      : [row.recorded];
  const key = column.slice(dot + 1);
  return groups.find((group) => Object.hasOwn(group, key))?.[key];
}

export const label = (column: string) => column.slice(column.indexOf(".") + 1);

export const isMetric = (column: string) => column.startsWith("metric.");
export const identity = (value: unknown) => (typeof value === "number" ? String(value) : JSON.stringify(value ?? null));

/** A recorded fact has a column of its own only if no config has a key of its name. */
export function settingsOf(among: Row[]): string[] {
  const columns = new Map<string, string>();
  for (const group of ["config", "recorded"] as const) {
    for (const row of among) for (const key in row[group]) if (!columns.has(key)) columns.set(key, `${group}.${key}`);
  }
  return [...columns.values()];
}

export const allSettings = computed(() => settingsOf(rows.value));

/** Text that each run has to itself, such as its output folder, tells runs apart but explains nothing. */
export function isIdentifier(column: string, among: Row[]): boolean {
  const values = among.map((row) => cell(row, column)).filter((value) => value !== undefined);
  const areNames = values.every((value) => typeof value === "string") && new Set(values).size === values.length;
  const isSoNamed = values.length > 1 && /name|dir|path|folder|\bid\b|_id/i.test(label(column));
  return areNames && (isSoNamed || (values.length > 4 && values.length === among.length));
}

/** These follow from the config, but a warm-up or a width stands between. */
const DERIVED = ["recorded.learning_rate", "recorded.parameters"];

/** Those that differ between the runs, the sweep's own first. A recorded fact that repeats the config is left out. */
export function differingSettings(among: Row[]): string[] {
  const seen = new Set<string>();
  const found: { column: string; rank: number }[] = [];
  const [configured, recorded] = (["config", "recorded"] as const).map(
    (group) => new Set(among.filter((row) => Object.keys(row[group]).length)),
  );
  for (const column of settingsOf(among)) {
    const isRecorded = column.startsWith("recorded.");
    const described = among.filter(
      (row) => (isRecorded ? recorded : configured).has(row) || cell(row, column) !== undefined,
    );
    const values = described.map((row) => identity(cell(row, column)));
    const levels = new Map([...new Set(values)].map((value, level) => [value, level]));
    const distinct = levels.size;
    if (distinct < 2) continue;
    const [spelled, pattern] = [values.join().toLowerCase(), `like ${values.map((value) => levels.get(value))}`];
    if (!isRecorded) seen.add(spelled).add(pattern);
    else if (seen.has(DERIVED.includes(column) ? pattern : spelled)) continue;
    const tier = isIdentifier(column, described) ? 3 : /seed/i.test(column) ? 2 : +isRecorded;
    found.push({ column, rank: tier - distinct / (among.length + 1) });
  }
  return found.sort((a, b) => a.rank - b.rank).map(({ column }) => column);
}

/** Losses and accuracies first, and then those that most runs have. */
export function rankedTags(lists: string[][]): string[] {
  const counts = new Map<string, number>();
  for (const tags of lists) for (const tag of tags) counts.set(tag, (counts.get(tag) ?? 0) + 1);
  const tier = (tag: string) => (/hparam/.test(tag) ? 2 : /loss|acc/i.test(tag) ? 0 : isBookkeeping(tag) ? 3 : 1);
  const count = (tag: string) => counts.get(tag) as number;
  return [...counts.keys()].sort((a, b) => tier(a) - tier(b) || count(b) - count(a) || a.length - b.length);
}

export const isBookkeeping = (tag: string) => /(^|\/)(epoch|lr|learning_rate|grad(ient)?_norm)(\/|$)/.test(tag);

export const metricsOf = (among: Row[]) =>
  rankedTags(among.map((row) => Object.keys(row.metrics))).map((tag) => `metric.${tag}`);

export const allMetrics = computed(() => metricsOf(rows.value));
