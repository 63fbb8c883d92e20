import { useMemo } from "preact/hooks";
import { type GivenOverlay, GraphView } from "../../graph/GraphView";
import { get, useLoad } from "../../shell/api";
import { route } from "../../shell/route";
import { Failure, Loading } from "../../shell/States";
import { NAME, oneOf, useAddressed, WHOLE } from "../address";
import { idOf, type Numeric, versionOf } from "../catalog";
import { number, percent, toNumber } from "../format";
import { Bar, Segments, StepSlider, useParts } from "../parts";
import type { Measure, RunProps } from "./details";
import { NotLogged, Questions } from "./Missing";
import { t } from "./strings";

interface Layer {
  name: string;
  value: Numeric;
  /** Those of the graph that use it. */
  nodes: string[];
}

interface Measured {
  measure: Measure;
  layers: Layer[];
  steps: number[];
  /** Of the usual values over all steps, so that a colour means the same at each. */
  range: [number, number] | null;
}

const sizeOf = ({ value }: Layer) => (typeof value === "number" ? value : Number.POSITIVE_INFINITY);
const isShare = (measure: Measure) => measure === "dead" || measure === "saturated";

export function ModelGraph({ name, details }: RunProps) {
  const { tag, operator } = route.value;
  const linked = details.plots.find((plot) => plot.lines.some((line) => line.tag === tag))?.family;
  const hinted = /grad/.test(tag ?? "") ? "gradient_norm" : linked;
  const [wanted, setWanted] = useAddressed("measure", NAME);
  const [step, setStep] = useAddressed("step", WHOLE);
  const [layer, setLayer] = useAddressed("layer", NAME);
  const measure: Measure | undefined =
    details.measures.find((each) => each === (wanted ?? hinted)) ?? details.measures[0];
  const version = versionOf([name]);
  const graph = useLoad(
    (signal) =>
      get<{ source: string | null; select: string | null }>("runs/graph", { run: idOf(name), layer, operator }, signal),
    [layer, version],
  );
  const { data: measured } = useLoad(
    async (signal) => measure && get<Measured>("runs/layers", { run: idOf(name), measure, step }, signal),
    [measure, step, version],
  );
  const overlay = useMemo(() => measured && overlayOf(measured), [measured, t()]);
  const options = Object.fromEntries(details.measures.map((each) => [each, t().families[each]]));
  return (
    <>
      {measure && (
        <div class="runs-toolbar">
          <span class="muted">{t().colourBy}</span>
          <Segments label={t().colourBy} options={options} value={measure} onChange={setWanted} />
          {measured && (
            <StepSlider
              steps={measured.steps}
              position={
                step === undefined
                  ? undefined
                  : Math.max(
                      measured.steps.findLastIndex((each) => each <= step),
                      0,
                    )
              }
              onChange={(at) => setStep(at === undefined ? undefined : measured.steps[at])}
            />
          )}
        </div>
      )}
      <div class="run-graph">
        <div class="run-card run-graph-view">
          {graph.error && <Failure error={graph.error} retry={graph.retry} />}
          {!graph.error && !graph.data && <Loading />}
          {graph.data?.source === null && <NotLogged name={name} topic="graph" />}
          {graph.data?.source && (
            <GraphView source={graph.data.source} overlay={overlay} select={graph.data.select ?? layer} />
          )}
        </div>
        <aside class="run-card" aria-label={t().layers}>
          {measured && <Layers measured={measured} chosen={layer} onChoose={setLayer} />}
          {!measure && <Questions name={name} topics={["update_ratio", "gradient_norm"]} />}
        </aside>
      </div>
    </>
  );
}

/** A bias starts at zero, which inflates its ratio, so it colours only a node that has no other parameter,
 * unless it is not finite. */
function overlayOf({ measure, layers, range }: Measured): GivenOverlay {
  const largest = (some: Layer[]) => {
    const found = new Map<string, number>();
    for (const layer of some) {
      for (const node of layer.nodes) found.set(node, Math.max(found.get(node) ?? 0, sizeOf(layer)));
    }
    return found;
  };
  const telling = layers.filter(({ name, value }) => !/bias/i.test(name) || typeof value !== "number");
  const values = Object.fromEntries([...largest(layers), ...largest(telling)]);
  const title = t().families[measure];
  if (isShare(measure)) return { title, values, domain: [0, 1], format: percent };
  return { title, values, scale: "log", domain: range ?? undefined, format: (value) => number(value, 2) };
}

function Layers({ measured, chosen, onChoose }: { measured: Measured; chosen?: string; onChoose(name: string): void }) {
  const { measure, layers, range } = measured;
  const [low, high] = (range ?? [1, 1]).map(Math.log10);
  const shareOf = (value: number) => (isShare(measure) ? value : (Math.log10(value) - low + 0.3) / (high - low + 0.3));
  const [order, setOrder] = useAddressed("order", oneOf("model", "high", "low"));
  const sorted =
    order === "model" ? layers : layers.toSorted((a, b) => (sizeOf(b) - sizeOf(a) || 0) * (order === "high" ? 1 : -1));
  const [part, more] = useParts(sorted, 400);
  return (
    <>
      <header>
        <Segments label={t().order} options={t().orders} value={order} onChange={setOrder} />
      </header>
      <div class="run-layers">
        {part.map(({ name, value }) => (
          <button key={name} type="button" title={name} aria-pressed={name === chosen} onClick={() => onChoose(name)}>
            <span>{name.split(/(?<=\.)/).flatMap((piece) => [piece, <wbr key={piece} />])}</span>
            <b class={typeof value === "number" ? undefined : "not-finite"}>
              {isShare(measure) ? percent(toNumber(value) as number) : number(value, 3)}
            </b>
            <Bar share={shareOf(toNumber(value) as number)} />
          </button>
        ))}
        {more}
      </div>
    </>
  );
}
