import { palette } from "../colors";
import { type Frame, heightOf } from "./frame";
import { isEarlierPass, type Line, type Mark, type Points, placeOfStep } from "./lines";

type Pen = CanvasRenderingContext2D;

const MANY_POINTS = 2000;
const MANY_RESTARTS = 4;

/** Sizes the canvas for the screen's density, which also clears it. */
export function penFor(canvas: HTMLCanvasElement, width: number, height: number, density = devicePixelRatio): Pen {
  canvas.width = Math.round(width * density);
  canvas.height = Math.round(height * density);
  const pen = canvas.getContext("2d") as Pen;
  pen.scale(density, density);
  pen.font = `11px ${palette.value.font}`;
  pen.lineJoin = "bevel";
  return pen;
}

export function drawChart(pen: Pen, frame: Frame, lines: Line[], marks: Mark[]): void {
  drawAxes(pen, frame);
  // A line as thin as a pixel of the screen is drawn many times faster than any other.
  const points = lines.reduce((count, { curve }) => count + curve.xs.length, 0);
  const thin = points > MANY_POINTS ? 1 / pen.getTransform().a : 1;
  clipped(pen, frame, () => {
    for (const line of lines) {
      const isDense = lines.length > 12 || line.curve.xs.length > frame.width / 2;
      pen.globalAlpha = (line.smooth ? 0.28 : 1) * strengthOf(line);
      drawLine(pen, frame, line.curve, line.color, isDense ? thin : 1.5);
    }
    for (const line of lines) {
      pen.globalAlpha = strengthOf(line);
      if (line.smooth) drawLine(pen, frame, line.smooth, line.color, lines.length > 12 ? 1 : 1.8);
    }
  });
  const isOneRun = lines.every((line) => line.isBackdrop || line.run === lines.at(-1)?.run);
  for (const line of lines)
    drawNonFinite(pen, frame, line, !isOneRun || line.isBackdrop ? line.color : palette.value.danger);
  drawMarks(pen, frame, lines, marks);
}

const strengthOf = (line: Line) => (isEarlierPass(line) ? 0.55 : 1);

export function clipped(pen: Pen, frame: Frame, draw: () => void): void {
  pen.save();
  pen.beginPath();
  pen.rect(frame.left - 3, frame.top - 3, frame.right - frame.left + 6, frame.bottom - frame.top + 6);
  pen.clip();
  draw();
  pen.restore();
}

export function drawLine(pen: Pen, frame: Frame, { xs, ys }: Points, color: string, width: number): void {
  const dots: [number, number][] = [];
  const isSparse = xs.length * 18 < frame.width && width > 1;
  pen.beginPath();
  ys.forEach((value, at) => {
    if (value === null) return;
    const [x, y] = [Math.min(Math.max(frame.x(xs[at]), -1e6), 1e6), heightOf(frame, value)];
    const starts = (ys[at - 1] ?? null) === null;
    if (starts) pen.moveTo(x, y);
    else pen.lineTo(x, y);
    if (isSparse || (starts && (ys[at + 1] ?? null) === null)) dots.push([x, y]);
  });
  pen.strokeStyle = color;
  pen.lineWidth = width;
  pen.stroke();
  for (const [x, y] of dots) drawDot(pen, x, y, 2.2, color);
}

export function drawDot(pen: Pen, x: number, y: number, radius: number, color: string): void {
  pen.beginPath();
  pen.arc(x, y, radius, 0, 2 * Math.PI);
  pen.fillStyle = color;
  pen.fill();
}

export function drawUpright(pen: Pen, frame: Frame, x: number, color: string, dashes: number[] = []): void {
  pen.beginPath();
  pen.moveTo(Math.round(x) + 0.5, frame.top - 3);
  pen.lineTo(Math.round(x) + 0.5, frame.bottom);
  pen.strokeStyle = color;
  pen.lineWidth = 1;
  pen.setLineDash(dashes);
  pen.stroke();
  pen.setLineDash([]);
}

function drawAxes(pen: Pen, frame: Frame): void {
  const { grid, border, muted } = palette.value;
  pen.textBaseline = "middle";
  pen.textAlign = "right";
  for (const { value, label } of frame.yTicks) {
    pen.fillStyle = grid;
    pen.fillRect(frame.left, Math.round(frame.y(value)), frame.right - frame.left, 1);
    pen.fillStyle = muted;
    pen.fillText(label, frame.left - 8, frame.y(value));
  }
  pen.textAlign = "center";
  for (const { value, label } of frame.xTicks) {
    pen.fillStyle = border;
    pen.fillRect(Math.round(frame.x(value)), frame.bottom, 1, 4);
    pen.fillStyle = muted;
    pen.fillText(label, Math.min(frame.x(value), frame.width - pen.measureText(label).width / 2), frame.bottom + 13);
  }
  pen.fillStyle = border;
  pen.fillRect(frame.left, frame.bottom, frame.right - frame.left, 1);
}

/** A cross on the upper edge for NaN and Inf, and on the lower one for -Inf. */
function drawNonFinite(pen: Pen, frame: Frame, { curve }: Line, color: string): void {
  let last = Number.NEGATIVE_INFINITY;
  pen.beginPath();
  for (const [at, kind] of Object.entries(curve.nonfinite)) {
    const [x, y] = [frame.x(curve.xs[+at]), kind === "-inf" ? frame.bottom - 5 : frame.top + 3];
    if (x < frame.left || x > frame.right || x - last < 9) continue;
    last = x;
    for (const way of [3, -3]) {
      pen.moveTo(x - 3, y - way);
      pen.lineTo(x + 3, y + way);
    }
  }
  pen.strokeStyle = color;
  pen.lineWidth = 1.5;
  pen.stroke();
}

function drawMarks(pen: Pen, frame: Frame, lines: Line[], marks: Mark[]): void {
  const { danger, muted, accent } = palette.value;
  const taken: [number, number][] = [];
  // So many would cover the curve, and are short ticks with one label.
  const areTicks = marks.filter(({ kind }) => kind === "restart").length > MANY_RESTARTS;
  let isTickNamed = false;
  pen.textAlign = "left";
  for (const mark of marks) {
    const place = lines
      .filter(({ run }) => run === (mark.run ?? lines[0].run))
      .map(({ curve }) => placeOfStep(curve, mark.step))
      .find((found) => found !== undefined);
    if (place === undefined || frame.x(place) < frame.left - 1 || frame.x(place) > frame.right + 1) continue;
    // Runs that differ from the start need no mark to show it.
    if (mark.kind === "split" && frame.x(place) < frame.left + 3) continue;
    const color = mark.color ?? { finding: danger, restart: muted, split: accent }[mark.kind];
    const isTick = areTicks && mark.kind === "restart";
    drawUpright(
      pen,
      frame,
      frame.x(place),
      color,
      isTick ? [6, frame.height] : mark.kind === "restart" ? [2, 3] : [5, 3],
    );
    if (isTick && isTickNamed) continue;
    const width = pen.measureText(mark.label).width;
    const left = Math.min(Math.max(frame.x(place) - width / 2, frame.left - 4), frame.width - width - 4);
    if (taken.some(([start, end]) => left < end + 6 && start < left + width + 6)) continue;
    taken.push([left, left + width]);
    isTickNamed ||= isTick;
    pen.fillStyle = color;
    pen.fillText(mark.label, left, frame.top - 10);
  }
}
