import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { palette } from "../colors";
import { duration, number } from "../format";
import { clipped, drawChart, drawDot, drawLine, drawUpright, penFor } from "./draw";
import { type Frame, heightOf } from "./frame";
import { bisect, type Line, type Mark, nearest } from "./lines";
import { axis, cursor, emphasis, type Span, zoom } from "./settings";
import { t } from "./strings";

interface Props {
  frame: Frame;
  lines: Line[];
  marks: Mark[];
  /** Of all the data, beyond which zooming out ends. */
  whole: Span;
  title: string;
}

interface Reading {
  line: Line;
  at: number;
  x: number;
  y: number;
}

const MOST_READINGS = 9;
const SNAP_PIXELS = 4;

export function Plot(props: Props) {
  const { frame, lines, marks, title } = props;
  const canvas = useRef<HTMLCanvasElement>(null);
  useLayoutEffect(() => {
    const element = canvas.current as HTMLCanvasElement;
    drawChart(penFor(element, frame.width, frame.height), frame, lines, marks);
  }, [frame, JSON.stringify(marks), palette.value]);
  return (
    <>
      <canvas ref={canvas} role="img" aria-label={title} />
      <Pointer {...props} />
    </>
  );
}

/** All that follows the pointer is on a layer of its own, so that the curves are not drawn again for it. */
function Pointer({ frame, lines, whole }: Props) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const [point, setPoint] = useState<{ x: number; y: number }>();
  const [dragFrom, setDragFrom] = useState<number>();
  const readings = cursor.value === undefined ? [] : readingsAt(frame, lines, cursor.value, point?.y);
  if (point) readings.sort((a, b) => Math.abs(a.y - point.y) - Math.abs(b.y - point.y));
  const stressed = point ? readings.slice(0, 1).map(({ line }) => line) : lines.filter(isEmphasized);

  useLayoutEffect(() => {
    const pen = penFor(canvas.current as HTMLCanvasElement, frame.width, frame.height);
    const { surface, border, accent } = palette.value;
    clipped(pen, frame, () => {
      if (stressed.length && lines.length > 2) {
        pen.globalAlpha = point ? 0.3 : 0.65;
        pen.fillStyle = surface;
        pen.fillRect(frame.left, 0, frame.width, frame.bottom);
        pen.globalAlpha = 1;
        for (const line of stressed) drawLine(pen, frame, line.smooth ?? line.curve, line.color, 1.8);
      }
      if (cursor.value !== undefined) drawUpright(pen, frame, frame.x(cursor.value), border);
      for (const { line, x, y } of readings.slice(0, MOST_READINGS)) {
        drawDot(pen, x, y, 4.5, surface);
        drawDot(pen, x, y, 3, line.color);
      }
      if (dragFrom === undefined || !point) return;
      pen.globalAlpha = 0.15;
      pen.fillStyle = accent;
      pen.fillRect(dragFrom, frame.top, point.x - dragFrom, frame.bottom - frame.top);
    });
  });

  const inside = (x: number) => Math.min(Math.max(x, frame.left), frame.right);
  const move = (event: PointerEvent) => {
    setPoint({ x: inside(event.offsetX), y: event.offsetY });
    cursor.value = frame.x.invert(inside(event.offsetX));
  };
  const press = (event: PointerEvent) => {
    if (event.button) return;
    canvas.current?.setPointerCapture(event.pointerId);
    setDragFrom(inside(event.offsetX));
  };
  const release = (event: PointerEvent) => {
    const ends = [dragFrom ?? Number.NaN, inside(event.offsetX)].sort((a, b) => a - b);
    if (ends[1] - ends[0] > 4) zoomTo([frame.x.invert(ends[0]), frame.x.invert(ends[1])], whole);
    setDragFrom(undefined);
  };
  const leave = () => {
    setPoint(undefined);
    cursor.value = undefined;
  };
  const wheel = (event: WheelEvent) => {
    const [low, high] = frame.x.domain();
    const pans = event.shiftKey && zoom.value;
    if (!pans && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const [pivot, factor] = [frame.x.invert(inside(event.offsetX)), Math.exp(event.deltaY / 300)];
    const wanted = ((event.deltaX || event.deltaY) / 800) * (high - low);
    const shift = Math.min(Math.max(wanted, whole[0] - low), whole[1] - high);
    const scaled: Span = [pivot - (pivot - low) * factor, pivot + (high - pivot) * factor];
    zoomTo(pans ? [low + shift, high + shift] : scaled, whole);
  };
  return (
    <>
      <canvas
        ref={canvas}
        class="chart-pointer"
        onPointerMove={move}
        onPointerDown={press}
        onPointerUp={release}
        onPointerLeave={leave}
        onWheel={wheel}
        onDblClick={() => (zoom.value = undefined)}
      />
      {point && dragFrom === undefined && readings.length > 0 && (
        <Tooltip readings={readings} position={besidePointer(canvas.current as HTMLElement, point.x)} />
      )}
    </>
  );
}

/** In the window, so that long names may reach beyond the chart. */
function besidePointer(chart: HTMLElement, x: number): Record<string, string> {
  const { left, top } = chart.getBoundingClientRect();
  const vertical = { top: `${Math.max(Math.min(top + 14, innerHeight - 240), 0)}px` };
  return left + x > innerWidth / 2
    ? { ...vertical, right: `${innerWidth - left - x + 14}px` }
    : { ...vertical, left: `${left + x + 14}px` };
}

function Tooltip({ readings, position }: { readings: Reading[]; position: Record<string, string> }) {
  const [closest] = readings;
  const { xs, steps } = closest.line.curve;
  const place = xs[closest.at];
  const also = axis.value === "time" ? duration(place) : `${t().axes.epoch} ${number(place)}`;
  const shown = readings.slice(0, MOST_READINGS).sort((a, b) => a.y - b.y);
  return (
    <div class="chart-tooltip" role="tooltip" style={position}>
      <strong>
        {t().axes.step} {number(steps?.[closest.at] ?? place)}
        {steps && ` · ${also}`}
      </strong>
      {shown.map(({ line, at }) => (
        <div key={`${line.label} ${line.pass}`} class={line === closest.line ? "closest" : undefined}>
          <i class="run-dot" style={{ background: line.color }} />
          <span>{line.pass ? t().pass(line.label, line.pass) : line.label}</span>
          <b>{number(line.curve.ys[at] ?? line.curve.nonfinite[at], 5)}</b>
        </div>
      ))}
      {readings.length > shown.length && <small>{t().more(readings.length - shown.length)}</small>}
    </div>
  );
}

const isEmphasized = (line: Line) => line.label === emphasis.value || line.run === emphasis.value;

function zoomTo([low, high]: Span, whole: Span): void {
  const span: Span = [Math.max(low, whole[0]), Math.min(high, whole[1])];
  const isWhole = span[0] <= whole[0] && span[1] >= whole[1];
  if (span[1] - span[0] > (axis.value === "step" ? 1 : 1e-4)) zoom.value = isWhole ? undefined : span;
}

/** Of the points within a few pixels, the one nearest the pointer's height is read, so a spike is easy to hit. */
function readingsAt(frame: Frame, lines: Line[], place: number, height?: number): Reading[] {
  return lines.flatMap((line) => {
    const { xs, ys, extent } = line.curve;
    const pixel = frame.x(place);
    if (!xs.length || pixel < frame.x(extent[0]) - 30 || pixel > frame.x(extent[1]) + 30) return [];
    const heightAt = (at: number) => (ys[at] === null ? frame.top + 3 : heightOf(frame, ys[at]));
    let at = nearest(xs, place);
    const [low, high] = [-SNAP_PIXELS, SNAP_PIXELS].map((way) => xs[nearest(xs, frame.x.invert(pixel + way))]);
    const end = bisect(xs, high, true); // Several points may share a step.
    for (let other = bisect(xs, low); height !== undefined && other < end; other++) {
      if (Math.abs(heightAt(other) - height) < Math.abs(heightAt(at) - height) - 8) at = other;
    }
    return [{ line, at, x: frame.x(xs[at]), y: heightAt(at) }];
  });
}
