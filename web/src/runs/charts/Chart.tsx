import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { post, useLoad } from "../../shell/api";
import { IconButton } from "../../shell/Icon";
import { FLAG, useAddressed } from "../address";
import { idOf, settling, versionOf } from "../catalog";
import { palette } from "../colors";
import { Menu } from "../parts";
import { useSize, useWhileSeen } from "../sizing";
import { frameFor, spanOf } from "./frame";
import { type Curve, isEarlierPass, type Line, type LineSource, type Mark, smoothed } from "./lines";
import { Plot } from "./Plot";
import { saveCsv, savePicture } from "./saving";
import { axis, emphasis, fitBulk, logScale, smoothing, zoom } from "./settings";
import { t } from "./strings";

interface Props {
  title: string;
  sources: LineSource[];
  marks?: Mark[];
  /** Whether it starts on a log scale. */
  log?: boolean;
  legend?: boolean;
  /** It starts wide, and comes into view. */
  focused?: boolean;
}

const MOST_IN_LEGEND = 8;

export function Chart({ title, sources, marks = [], log = false, legend = true, focused = false }: Props) {
  const area = useRef<HTMLDivElement>(null);
  const { width, height } = useSize(area);
  // The address holds where the user has departed from how the chart starts.
  const [isResized, setResized] = useAddressed(`wide.${title}`, FLAG);
  const [isRescaled, setRescaled] = useAddressed(`log.${title}`, FLAG);
  const wide = focused !== isResized;
  const [failure, setFailure] = useState<Error>();
  useEffect(() => void (focused && area.current?.scrollIntoView({ block: "center" })), [focused]);

  const { lines, error, settled } = useLines(area, sources, width);
  const options = { axis: axis.value, log: (log || logScale.value) !== isRescaled, fitBulk: fitBulk.value };
  const whole = spanOf(lines ?? []);
  const frameAt = (across: number, down: number) =>
    frameFor(lines ?? [], across, down, { ...options, span: zoom.value ?? whole });
  const frame = useMemo(
    () => (lines?.length && width ? frameAt(width, height) : undefined),
    [lines, width, height, zoom.value, ...Object.values(options)],
  );
  const allMarks = [...marks, ...restartsOf(lines ?? [])];
  const absent = lines ? sources.length - lines.filter((line) => !isEarlierPass(line)).length : 0;
  const turns = (lines ?? []).reduce((most, { curve }) => Math.max(most, curve.passes - 1), 0);
  const problem = (error ?? failure)?.message;
  return (
    <figure
      class={wide ? "run-card chart wide" : "run-card chart"}
      aria-label={title}
      aria-busy={!settled}
      data-span={frame?.x.domain().join(" ")}
    >
      <header>
        <h3 title={title}>{title}</h3>
        {frame && absent > 0 && axis.value === "epoch" && <span class="chip warning">{t().withoutEpochs(absent)}</span>}
        {turns > 0 && (
          <span class="chip" title={t().goesBackHint}>
            {t().goesBack(turns)}
          </span>
        )}
        <span class="spacer" />
        <span class="chart-tools">
          <button
            type="button"
            class="icon-button wide"
            title={t().logScale}
            aria-pressed={frame?.log ?? options.log}
            onClick={() => setRescaled(!isRescaled)}
          >
            {t().log}
          </button>
          <IconButton icon="fit" label={t().enlarge} pressed={wide} onClick={() => setResized(!isResized)} />
          <Menu icon="download" label={t().download} closes>
            <button type="button" onClick={() => saveCsv(title, sources).catch(setFailure)}>
              {t().csv}
            </button>
            <button
              type="button"
              disabled={!frame}
              onClick={() => savePicture(title, frameAt(960, 440), lines ?? [], allMarks)}
            >
              {t().picture}
            </button>
          </Menu>
        </span>
      </header>
      <div ref={area} class="chart-area">
        {frame && lines && <Plot title={title} frame={frame} lines={lines} marks={allMarks} whole={whole} />}
        {(problem || lines?.length === 0) && (
          <p class="chart-note">{problem ?? (axis.value === "epoch" ? t().noEpochs : t().noPoints)}</p>
        )}
      </div>
      {legend && sources.length > 1 && <Legend sources={sources} />}
    </figure>
  );
}

function useLines(area: { current: HTMLElement | null }, sources: LineSource[], width: number) {
  const lines = sources.map(({ run, tag, rank }) => ({ run: idOf(run), tag, rank }));
  // A column to a pixel, in steps, so that dragging the window's edge does not ask at every pixel.
  const columns = Math.min(Math.ceil(width / 64) * 64, 4096);
  const trends = smoothing.value > 0 || fitBulk.value;
  const [low, high] = zoom.value ?? [];
  const wanted = settling.value ? "" : JSON.stringify({ lines, axis: axis.value, columns, low, high, trends });
  const [question, version] = useWhileSeen(area, [wanted, versionOf(sources.map(({ run }) => run))] as const) ?? [];
  const { data, error } = useLoad(async () => {
    if (!question || !columns) return undefined;
    const body = JSON.parse(question);
    const curves = await post<(Curve[] | null)[]>("runs/curves", body);
    const found = new Map(curves.map((curve, index) => [keyOf(body.lines[index]), curve]));
    return { question, axis: body.axis, found };
  }, [question, version]);
  const drawn = useMemo(() => {
    if (data?.axis !== axis.value) return undefined;
    const found = sources.flatMap((source, index): Line[] => {
      const passes = data.found.get(keyOf(lines[index])) ?? [];
      return passes.map((curve, at) => ({ ...source, curve, pass: passes.length > 1 ? at + 1 : undefined }));
    });
    if (!found.length && data.question !== wanted) return undefined;
    const [start, end] = zoom.value ?? spanOf(found);
    const reach = 0.05 * smoothing.value ** 2 * (end - start);
    return found.map((line) => (reach > 0 ? { ...line, smooth: smoothed(line.curve, reach) } : line));
  }, [data, axis.value, smoothing.value, palette.value, JSON.stringify([lines, sources])]);
  return { lines: drawn, error, settled: !!error || data?.question === wanted };
}

const keyOf = ({ run, tag, rank }: Pick<LineSource, "run" | "tag" | "rank">) =>
  JSON.stringify([run, tag, rank ?? null]);

function restartsOf(lines: Line[]): Mark[] {
  const byRun = new Map(lines.filter((line) => !line.isBackdrop).map((line) => [line.run, line]));
  return [...byRun].flatMap(([run, { curve, color }]) =>
    curve.restarts.map(
      (step): Mark => ({ run, step, kind: "restart", label: t().restart, color: byRun.size > 1 ? color : undefined }),
    ),
  );
}

function Legend({ sources }: { sources: LineSource[] }) {
  if (sources.length > MOST_IN_LEGEND)
    return <figcaption class="chart-legend">{t().manyLines(sources.length)}</figcaption>;
  return (
    <figcaption class="chart-legend">
      {sources.map(({ label, color }) => (
        <span
          key={label}
          title={label}
          onPointerEnter={() => (emphasis.value = label)}
          onPointerLeave={() => (emphasis.value = undefined)}
        >
          <i class="run-dot" style={{ background: color }} />
          {label}
        </span>
      ))}
    </figcaption>
  );
}
