import type { Span } from "./settings";

export interface LineSource {
  run: string;
  tag: string;
  rank?: number | null;
  label: string;
  color: string;
  /** It is only there to hold the others against. */
  isBackdrop?: boolean;
}

export interface Points {
  xs: number[];
  /** Null where the value is not finite. */
  ys: (number | null)[];
}

/** One pass over the axis, as the server thins it: each column's extremes, and its mean as the trend. */
export interface Curve extends Points {
  extent: Span;
  /** "nan", "inf" or "-inf", by position. */
  nonfinite: Record<number, string>;
  restarts: number[];
  /** How many the tag makes in all, as its steps go back. Very many come as one curve. */
  passes: number;
  /** Where `xs` are not steps. */
  steps?: number[];
  trend?: Points & { weights: number[] };
}

export interface Line extends LineSource {
  curve: Curve;
  smooth?: Points;
  /** From 1, where the tag's passes are drawn apart. */
  pass?: number;
}

export interface Mark {
  step: number;
  label: string;
  kind: "finding" | "restart" | "split";
  /** The run whose steps these are, if not the first line's. */
  run?: string;
  color?: string;
}

export const isEarlierPass = ({ pass, curve }: Line) => pass !== undefined && pass < curve.passes;

/** The position of the first of the rising `xs` that is not below `x`, or with `past`, that is above it. */
export function bisect(xs: number[], x: number, past = false): number {
  let [low, high] = [0, xs.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (xs[middle] < x || (past && xs[middle] === x)) low = middle + 1;
    else high = middle;
  }
  return low;
}

export function nearest(xs: number[], x: number): number {
  const after = Math.min(bisect(xs, x), xs.length - 1);
  return after > 0 && x - xs[after - 1] < xs[after] - x ? after - 1 : after;
}

/** Where a curve first reaches the step. On another axis than theirs, its steps may go back. */
export function placeOfStep({ xs, steps }: Curve, step: number): number | undefined {
  if (!steps) return step;
  const after = steps.findIndex((each, at) => each === step || (steps[at - 1] < step && step < each));
  if (after < 0 || steps[after] === step) return xs[after];
  return xs[after - 1] + ((xs[after] - xs[after - 1]) * (step - steps[after - 1])) / (steps[after] - steps[after - 1]);
}

/** An exponential average that looks both ways, so it does not lag. Its `reach` is in units of the axis. */
export function smoothed(curve: Curve, reach: number): Points {
  const source = curve.trend ?? curve;
  const kept = source.xs.map((_, at) => at).filter((at) => source.ys[at] !== null);
  const xs = kept.map((at) => source.xs[at]);
  const weights = kept.map((at) => curve.trend?.weights[at] ?? 1);
  const amounts = kept.map((at, index) => (source.ys[at] as number) * weights[index]);
  const spread = (values: number[]) => {
    const sums = [...values];
    for (const way of [1, -1]) {
      let carried = 0;
      for (let at = way > 0 ? 1 : xs.length - 2; at >= 0 && at < xs.length; at += way) {
        carried = (carried + values[at - way]) * Math.exp(-Math.abs(xs[at] - xs[at - way]) / reach);
        sums[at] += carried;
      }
    }
    return sums;
  };
  const totals = spread(weights);
  return { xs, ys: spread(amounts).map((sum, at) => sum / totals[at]) };
}
