import { computed } from "@preact/signals";
import { remembered } from "../shell/remembered";
import { type Row, rows } from "./catalog";

/** A column is "config.KEY", "recorded.KEY", "metric.TAG", or the name of a field of the row. */
export function cell(row: Row, column: string): unknown {
  const dot = column.indexOf(".");
  if (dot < 0) return column === "findings" ? row.findings.length : row[column as keyof Row];
  const group = column.startsWith("metric.") ? row.metrics : column.startsWith("config.") ? row.config : row.recorded;
  const key = column.slice(dot + 1);
  return Object.hasOwn(group, key) ? group[key] : undefined;
}

/** A recorded fact keeps its prefix if a config has a key of the same name. */
export function label(column: string): string {
  const key = column.slice(column.indexOf(".") + 1);
  return column.startsWith("recorded.") && allSettings.value.includes(`config.${key}`) ? column : key;
}

export const isMetric = (column: string) => column.startsWith("metric.");
export const identity = (value: unknown) => (typeof value === "number" ? String(value) : JSON.stringify(value ?? null));

function keysOf(among: Row[], group: "config" | "recorded"): string[] {
  const keys = new Set<string>();
  for (const row of among) for (const key in row[group]) keys.add(key);
  return [...keys].map((key) => `${group}.${key}`);
}

export const allSettings = computed(() => [...keysOf(rows.value, "config"), ...keysOf(rows.value, "recorded")]);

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
  for (const group of ["config", "recorded"] as const) {
    const described = among.filter((row) => Object.keys(row[group]).length);
    for (const column of keysOf(described, group)) {
      const values = described.map((row) => identity(cell(row, column)));
      const levels = new Map([...new Set(values)].map((value, level) => [value, level]));
      const distinct = levels.size;
      if (distinct < 2) continue;
      const [spelled, pattern] = [values.join().toLowerCase(), `like ${values.map((value) => levels.get(value))}`];
      if (group === "config") seen.add(spelled).add(pattern);
      else if (seen.has(DERIVED.includes(column) ? pattern : spelled)) continue;
      const tier = isIdentifier(column, described) ? 3 : /seed/i.test(column) ? 2 : group === "recorded" ? 1 : 0;
      found.push({ column, rank: tier - distinct / (among.length + 1) });
    }
  }
  return found.sort((a, b) => a.rank - b.rank).map(({ column }) => column);
}

export const differing = computed(() => differingSettings(rows.value));

/** Losses and accuracies first, and then those that most runs have. */
export function rankedTags(lists: string[][]): string[] {
  const counts = new Map<string, number>();
  for (const tags of lists) for (const tag of tags) counts.set(tag, (counts.get(tag) ?? 0) + 1);
  const tier = (tag: string) => (/hparam/.test(tag) ? 2 : /loss|acc/i.test(tag) ? 0 : isBookkeeping(tag) ? 3 : 1);
  const count = (tag: string) => counts.get(tag) as number;
  return [...counts.keys()].sort((a, b) => tier(a) - tier(b) || count(b) - count(a) || a.length - b.length);
}

const isBookkeeping = (tag: string) => /(^|\/)(epoch|lr|learning_rate|grad(ient)?_norm)(\/|$)/.test(tag);

export const allMetrics = computed(() =>
  rankedTags(rows.value.map((row) => Object.keys(row.metrics))).map((tag) => `metric.${tag}`),
);

/** The user's choices, which overrule the picks below. */
export const columnChoices = remembered<Record<string, boolean>>("runs.columns", {});

export function picked(all: string[], usual: string[]): string[] {
  return [...new Set([...usual, ...all])].filter((column) => columnChoices.value[column] ?? usual.includes(column));
}

export const listedMetrics = computed(() => {
  const telling = allMetrics.value.filter((column, index) => !index || !isBookkeeping(label(column)));
  return picked(allMetrics.value, telling.slice(0, 3));
});

export const listedSettings = computed(() => picked(allSettings.value, differing.value.slice(0, 4)));

export const higherIsBetter = (tag: string) =>
  /acc|auc|f1|bleu|rouge|iou|precision|recall|reward|score|psnr|ssim|map|top/i.test(tag) && !/loss|err/i.test(tag);
