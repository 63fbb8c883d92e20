import { useLayoutEffect, useRef } from "preact/hooks";
import { count, percent, short, toNumber } from "../numbers";
import { palette } from "../palette";
import { t } from "../strings";
import type { Figure, Grid, Preview } from "../types";

const [WIDTH, HEIGHT] = [300, 56];
const DECADES = 4;
const COLOURS = ["var(--series-2)", "var(--series-1)"];

export function TensorPreview({ preview }: { preview: Preview }) {
  const { statistics, histograms, heat, worst, first, blocks, redacted } = preview;
  const paired = statistics.length > 1;
  const words = t().statistics;
  const names = (Object.keys(words) as (keyof typeof words)[]).filter((name) =>
    statistics.some((side) => side[name] || (name in side && name !== "nonFinite")),
  );
  const format = (name: string, value?: Figure) => {
    if (value === undefined) return "–";
    return name === "zeros"
      ? percent(value)
      : name === "elements" || name === "nonFinite"
        ? count(Number(value))
        : short(value);
  };
  return (
    <div class="tensor-preview">
      {histograms && (
        <figure>
          <Histograms counts={histograms} />
          <figcaption>
            <span>{short(preview.low ?? 0, 3)}</span>
            {paired &&
              t().sides.map((name, side) => (
                <span key={name}>
                  <i style={{ background: COLOURS[side] }} />
                  {name}
                </span>
              ))}
            <span>{short(preview.high ?? 0, 3)}</span>
          </figcaption>
        </figure>
      )}
      {heat && <HeatMap heat={heat} />}
      {redacted && blocks && <HeatMap heat={blocks} relative />}
      {!!worst?.length && (
        <table class="numbers worst">
          <thead>
            <tr>
              {[t().worstElements, ...t().sides].map((name) => (
                <th key={name}>{name}</th>
              ))}
            </tr>
          </thead>
          <tbody>
            {worst.map(({ index, suspect, golden }) => (
              <tr key={`${index}`}>
                <th class="mono">{`[${index.join(", ")}]`}</th>
                <td>{short(suspect, 6)}</td>
                <td>{short(golden, 6)}</td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
      <table class="numbers">
        <tbody>
          {names.map((name) => (
            <tr key={name}>
              <th>{words[name]}</th>
              {statistics.map((side, at) => (
                <td key={COLOURS[at]}>{format(name, side[name])}</td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      {!!first?.length && (
        <p class="mono muted">{`[${first.map((value) => short(value)).join(", ")}${Number(statistics[0].elements) > first.length ? ", …" : ""}]`}</p>
      )}
      {redacted && <p class="muted">{t().valuesLeftOut}</p>}
    </div>
  );
}

/** Heights are square roots, so that the tails show. */
function Histograms({ counts }: { counts: number[][] }) {
  const tallest = Math.sqrt(Math.max(...counts.flat(), 1));
  const steps = (bins: number[]) =>
    bins.map((bin) => `V${HEIGHT - ((HEIGHT - 2) * Math.sqrt(bin)) / tallest}h${WIDTH / bins.length}`);
  return (
    <svg
      class="bins"
      viewBox={`0 0 ${WIDTH} ${HEIGHT}`}
      preserveAspectRatio="none"
      role="img"
      aria-label={t().histogram}
    >
      {counts.map((bins, side) => {
        const colour = COLOURS[counts.length > 1 ? side : 1];
        return <path key={colour} d={`M0 ${HEIGHT}${steps(bins).join("")}V${HEIGHT}`} fill={colour} stroke={colour} />;
      })}
    </svg>
  );
}

function HeatMap({ heat, relative }: { heat: Grid; relative?: boolean }) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const cells = heat.cells.map((row) => row.map(toNumber));
  const largest = Math.max(...cells.flat().filter(Number.isFinite), 0);
  const { warm } = palette();
  const shade = (cell: number) =>
    relative ? Math.max(1 + Math.log10(cell / (largest || 1)) / DECADES, 0) : cell / (largest || 1);
  useLayoutEffect(() => {
    const context = canvas.current?.getContext("2d");
    if (!context) return;
    cells.forEach((row, y) => {
      row.forEach((cell, x) => {
        const at = Math.min(shade(cell) * (warm.length - 1), warm.length - 1.001);
        const blend = `color-mix(in srgb, ${warm[Math.floor(at)]}, ${warm[Math.ceil(at)]} ${100 * (at % 1)}%)`;
        context.fillStyle = Number.isFinite(cell) ? blend : "#7a1f5c";
        context.fillRect(x, y, 1, 1);
      });
    });
  }, [heat, warm]);
  return (
    <figure>
      <canvas
        class="heat-map"
        ref={canvas}
        width={cells[0].length}
        height={cells.length}
        style={{ height: `${Math.min(Math.max(8 * cells.length, 20), 84)}px` }}
        aria-label={t().heatMap}
      />
      <figcaption>
        <span>{(relative ? t().blockAxes : t().heatAxes)(count(heat.rows), count(heat.columns))}</span>
        <span>
          0 <i class="ramp" style={{ background: `linear-gradient(90deg, ${warm.join()})` }} />{" "}
          {relative ? `~${percent(largest)}` : short(largest, 3)}
        </span>
      </figcaption>
    </figure>
  );
}
