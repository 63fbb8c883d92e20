import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { INFINITE, percent } from "./numbers";
import { overlayOf, overlayTitle } from "./overlays";
import { palette } from "./palette";
import { t } from "./strings";
import { CULPRIT, type Tree } from "./tree";
import type { View } from "./view";

const [HEIGHT, LEFT, RIGHT, TOP, FLOOR] = [136, 66, 14, 24, 128];
/** The height of the row for NaN and Inf, which have no place on the scale. */
const BROKEN_ROW = 16;
/** Errors this far below the largest that is no fault would only squeeze the others together. */
const NEGLIGIBLE = 1e-3;
const SLOT = 3;
const REACH = 10;

interface Point {
  entry: number;
  x: number;
}

/** The steps in order, each with its place. Where they crowd into one place, the worst stands for them. */
function pointsOf(tree: Tree, totals: Float64Array, width: number, micro?: number) {
  const [errors, status] = [tree.column("error"), tree.column("status")];
  const isStep = (entry: number) => errors[entry] >= 0 || (totals[entry] >= 0 && !tree.isGroup(entry));
  const all = [...errors.keys()].filter((e) => isStep(e) && (micro === undefined || tree.microStepOf(e) === micro));
  const place = (at: number) => LEFT + ((at + 0.5) / all.length) * (width - LEFT - RIGHT);
  const weight = (entry: number) => (status[entry] === CULPRIT ? Infinity : errors[entry] || 0);
  const slots = new Map<number, Point>();
  all.forEach((entry, at) => {
    const slot = Math.floor(place(at) / SLOT);
    const other = slots.get(slot);
    if (!other || weight(entry) > weight(other.entry)) slots.set(slot, { entry, x: place(at) });
  });
  return { points: [...slots.values()], xOf: (entry: number) => place(all.findLastIndex((other) => other <= entry)) };
}

/** A logarithmic scale that spans the errors which matter and the top of the noise, and its ticks. */
function scaleOf(rounding: number[], noise: number[], others: number[]) {
  const finite = (values: number[]) => values.filter((value) => value > 0 && value < INFINITE);
  const [small, all] = [finite(rounding), finite([...rounding, ...noise, ...others])];
  const notable = small.filter((value) => value >= NEGLIGIBLE * Math.max(...small));
  const high = Math.log10(Math.min(Math.max(...all, 1e-7), 1e3));
  const least = Math.min(...notable, Math.max(...finite(noise), 0) || (small.length ? 1 : 1e-6));
  const low = Math.max(Math.min(Math.log10(least / 3), high - 1.5), -12);
  const hasBroken = [...rounding, ...others].some((value) => value >= INFINITE);
  const ceiling = TOP + (hasBroken ? BROKEN_ROW : 0);
  const yOf = (value: number) =>
    value >= INFINITE
      ? TOP
      : FLOOR - Math.min(Math.max((Math.log10(value) - low) / (high - low), 0), 1) * (FLOOR - ceiling);
  const ticks = hasBroken ? [INFINITE] : [];
  for (let power = Math.floor(high); power > low; power -= Math.ceil((high - low) / 4))
    ticks.push(Number(`1e${power}`));
  return { yOf, ticks };
}

/** Error along the order of execution. A click selects the node. */
export function DepthChart({ view }: { view: View }) {
  const holder = useRef<HTMLDivElement>(null);
  const [width, setWidth] = useState(0);
  const [hovered, setHovered] = useState<Point>();
  useLayoutEffect(() => {
    const observer = new ResizeObserver(() => setWidth(holder.current?.clientWidth ?? 0));
    if (holder.current) observer.observe(holder.current);
    return () => observer.disconnect();
  }, []);
  const tree = view.trees[0];
  const total = "accumulated" in tree.data.overlays ? "accumulated" : "estimated";
  const [errors, expected, totals, status] = ["error", "expected", total, "status"].map((name) => tree.column(name));
  const micro = view.microStep.value;
  const { points, xOf } = useMemo(() => pointsOf(tree, totals, width, micro), [tree, width, micro]);
  const colouring = view.overlay.value;
  const { bands, own } = useMemo(
    () => (colouring.key === "error" ? colouring : overlayOf("error", view.sheet, view.trees)),
    [colouring],
  );
  const { yOf, ticks } = scaleOf(
    points.filter(({ entry }) => status[entry] !== CULPRIT).map(({ entry }) => errors[entry]),
    points.map(({ entry }) => expected[entry]),
    points.flatMap(({ entry }) => [errors[entry], totals[entry]]),
  );
  const known = (values: Float64Array) => points.filter(({ entry }) => values[entry] >= 0);
  const line = (values: Float64Array) =>
    known(values)
      .map(({ entry, x }) => `${x},${yOf(values[entry])}`)
      .join(" ");
  const noise = known(expected);
  // A bar is hit from some way off, unless the pointer is above it.
  const nearest = (event: MouseEvent) => {
    const { left = 0, top = 0 } = holder.current?.getBoundingClientRect() ?? {};
    const [x, y] = [event.clientX - left, event.clientY - top];
    const distance = ({ entry, x: own }: Point) =>
      Math.abs(own - x) +
      Math.min(Math.max(yOf(errors[entry] || 0) - y, 0), REACH) -
      (status[entry] === CULPRIT ? REACH / 2 : 0);
    return points.reduce<Point | undefined>(
      (best, point) => (best && distance(best) <= distance(point) ? best : point),
      undefined,
    );
  };
  const focus = view.focusOn(0);
  const { cool, warm, culprit, selected } = palette();
  const barWidth = Math.min(Math.max((0.6 * width) / points.length, 4), 8);
  const figures = hovered && [errors, expected, totals].map((values) => values[hovered.entry]);
  return (
    <div class="depth-chart" ref={holder}>
      <div class="chart-caption">
        {hovered ? <b>{tree.title(hovered.entry)}</b> : <b>{t().chartTitle}</b>}
        <span class="spacer" />
        {[overlayTitle("error"), t().expectedNoise, overlayTitle(total)].map((label, at) => (
          <span key={label}>
            <i style={{ background: [cool[3], "var(--border-strong)", warm[3]][at] }} />
            {figures && figures[at] >= 0 ? `${label} ${percent(figures[at])}` : label}
          </span>
        ))}
      </div>
      <svg
        width={width}
        height={HEIGHT}
        role="img"
        aria-label={t().chartTitle}
        onPointerMove={(event) => setHovered(nearest(event))}
        onPointerLeave={() => setHovered(undefined)}
        onPointerDown={(event) => {
          const point = nearest(event);
          if (point) view.reveal({ side: 0, entry: point.entry });
        }}
      >
        {ticks.map((tick) => (
          <g key={tick} class="tick">
            <path d={`M${LEFT} ${yOf(tick)}H${width - RIGHT}`} />
            <text x={LEFT - 6} y={yOf(tick) + 3}>
              {percent(tick)}
            </text>
          </g>
        ))}
        {noise.length > 0 && (
          <polygon class="noise" points={`${noise[0].x},${FLOOR} ${line(expected)} ${noise.at(-1)?.x},${FLOOR}`} />
        )}
        {known(errors).map(({ entry, x }) => {
          const y = Math.min(yOf(errors[entry]), FLOOR - 1);
          const place = { x: x - barWidth / 2, y, width: barWidth, height: FLOOR - y };
          const stroke = status[entry] === CULPRIT ? culprit : cool[3];
          return <rect key={entry} class="bar" {...place} fill={bands[own[0][entry]]?.colour} stroke={stroke} />;
        })}
        <polyline points={line(totals)} fill="none" stroke={warm[3]} stroke-width="1.6" />
        {focus > 0 && width > 0 && points.length > 0 && (
          <path class="chart-focus" d={`M${Math.max(xOf(focus), LEFT)} ${TOP - 4}V${FLOOR}`} stroke={selected} />
        )}
        {hovered && <path d={`M${hovered.x} ${TOP}V${FLOOR}`} stroke="var(--text-muted)" />}
        {known(errors).map(
          ({ entry, x }) =>
            status[entry] === CULPRIT && <circle key={entry} cx={x} cy={yOf(errors[entry])} r="4.5" fill={culprit} />,
        )}
      </svg>
    </div>
  );
}
