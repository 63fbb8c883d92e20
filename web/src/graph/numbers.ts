import type { Figure } from "./types";

/** In an overlay, this and more stands for NaN and Inf. */
export const INFINITE = 1e308;
/** What a recording keeps of each tensor. */
export const STATISTICS = ["Max", "Min", "Mean", "Norm"];

export function toNumber(figure: Figure): number {
  return typeof figure === "number" ? figure : ({ inf: Infinity, "-inf": -Infinity }[figure] ?? Number.NaN);
}

export function short(figure: Figure, digits = 4): string {
  const value = toNumber(figure);
  if (Number.isNaN(value)) return "NaN";
  if (Math.abs(value) >= INFINITE) return value > 0 ? "Inf" : "-Inf";
  const rounded = Number(value.toPrecision(digits));
  return rounded && (Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e7) ? rounded.toExponential() : `${rounded}`;
}

export function percent(figure: Figure): string {
  const value = toNumber(figure);
  if (!(Math.abs(value) < INFINITE)) return "NaN/Inf";
  return value && (value < 1e-4 || value >= 100) ? short(value, 2) : `${Number((100 * value).toPrecision(2))}%`;
}

export function count(value: number): string {
  return value.toLocaleString("en-US");
}

export function compact(value: number): string {
  return new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 }).format(value);
}

export function duration(seconds: number): string {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${short(seconds * scale, 3)} ${unit}`;
}

export function bytes(size: number): string {
  const power = Math.min(Math.floor(Math.log10(Math.max(Math.abs(size), 1)) / 3), 4);
  return `${short(size / 1000 ** power, 3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
