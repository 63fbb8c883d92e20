import { computed } from "@preact/signals";
import { cssColor, theme } from "../shell/theme";
import { isEarlier } from "./attempts";
import { rows } from "./catalog";

const GOLDEN_ANGLE = 137.508;

/** Plain values, as a canvas needs them. */
export const palette = computed(() => ({
  dark: theme.value === "dark",
  series: [1, 2, 3, 4, 5, 6, 7, 8].map((index) => cssColor(`--series-${index}`)),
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

// A run keeps its colour when others come and go.
const places = new Map<string, number>();
const placed = computed(() => {
  const latestFirst = rows.value.toSorted((a, b) => +isEarlier(a) - +isEarlier(b));
  for (const { name } of latestFirst) if (!places.has(name)) places.set(name, places.size);
  return places;
});

export function runColor(name: string): string {
  return seriesColor(placed.value.get(name) ?? 0);
}

/** From blue through purple to orange, for a share from 0 to 1. */
export function rampColor(share: number): string {
  return `oklch(${(palette.value.dark ? 0.62 : 0.5) + 0.2 * share} 0.16 ${255 + 165 * share})`;
}
