import { scaleLinear } from "d3-scale";
import { useEffect, useRef, useState } from "preact/hooks";
import { get, useLoad } from "../../shell/api";
import { remembered } from "../../shell/remembered";
import { SPAN, useAddressed } from "../address";
import { idOf, type Numeric, versionOf } from "../catalog";
import { paddedScale, type Tick, valueTicks } from "../charts/frame";
import { nearest } from "../charts/lines";
import { rampColor } from "../colors";
import { number } from "../format";
import { Segments } from "../parts";
import { useSize, useWhileSeen } from "../sizing";
import type { RunProps } from "./details";
import { Gallery } from "./Gallery";
import { t } from "./strings";

interface Outline {
  /** Among the tag's histograms, in the order in which they were logged. */
  position: number;
  step: number;
  min: number;
  max: number;
  mean: Numeric;
  /** In equal bins from `min` to `max`. Empty if no element is finite. */
  counts: number[];
  /** At 5, 25, 50, 75 and 95%. */
  quantiles: number[];
  nonfinite: number;
}

interface Selection {
  total: number;
  /** How many have not yet been read, to see whether they stand out. */
  unchecked: number;
  /** The step of the first that holds NaN or Inf. */
  nonfinite_from: number | null;
  steps: Outline[];
}

interface Drawing {
  outlines: Outline[];
  width: number;
  height: number;
  pointed?: Outline;
  onPoint(outline?: Outline): void;
}

const MOST = { ridges: 32, bands: 160 };
const ZOOM = 8;
const look = remembered<"ridges" | "bands">("runs.histograms", "ridges");

export function Histograms(run: RunProps) {
  const tools = (
    <Segments label={t().look} options={t().looks} value={look.value} onChange={(chosen) => (look.value = chosen)} />
  );
  return (
    <Gallery
      {...run}
      kind="histogram"
      tools={tools}
      card={(tag) => <HistogramCard key={tag} name={run.name} tag={tag} />}
    />
  );
}

export function HistogramCard({ name, tag }: { name: string; tag: string }) {
  const area = useRef<HTMLDivElement>(null);
  const size = useSize(area);
  const version = useWhileSeen(area, versionOf([name]));
  const [pointed, setPointed] = useState<Outline>();
  const [span, setSpan] = useAddressed(`zoom.${tag}`, SPAN);
  const range = span && { first: span[0], end: span[1] };
  const [run, most] = [idOf(name), MOST[look.value]];
  const { data, error, retry } = useLoad(
    async (signal) => (version ? get<Selection>("runs/histograms", { run, tag, most, ...range }, signal) : undefined),
    [run, tag, most, span, version],
  );
  const unchecked = useWhileSeen(area, data?.unchecked);
  useEffect(() => void (unchecked && retry()), [unchecked]);
  const isPart = !!data && data.steps.length < data.total;
  const zoomIn = () => {
    if (!isPart || !pointed) return;
    const count = Math.max(Math.ceil((range ? range.end - range.first : data.total) / ZOOM), most);
    const first = Math.max(Math.min(pointed.position - (count >> 1), data.total - count), 0);
    setSpan([first, first + count]);
    setPointed(undefined);
  };
  const read = pointed ?? data?.steps.at(-1);
  const Look = look.value === "ridges" ? Ridges : Bands;
  return (
    <figure class="run-card chart histogram" aria-label={tag} aria-busy={!error && (!data || data.unchecked > 0)}>
      <header>
        <h3 title={tag}>{tag}</h3>
        <span class="spacer" />
        {data && data.nonfinite_from !== null && (
          <span class="chip danger">{t().notFiniteFrom(number(data.nonfinite_from))}</span>
        )}
        {isPart && (
          <span class="chip" title={t().someHistogramsHint}>
            {data.unchecked
              ? t().checking(number(data.unchecked))
              : t().someHistograms(number(data.steps.length), number(data.total))}
          </span>
        )}
        {range && (
          <button type="button" class="icon-button wide" onClick={() => setSpan(undefined)}>
            {t().allHistograms}
          </button>
        )}
      </header>
      <div ref={area} class="chart-area" onPointerUp={zoomIn}>
        {error && <p class="chart-note">{error.message}</p>}
        {data && size.width > 0 && <Look outlines={data.steps} {...size} pointed={pointed} onPoint={setPointed} />}
      </div>
      <figcaption class="chart-legend">
        {read && <b>{t().atStep(number(read.step))}</b>}
        {read && read.counts.length > 0 && (
          <span>{t().spread(number(read.min, 3), number(read.mean, 3), number(read.max, 3))}</span>
        )}
        {read && read.nonfinite > 0 && <span class="not-finite">{t().nonfinite(number(read.nonfinite))}</span>}
      </figcaption>
    </figure>
  );
}

function valueScale(outlines: Outline[]) {
  const filled = outlines.filter((outline) => outline.counts.length);
  const [low, high] = [Math.min(...filled.map(({ min }) => min)), Math.max(...filled.map(({ max }) => max))];
  return paddedScale(filled.length ? [low, high] : [-1, 1], false);
}

/** One hill for each step, the earliest at the back. */
function Ridges({ outlines: shown, width, height, pointed, onPoint }: Drawing) {
  const bottom = height - 22;
  const rise = shown.length > 1 ? (bottom - 8) * Math.max(0.38, 1.3 / shown.length) : bottom - 8;
  const x = valueScale(shown).range([14, width - 52]);
  const bases = shown.map((_, at) =>
    shown.length > 1 ? 8 + rise + ((bottom - 8 - rise) * at) / (shown.length - 1) : bottom,
  );
  const hill = ({ min, max, counts }: Outline, base: number) => {
    const peak = Math.max(...counts);
    const [left, right] = [x(min) - 1, x(max) + 1];
    const tops = counts.map(
      (count, at) => `${left + ((at + 0.5) * (right - left)) / counts.length} ${base - (rise * count) / peak}`,
    );
    return `M${left} ${base}L${tops.join("L")}L${right} ${base}Z`;
  };
  const labelEvery = Math.ceil(shown.length / 6);
  return (
    <svg
      class="run-drawing"
      width={width}
      height={height}
      role="img"
      onPointerMove={(event) => onPoint(shown[nearest(bases, event.offsetY)])}
      onPointerLeave={() => onPoint()}
    >
      <title>{t().looks.ridges}</title>
      <Ticks
        ticks={valueTicks(x, false, width / 80)}
        place={(value) => ({ x: x(value), y: height - 6 })}
        anchor="middle"
      />
      {shown.map((outline, at) => (
        <g key={outline.position} opacity={pointed && pointed !== outline ? 0.35 : 1}>
          <path class="rule" d={`M14 ${bases[at]}H${width - 50}`} />
          {(shown.length - 1 - at) % labelEvery === 0 && (
            <text x={width - 46} y={bases[at] + 3}>
              {number(outline.step)}
            </text>
          )}
          {outline.counts.length > 0 && (
            <g style={{ color: rampColor((0.75 * at) / shown.length) }}>
              <path class="ridge" d={hill(outline, bases[at])} />
              <path class="reach" d={`M${x(outline.min) - 1} ${bases[at]}H${x(outline.max) + 1}`} />
            </g>
          )}
          {outline.nonfinite > 0 && <Cross x={width - 56} y={bases[at]} />}
        </g>
      ))}
    </svg>
  );
}

/** The median over the steps, in bands that hold half, nine tenths and all of the elements. */
function Bands({ outlines, width, height, pointed, onPoint }: Drawing) {
  // Steps that repeat or go back would fold the bands over, so those go in the order in which they were logged.
  const rises = outlines.every(({ step }, at) => !at || step > outlines[at - 1].step);
  const placeOf = (outline: Outline) => (rises ? outline.step : outline.position);
  const places = outlines.map(placeOf);
  const [left, right, bottom] = [54, width - 14, height - 22];
  const x = scaleLinear([places[0], places.at(-1) as number], [left, right]);
  const y = valueScale(outlines).range([bottom, 10]);
  const filled = outlines.filter((outline) => outline.counts.length);
  const edge = (level: number) =>
    filled.flatMap((outline) => {
      const [across, at] = [x(placeOf(outline)), y([outline.min, ...outline.quantiles, outline.max][level])];
      return filled.length > 1 ? [`${across} ${at}`] : [`${across - 12} ${at}`, `${across + 12} ${at}`];
    });
  const stepTicks = rises
    ? valueTicks(x, false, width / 90).filter(({ value }) => Number.isInteger(value))
    : outlines
        .filter((_, at) => at % Math.ceil((outlines.length * 90) / width) === 0)
        .map(({ position, step }) => ({ value: position, label: number(step) }));
  return (
    <svg
      class="run-drawing"
      width={width}
      height={height}
      role="img"
      onPointerMove={(event) => onPoint(outlines[nearest(places, x.invert(event.offsetX))])}
      onPointerLeave={() => onPoint()}
    >
      <title>{t().looks.bands}</title>
      <Ticks ticks={valueTicks(y, false, 5)} place={(value) => ({ x: left - 8, y: y(value) + 4 })} anchor="end" />
      <Ticks ticks={stepTicks} place={(value) => ({ x: x(value), y: height - 6 })} anchor="middle" />
      {valueTicks(y, false, 5).map(({ value }) => (
        <path key={value} class="rule" d={`M${left} ${y(value)}H${right}`} />
      ))}
      {filled.length > 0 &&
        [0, 1, 2].map((level) => (
          <path key={level} class="quantiles" d={`M${[...edge(level), ...edge(6 - level).reverse()].join("L")}Z`} />
        ))}
      {filled.length > 0 && <path class="median" d={`M${edge(3).join("L")}`} />}
      {outlines.map(({ nonfinite }, at) => nonfinite > 0 && <Cross key={places[at]} x={x(places[at])} y={10} />)}
      {pointed && <path class="rule strong" d={`M${x(placeOf(pointed))} 10V${bottom}`} />}
    </svg>
  );
}

function Ticks(props: { ticks: Tick[]; place(value: number): { x: number; y: number }; anchor: "middle" | "end" }) {
  return (
    <g text-anchor={props.anchor}>
      {props.ticks.map(({ value, label }) => (
        <text key={value} {...props.place(value)}>
          {label}
        </text>
      ))}
    </g>
  );
}

function Cross({ x, y }: { x: number; y: number }) {
  return <path class="cross" d={`M${x - 3} ${y - 3}l6 6m0 -6l-6 6`} />;
}
