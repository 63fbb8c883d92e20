import { computed } from "@preact/signals";
import { addressed, FLAG, TEXT } from "../address";
import type { Row } from "../catalog";
import { runColor, seriesColor } from "../colors";
import type { LineSource } from "./lines";

export const tagSearch = addressed("find", TEXT);
export const together = addressed("together", FLAG);

const sought = computed(() =>
  tagSearch.value
    .toLowerCase()
    .split("|")
    .flatMap((part) => part.trim() || []),
);
export const isSought = (tag: string) =>
  !sought.value.length || sought.value.some((part) => tag.toLowerCase().includes(part));
export const isOneChart = computed(() => together.value && sought.value.length > 0);

/** The same for the names that tools give one quantity. MindSpore adds "/auto", and a plain loss is the training's. */
function quantityOf(tag: string): string {
  const words = tag
    .toLowerCase()
    .replace(/\/auto$/, "")
    .split(/[/_ -]+/);
  const usual = words.map((word) => word.replace(/^(valid|validation|eval)$/, "val").replace(/^training$/, "train"));
  return usual
    .filter((word) => word !== "train" || !usual.includes("loss"))
    .sort()
    .join();
}

const has = (row: Row, tag: string) => Object.hasOwn(row.metrics, tag);

/** The tags for each chart. Names of one quantity share a chart, unless a run has both and so tells them apart. */
export function chartsOf(tags: string[], rows: Row[]): string[][] {
  const byQuantity = new Map<string, string[][]>();
  const charts: string[][] = [];
  for (const tag of tags) {
    const alike = byQuantity.get(quantityOf(tag)) ?? [];
    const owners = alike.length ? rows.filter((row) => has(row, tag)) : [];
    const shared = alike.find((chart) => !owners.some((row) => chart.some((other) => has(row, other))));
    const chart = shared ?? [];
    chart.push(tag);
    if (shared) continue;
    charts.push(chart);
    byQuantity.set(quantityOf(tag), [...alike, chart]);
  }
  return charts;
}

export const titleOfChart = (tags: string[]) => tags.slice(0, 4).join(" · ") + (tags.length > 4 ? " · …" : "");

/** A tag that no row lists is a layer's, which any run may have. */
export function linesOf(rows: Row[], tags: string[]): LineSource[] {
  const unlisted = tags.filter((tag) => !rows.some(({ curves }) => curves.includes(tag)));
  const pairs = rows.flatMap(({ name, curves }) =>
    tags.filter((tag) => curves.includes(tag) || unlisted.includes(tag)).map((tag) => ({ run: name, tag })),
  );
  const isOnePerRun = new Set(pairs.map(({ run }) => run)).size === pairs.length;
  return pairs.map(({ run, tag }, at) => ({
    run,
    tag,
    label: tags.length > 1 ? `${run} · ${tag}` : run,
    color: isOnePerRun ? runColor(run) : seriesColor(at),
  }));
}

/** On a linear scale, one run whose loss has blown up would press all others flat. */
export function spansDecades(rows: Row[], tags: string[]): boolean {
  const lasts = rows.flatMap((row) => tags.filter((tag) => row.curves.includes(tag)).map((tag) => row.metrics[tag]));
  const finite = lasts.filter((last) => typeof last === "number");
  const hasBlownUp = rows.some((row) => row.findings.some(({ kind }) => /divergence|exploding/.test(kind)));
  const isWide = hasBlownUp || Math.max(...finite) > 100 * Math.min(...finite);
  return tags.every((tag) => /loss|norm/i.test(tag)) && isWide && finite.every((last) => last > 0);
}
