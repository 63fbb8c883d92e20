import { t } from "./strings";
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
  const near = Number(value.toPrecision(digits));
  return near && (Math.abs(near) < 1e-3 || Math.abs(near) >= 1e7) ? near.toExponential() : `${near}`;
}

/** As Python rounds: by the exact value, and a tie to the even digit. */
function rounded(value: number, digits: Intl.NumberFormatOptions): string {
  const options = { ...digits, roundingMode: "halfEven" } as const;
  return new Intl.NumberFormat("en-US", options).format(value.toPrecision(60) as unknown as number);
}

/** Python's ".1e" or, without `keepZero`, its ".2g". */
function twoDigits(value: number, keepZero = false): string {
  if (!keepZero && (!value || (value >= 1e-4 && value < 99.5))) return rounded(value, { maximumSignificantDigits: 2 });
  const digits = { notation: "scientific", maximumFractionDigits: 1, minimumFractionDigits: +keepZero } as const;
  const [mantissa, power] = rounded(value, digits).split("E");
  return `${mantissa}e${Number(power) < 0 ? "-" : "+"}${`${Math.abs(Number(power))}`.padStart(2, "0")}`;
}

/** An error, exactly as the terminal and the report's sentences write it. */
export function percent(figure: Figure): string {
  const value = toNumber(figure);
  if (!(Math.abs(value) < INFINITE)) return t().statistics.nonFinite;
  if (value >= 0.995) return `${rounded(100 * value, { maximumFractionDigits: 0 })}%`;
  return value >= 1e-3 ? `${twoDigits(100 * value)}%` : value ? twoDigits(value, true) : "0";
}

/** A divergence or a distance. */
export function distance(figure: Figure): string {
  const value = toNumber(figure);
  return Math.abs(value) < INFINITE ? twoDigits(value) : percent(value);
}

/** Not by `toLocaleString`, whose first call loads the locale and would hold up the first picture. */
export function count(value: number): string {
  return `${value}`.replace(/^-?\d+/, (whole) => whole.replace(/\B(?=(\d{3})+$)/g, ","));
}

/** A count, as the boxes in the graph write it. */
export function compact(value: number): string {
  if (value < 10_000) return count(value);
  const [unit, suffix] = value >= 1e9 ? [1e9, "B"] : value >= 1e6 ? [1e6, "M"] : [1e3, "k"];
  return `${rounded(value / unit, { minimumFractionDigits: 1, maximumFractionDigits: 1 })}\u00a0${suffix}`;
}

export function duration(seconds: number): string {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${short(seconds * scale, 3)} ${unit}`;
}

export function bytes(size: number): string {
  const power = Math.min(Math.floor(Math.log10(Math.max(Math.abs(size), 1)) / 3), 4);
  return `${short(size / 1000 ** power, 3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
