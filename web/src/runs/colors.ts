import { computed } from "@preact/signals";
import { cssColor, theme } from "../shell/theme";
import { attemptsOf, isEarlier } from "./attempts";
import { type Row, rows } from "./catalog";
import { chosen, shownRows } from "./list/query";

const GOLDEN_ANGLE = 137.508;
const SERIES = [...Array(20).keys()];

/** Plain values, as a canvas needs them. */
export const palette = computed(() => ({
  dark: theme.value === "dark",
  series: SERIES.map((index) => cssColor(`--series-${index + 1}`)),
  surface: cssColor("--surface"),
  grid: cssColor("--surface-2"),
  border: cssColor("--border-strong"),
  text: cssColor("--text"),
  muted: cssColor("--text-muted"),
  danger: cssColor("--danger"),
  accent: cssColor("--accent"),
  font: cssColor("--font"),
}));

export function seriesColor(index: number): string {
  const { series, dark } = palette.value;
  return series[index] ?? `hsl(${(254 + index * GOLDEN_ANGLE) % 360} 62% ${(dark ? 56 : 38) + (index % 3) * 7}%)`;
}

/** Each run's place in the palette. It follows from the logs alone, and a new run moves no other. */
const places = computed(() => {
  const startOf = (row: Row) => (typeof row.started === "number" ? row.started : Number.MAX_VALUE);
  const ageOf = (row: Row) => (isEarlier(row) ? startOf(row) : Math.min(...attemptsOf(row).map(startOf)));
  const aged = rows.value.map((row) => ({ name: row.name, isEarlier: +isEarlier(row), age: ageOf(row) }));
  aged.sort((a, b) => a.isEarlier - b.isEarlier || a.age - b.age || (a.name < b.name ? -1 : 1));
  return new Map(aged.map(({ name }, place) => [name, place]));
});

/** There may be more runs than colours. Of those that are drawn together, a later one then takes a colour that is free. */
const borrowed = computed(() => {
  const drawn = chosen.value.length ? chosen.value : shownRows.value.map(({ name }) => name);
  const wanted = drawn.flatMap((name) => places.value.get(name) ?? []).sort((a, b) => a - b);
  const owners = new Map(wanted.toReversed().map((place) => [place % SERIES.length, place]));
  const free = SERIES.filter((index) => !owners.has(index));
  const displaced = wanted.filter((place) => owners.get(place % SERIES.length) !== place);
  return new Map(displaced.map((place, at) => [place, free[at]]));
});

export function runColor(name: string): string {
  const place = places.value.get(name) ?? 0;
  return seriesColor(borrowed.value.get(place) ?? place % SERIES.length);
}

/** From blue through purple to orange, for a share from 0 to 1. */
export function rampColor(share: number): string {
  return `oklch(${(palette.value.dark ? 0.62 : 0.5) + 0.2 * share} 0.16 ${255 + 165 * share})`;
}
