import { computed } from "@preact/signals";
import { count } from "../graph/numbers";
import { language } from "../shell/i18n";
import type { Numeric } from "./catalog";

export { bytes } from "../graph/numbers";

const SPELLED = new Map([
  ["nan", Number.NaN],
  ["inf", Number.POSITIVE_INFINITY],
  ["-inf", Number.NEGATIVE_INFINITY],
]);

/** Undefined for what is no number, not even a non-finite one. */
export function toNumber(value: unknown): number | undefined {
  return typeof value === "number" ? value : SPELLED.get(value as string);
}

export function number(given: Numeric | null | undefined, digits = 4): string {
  const value = toNumber(given);
  if (value === undefined) return "";
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "Inf" : "-Inf";
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-3)) return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  if (Number.isInteger(value) || size >= 10 ** digits) return count(Math.round(value) || 0);
  return String(Number(value.toPrecision(digits)));
}

/** Any setting or fact. Whole numbers keep every digit, since a seed is no quantity. */
export function shown(value: unknown): string {
  if (value === undefined || value === null) return "–";
  if (Number.isInteger(value) && Math.abs(value as number) < 1e21) return String(value);
  if (toNumber(value) !== undefined) return number(value as Numeric, 6);
  return typeof value === "string" ? value : JSON.stringify(value).replaceAll(",", ", ");
}

export function percent(share: number): string {
  return `${number(100 * share, 3)}%`;
}

export function duration(seconds: number): string {
  if (seconds < 1e-3) return seconds ? `${number(seconds * 1e6, 3)} µs` : "0";
  if (seconds < 1) return `${number(seconds * 1e3, 3)} ms`;
  if (seconds < 120) return `${number(seconds, 3)} s`;
  return seconds < 7200 ? `${number(seconds / 60, 3)} min` : `${number(seconds / 3600, 3)} h`;
}

const UNITS = [
  ["year", 31_557_600],
  ["month", 2_629_800],
  ["day", 86_400],
  ["hour", 3600],
  ["minute", 60],
] as const;
// Made on first use, since loading a locale would delay every page's start.
const relative = computed(
  () =>
    new Intl.RelativeTimeFormat(language.value, { numeric: "auto", style: language.value === "en" ? "short" : "long" }),
);

export function ago(time: Numeric | null, now: number): string {
  if (typeof time !== "number") return "";
  const unit = UNITS.find(([, seconds]) => now - time >= seconds);
  return relative.value.format(unit ? -Math.floor((now - time) / unit[1]) : 0, unit?.[0] ?? "second");
}

export function moment(time: Numeric | null | undefined): string {
  return typeof time === "number" ? new Date(time * 1000).toLocaleString(language.value) : "";
}

export function flatten(facts: object, prefix = ""): [string, unknown][] {
  return Object.entries(facts).flatMap(([key, value]): [string, unknown][] =>
    value && typeof value === "object" && !Array.isArray(value)
      ? flatten(value, `${prefix}${key}.`)
      : [[prefix + key, value]],
  );
}
