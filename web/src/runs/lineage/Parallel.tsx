import { useMemo, useRef, useState } from "preact/hooks";
import type { Row } from "../catalog";
import { emphasis, type Span } from "../charts/settings";
import { isMetric, label } from "../columns";
import { runLink } from "../links";
import { useSize } from "../sizing";
import { type Dimension, shortened } from "./dimensions";
import { ranges } from "./ranges";

interface Props {
  rows: Row[];
  kept: Row[];
  dimensions: Dimension[];
  colorOf(row: Row): string;
}

const [HEIGHT, TOP, BOTTOM, MARGIN, NARROWEST] = [300, 36, 288, 72, 92];

export function Parallel({ rows, kept, dimensions, colorOf }: Props) {
  const area = useRef<HTMLDivElement>(null);
  const width = Math.max(useSize(area).width, 2 * MARGIN + NARROWEST * (dimensions.length - 1));
  const gap = (width - 2 * MARGIN) / Math.max(dimensions.length - 1, 1);
  const trace = (row: Row) => {
    const ys = dimensions.map((dimension) => heightOf(dimension.placeOf(row)).toFixed(1));
    const bends = ys
      .slice(1)
      .map(
        (y, at) =>
          `C${MARGIN + (at + 0.4) * gap} ${ys[at]} ${MARGIN + (at + 0.6) * gap} ${y} ${MARGIN + (at + 1) * gap} ${y}`,
      );
    return `M${MARGIN} ${ys[0]}${bends.join("") || "h40"}`;
  };
  const paths = useMemo(() => new Map(rows.map((row) => [row, trace(row)])), [rows, dimensions, width]);
  const pathOf = (row: Row) => paths.get(row) as string;
  return (
    <div ref={area} class="run-parallel">
      <svg class="dropped" width={width} height={HEIGHT} aria-hidden="true">
        {kept.length < rows.length && <path d={[...paths.values()].join("")} />}
      </svg>
      <svg
        class="run-drawing"
        width={width}
        height={HEIGHT}
        aria-label={dimensions.map(({ column }) => label(column)).join(", ")}
      >
        <g class={kept.length > 60 ? "threads many" : "threads"} onPointerLeave={() => (emphasis.value = undefined)}>
          {kept.map((row) => (
            <a key={row.name} href={runLink(row.name)} tabIndex={-1} onPointerEnter={() => (emphasis.value = row.name)}>
              <title>{row.name}</title>
              <path d={pathOf(row)} stroke={colorOf(row)} />
            </a>
          ))}
        </g>
        <Stressed rows={kept} pathOf={pathOf} />
        {dimensions.map((dimension, at) => (
          <Upright
            key={dimension.column}
            dimension={dimension}
            x={MARGIN + at * gap}
            room={Math.min(gap, 2 * MARGIN)}
          />
        ))}
      </svg>
    </div>
  );
}

const heightOf = (place: number) => BOTTOM - place * (BOTTOM - TOP);

function Stressed({ rows, pathOf }: { rows: Row[]; pathOf(row: Row): string }) {
  const row = rows.find(({ name }) => name === emphasis.value);
  return row ? <path class="stressed" d={pathOf(row)} /> : null;
}

interface UprightProps {
  dimension: Dimension;
  x: number;
  room: number;
}

function Upright({ dimension: { column, ticks, rangeOf, placesOf }, x, room }: UprightProps) {
  const [from, setFrom] = useState<number>();
  const [dragged, setDragged] = useState<Span>();
  const range = ranges.value[column];
  const brush = dragged ?? (range && placesOf(range));
  const onBrush = (span?: Span) => {
    setDragged(span);
    ranges.value = { ...ranges.value, [column]: span && rangeOf(span) };
  };
  const release = () => {
    setFrom(undefined);
    setDragged(undefined);
  };
  const placeAt = (event: PointerEvent) => {
    const { top } = ((event.currentTarget as SVGElement).ownerSVGElement as Element).getBoundingClientRect();
    return Math.min(Math.max((BOTTOM - event.clientY + top) / (BOTTOM - TOP), -0.02), 1.02);
  };
  const press = (event: PointerEvent) => {
    (event.currentTarget as SVGElement).setPointerCapture(event.pointerId);
    setFrom(placeAt(event));
    onBrush();
  };
  const move = (event: PointerEvent) => {
    const to = placeAt(event);
    if (from !== undefined && Math.abs(to - from) > 0.01) onBrush([Math.min(from, to), Math.max(from, to)]);
  };
  return (
    <g class={isMetric(column) ? "upright metric" : "upright"} transform={`translate(${x})`} data-column={column}>
      <text class="name" y={16} text-anchor="middle">
        <title>{label(column)}</title>
        {shortened(label(column), Math.floor(room / 7))}
      </text>
      <path
        class="rule strong"
        d={`M0 ${TOP}V${BOTTOM}${ticks.map(({ place }) => `M-4 ${heightOf(place)}h4`).join("")}`}
      />
      {ticks.map((tick) => (
        <text key={tick.place} x={-8} y={heightOf(tick.place) + 4} text-anchor="end">
          {shortened(tick.label, 11)}
        </text>
      ))}
      {brush && (
        <rect
          class="brush"
          x={-7}
          y={heightOf(brush[1])}
          width={14}
          height={heightOf(brush[0]) - heightOf(brush[1])}
          rx={3}
        />
      )}
      <rect
        class="grip"
        x={-14}
        y={TOP - 8}
        width={28}
        height={BOTTOM - TOP + 16}
        onPointerDown={press}
        onPointerMove={move}
        onLostPointerCapture={release}
      />
    </g>
  );
}
