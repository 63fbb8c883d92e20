import { type ScaleContinuousNumeric, scaleLinear, scaleLog } from "d3-scale";
import { number } from "../format";
import { bisect, type Line } from "./lines";
import type { Axis, Span } from "./settings";

export type Scale = ScaleContinuousNumeric<number, number>;

export interface Tick {
  value: number;
  label: string;
}

/** Where values lie on a chart of some size. */
export interface Frame {
  width: number;
  height: number;
  left: number;
  right: number;
  top: number;
  bottom: number;
  x: Scale;
  y: Scale;
  log: boolean;
  xTicks: Tick[];
  yTicks: Tick[];
}

interface Options {
  axis: Axis;
  span: Span;
  log: boolean;
  fitBulk: boolean;
}

const HUGE = 1e280;

export function spanOf(lines: Line[]): Span {
  const low = Math.min(...lines.map(({ curve }) => curve.extent[0]));
  const high = Math.max(...lines.map(({ curve }) => curve.extent[1]));
  return high > low ? [low, high] : [low - 1, high + 1];
}

export function frameFor(lines: Line[], width: number, height: number, options: Options): Frame {
  const [top, bottom, right] = [18, height - 22, width - 12];
  const positive = options.log ? valueSpan(lines, options, true) : undefined;
  const y = paddedScale(positive ?? valueSpan(lines, options, false) ?? [0, 1], !!positive).range([bottom, top]);
  const yTicks = valueTicks(y, !!positive, Math.max((bottom - top) / 42, 3));
  const left = 16 + 6.4 * Math.max(4, ...yTicks.map((tick) => tick.label.length));
  const x = scaleLinear(options.span, [left, right]);
  const xTicks = axisTicks(options.span, options.axis, (right - left) / 85);
  return { width, height, left, right, top, bottom, x, y, log: !!positive, xTicks, yTicks };
}

/** What a log scale cannot show lies on the lower edge. A value far outside is brought near, for the canvas's sake. */
export function heightOf(frame: Frame, value: number): number {
  return frame.log && value <= 0 ? frame.bottom : Math.min(Math.max(frame.y(value), -1e4), 1e4);
}

export function paddedScale(span: Span, log: boolean): Scale {
  // At the ends of the floating-point range, a difference overflows or vanishes.
  const bounded = (value: number) => (Math.abs(value) < 1 / HUGE ? 0 : Math.min(Math.max(value, -HUGE), HUGE));
  const [low, high] = span.map((value) => (log ? Math.max(bounded(value), 1 / HUGE) : bounded(value)));
  if (log) {
    const room = high > low ? Math.exp(0.04 * (Math.log(high) - Math.log(low))) : 2;
    return scaleLog().domain([low / Math.min(room, 10), high * Math.min(room, 10)]);
  }
  const room = 0.04 * (high - low) > 1e-13 * Math.abs(high) ? 0.04 * (high - low) : Math.abs(high) / 10 || 1;
  return scaleLinear().domain([low - room, high + room]);
}

export function valueTicks(scale: Scale, log: boolean, count: number): Tick[] {
  const [low, high] = scale.domain();
  const decades = Math.log10(high) - Math.log10(low);
  let values = scaleLinear().domain([low, high]).ticks(count);
  if (log && decades > 0.9) {
    const stride = Math.ceil(decades / count);
    const mantissas = decades * 3 <= count + 1 ? [1, 2, 5] : decades * 2 <= count + 1 ? [1, 3] : [1];
    values = [];
    for (let power = Math.floor(Math.log10(low) / stride) * stride; power <= Math.log10(high); power += stride) {
      values.push(...mantissas.map((mantissa) => Number(`${mantissa}e${power}`)));
    }
  }
  return labelled(values.filter((value) => value >= low && value <= high));
}

function axisTicks([low, high]: Span, axis: Axis, count: number): Tick[] {
  if (axis === "time") {
    const [unit, name] = high >= 7200 ? [3600, "h"] : high >= 120 ? [60, "min"] : [1, "s"];
    const ticks = labelled(scaleLinear([low / unit, high / unit], [0, 1]).ticks(count));
    return ticks.map((tick) => ({ value: tick.value * unit, label: `${tick.label} ${name}` }));
  }
  const values = scaleLinear([low, high], [0, 1]).ticks(count);
  return labelled(axis === "step" ? values.filter(Number.isInteger) : values);
}

/** With as few digits as tell the values apart. */
function labelled(values: number[]): Tick[] {
  const largest = Math.max(...values.map(Math.abs));
  const unit = largest >= 1e9 ? 1 : largest >= 1e6 ? 1e6 : largest >= 1e4 ? 1e3 : 1;
  const isRound = unit > 1 && values.every((value) => value % (unit / 100) === 0);
  const text = (value: number, digits: number) =>
    isRound && value ? `${number(value / unit, digits + 2)}${unit > 1e3 ? "M" : "k"}` : number(value, digits);
  let digits = 3;
  while (digits < 15 && new Set(values.map((value) => text(value, digits))).size < values.length) digits++;
  return values.map((value) => ({ value, label: text(value, digits) }));
}

function valueSpan(lines: Line[], { span, fitBulk }: Options, positive: boolean): Span | undefined {
  let [low, high] = [Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY];
  const ends: Span[] = [];
  for (const { curve } of lines) {
    const { xs, ys } = fitBulk ? (curve.trend ?? curve) : curve;
    let [first, end] = [bisect(xs, span[0]), bisect(xs, span[1], true)];
    if (end - first < 2 && end > 0 && first < xs.length) [first, end] = [Math.max(first - 1, 0), end + 1];
    const values = ys.slice(first, end).filter((y): y is number => y !== null && (!positive || y > 0));
    if (!values.length) continue;
    if (fitBulk) values.sort((a, b) => a - b);
    const trimmed = fitBulk ? Math.floor(values.length * 0.03) : 0;
    const bulk = values.slice(trimmed, values.length - trimmed);
    ends.push([Math.min(...bulk), Math.max(...bulk)]);
  }
  // One run that has blown up is an outlier too.
  const usual = ends.map((end) => Math.abs(end[1])).sort((a, b) => a - b)[(ends.length - 1) >> 1];
  for (const end of ends) {
    low = Math.min(low, end[0]);
    if (!fitBulk || end[1] <= 5 * usual) high = Math.max(high, end[1]);
  }
  return low <= high ? [low, high] : undefined;
}
