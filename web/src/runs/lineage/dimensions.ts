import type { Row } from "../catalog";
import { paddedScale, valueTicks } from "../charts/frame";
import type { Span } from "../charts/settings";
import { cell, isMetric } from "../columns";
import { shown } from "../format";
import type { Range } from "./ranges";

/** A column as an axis. Places on it run from 0 to 1. */
export interface Dimension {
  column: string;
  placeOf(row: Row): number;
  ticks: { place: number; label: string }[];
  /** Undefined if that stretch holds no value. */
  rangeOf(places: Span): Range | undefined;
  placesOf(range: Range): Span | undefined;
}

const MOST_LABELS = 9;

export function dimensionOf(column: string, rows: Row[]): Dimension {
  const values = rows.map((row) => cell(row, column));
  const numbers = [...new Set(values.filter((value) => typeof value === "number"))].sort((a, b) => a - b);
  // What is no number (missing, NaN, a name) has a place of its own, below the numbers.
  const names = [...new Set(values.filter((value) => typeof value !== "number").map(shown))].sort();
  const room = numbers.length ? Math.min(0.13 * names.length, 0.5) : 1;
  const placeOfName = (name: string) => (room * (names.indexOf(name) + (numbers.length ? 0 : 0.5))) / names.length;
  const [low, high] = [numbers[0] ?? 0, numbers.at(-1) ?? 1];
  const log = low > 0 && high >= 20 * low;
  const scale = paddedScale([low, high], log).range([room, 1]);
  const isGrid = !isMetric(column) && numbers.length <= MOST_LABELS;
  const marks =
    isGrid || numbers.length < 2 ? numbers.map((value) => ({ value, label: shown(value) })) : valueTicks(scale, log, 5);
  const ticks = [
    ...names.map((label) => ({ label, place: placeOfName(label) })),
    ...marks.map(({ value, label }) => ({ label, place: scale(value) })),
  ];
  // With as few digits as put it within a pixel of the place.
  const valueAt = (place: number) => {
    const rounded = [2, 3, 4, 6, 9, 12].map((digits) => Number(scale.invert(place).toPrecision(digits)));
    return rounded.find((value) => Math.abs(scale(value) - place) < 0.002) ?? scale.invert(place);
  };
  let last = -1;
  return {
    column,
    placeOf: (row) => {
      const value = cell(row, column);
      return typeof value === "number" ? scale(value) : placeOfName(shown(value));
    },
    rangeOf: ([from, to]) => {
      const ends = numbers.length && to > room ? [Math.max(from, room), to].map(valueAt) : [];
      const range = [...ends, ...names.filter((name) => placeOfName(name) >= from && placeOfName(name) <= to)];
      return range.length ? range : undefined;
    },
    placesOf: (range) => {
      const within = (place: number) => Math.min(Math.max(place || 0, room), 1.02);
      const places = range.flatMap((end) => {
        if (typeof end === "number") return within(scale(end));
        return names.includes(end) ? [placeOfName(end) - 0.03, placeOfName(end) + 0.03] : [];
      });
      return places.length ? [Math.min(...places), Math.max(...places)] : undefined;
    },
    ticks: ticks.filter(({ place }) => {
      if (place - last < 0.06) return false;
      last = place;
      return true;
    }),
  };
}

export const shortened = (text: string, most: number) => (text.length > most ? `…${text.slice(1 - most)}` : text);
