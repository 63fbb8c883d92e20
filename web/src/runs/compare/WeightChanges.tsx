import { get, useLoad } from "../../shell/api";
import { Failure, Loading } from "../../shell/States";
import { oneOf, useAddressed } from "../address";
import { idOf, type Numeric } from "../catalog";
import { number, percent } from "../format";
import { Bar, Card, Segments, useParts } from "../parts";
import type { Checkpoint } from "../run/details";
import { t } from "./strings";

interface Side {
  run: string;
  saved: Checkpoint;
}

/** Only `name` and `shapes` are there unless both sides have the tensor, in one shape. */
interface Change {
  name: string;
  shapes: (number[] | null)[];
  /** A running mean or a count of batches, say. The optimizer does not train it. */
  statistic?: boolean;
  norms?: Numeric[];
  change?: Numeric | null;
  cosine?: Numeric | null;
  largest?: Numeric;
  nonfinite?: [number, number];
}

export function WeightChanges({ first, second }: { first: Side; second: Side }) {
  const [order, setOrder] = useAddressed("order", oneOf("model", "change"));
  const pair = {
    first: idOf(first.run),
    first_number: first.saved.number,
    second: idOf(second.run),
    second_number: second.saved.number,
  };
  const {
    data = [],
    error,
    loading,
    retry,
  } = useLoad((signal) => get<Change[]>("runs/checkpoints", pair, signal), Object.values(pair));
  const [part, more] = useParts(
    order === "model" ? data : data.toSorted((a, b) => +isAside(a) - +isAside(b) || urgency(b) - urgency(a)),
    200,
  );
  if (error) return <Failure error={error} retry={retry} />;
  if (loading) return <Loading />;
  const largest = Math.max(...data.map((row) => (typeof row.change === "number" && !row.statistic ? row.change : 0)));
  const [from, to] = [first, second].map(({ run, saved }) => t().checkpoint(run, number(saved.step)));
  const tools = (
    <>
      <span class="chip">{t().tally(data.filter((row) => row.largest !== 0).length, data.length)}</span>
      <Segments label={t().order} options={t().orders} value={order} onChange={setOrder} />
    </>
  );
  return (
    <Card title={t().weights} hint={t().weightsHint(from, to)} tools={tools}>
      <div class="run-table">
        <table class="table">
          <thead>
            <tr>
              <th>{t().tensor}</th>
              <th class="detail">{t().shape}</th>
              <th>{t().change}</th>
              <td class="bar" />
              <th class="figure">{t().cosine}</th>
              <th class="figure detail">{t().norms}</th>
              <th class="figure detail">{t().largest}</th>
            </tr>
          </thead>
          <tbody>
            {part.map((row) => (
              <tr key={row.name}>
                <td>
                  <span class="mono">{row.name}</span> {row.statistic && <span class="chip">{t().statistic}</span>}
                </td>
                <td class="muted detail">
                  {[...new Set(row.shapes.flatMap((shape) => (shape ? [shape.join(" × ")] : [])))].join(" → ")}
                </td>
                <td>
                  <Verdict row={row} />
                </td>
                <td class="bar">
                  {typeof row.change === "number" && !row.statistic && <Bar share={row.change / largest} />}
                </td>
                <td class="figure">{number(row.cosine)}</td>
                <td class="figure detail">{row.norms?.map((norm) => number(norm)).join(" → ")}</td>
                <td class="figure detail">{number(row.largest)}</td>
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      {more}
    </Card>
  );
}

/** What cannot be measured comes before any change that can. */
const urgency = ({ change }: Change) => (typeof change === "number" ? change : Number.MAX_VALUE);
/** Statistics move far more than weights do. They come last, unless they have gone wrong. */
const isAside = ({ statistic, largest }: Change) => !!statistic && typeof largest === "number";

function Verdict({ row: { shapes, norms, change, largest, nonfinite } }: { row: Change }) {
  if (shapes.includes(null)) return <span class="chip warning">{t().onlyIn(shapes.findIndex(Boolean))}</span>;
  if (!norms || !nonfinite) return <span class="chip warning">{t().otherShape}</span>;
  if (largest === 0) return <span class="chip">{t().identical}</span>;
  if (typeof largest !== "number") return <span class="chip danger">{t().notFinite(...nonfinite)}</span>;
  return <>{typeof change === "number" ? percent(change) : t().fromZero}</>;
}
