import { get, useLoad } from "../../shell/api";
import { translated } from "../../shell/messages";
import { Empty, Failure, Loading } from "../../shell/States";
import { addressed } from "../address";
import { idOf, versionOf } from "../catalog";
import { RunSelect, useRunOn } from "../compare/CheckpointPair";
import { t as comparing } from "../compare/strings";
import { duration } from "../format";
import { Bar, Card, Code, useParts } from "../parts";
import { lineFor } from "../run/remedies";
import { ORDER, SortingHeading, sorted } from "../sorting";
import { t } from "./strings";

/** Seconds in the first profile and in the second, or null where one has no such thing. */
type Both = [number | null, number | null];

interface Compared {
  headline: string;
  phases: Record<string, Both>;
  layers: { first: string | null; second: string | null; seconds: Both }[];
  operators: { operator: string; seconds: Both }[];
  notes: string[];
}

const order = addressed("slowest", ORDER);

export function ProfilePair({ names }: { names: string[] }) {
  const [first, setFirst] = useRunOn("first", names);
  const [second, setSecond] = useRunOn("second", names);
  const { data, error, retry } = useLoad(
    (signal) => get<Compared | null>("runs/profiles", { first: idOf(first), second: idOf(second) }, signal),
    [first, second, versionOf([first, second])],
  );
  const nameOf = (layer: Compared["layers"][number]) =>
    [...new Set([layer.first, layer.second].flatMap((name) => (name === null ? [] : name || t().wholeModel)))].join(
      " = ",
    );
  return (
    <>
      <div class="runs-toolbar">
        <RunSelect label={comparing().first} names={names} run={first} onChange={setFirst} />
        <RunSelect label={comparing().second} names={names} run={second} onChange={setSecond} />
      </div>
      {data === undefined && (error ? <Failure error={error} retry={retry} /> : <Loading />)}
      {data === null && (
        <Empty title={t().needTwo}>
          <Code text={lineFor("profile", "layerglass") as string} />
        </Empty>
      )}
      {data && (
        <>
          <Card title={translated(data.headline)} hint={data.notes.map(translated).join(" ")}>
            <Times
              title={t().phase}
              rows={Object.entries(data.phases).map(([phase, both]) => [t().phases[phase] ?? phase, both])}
            />
          </Card>
          <Card title={t().views.modules}>
            <Times title={t().module} rows={data.layers.map((layer) => [nameOf(layer), layer.seconds])} />
          </Card>
          <Card title={t().views.operators}>
            <Times title={t().operator} rows={data.operators.map(({ operator, seconds }) => [operator, seconds])} />
          </Card>
        </>
      )}
    </>
  );
}

function Times({ title, rows }: { title: string; rows: [string, Both][] }) {
  const change = ([first, second]: Both) => (second ?? 0) - (first ?? 0);
  const fieldOf = ([name, both]: [string, Both], column: string) =>
    ({ name, first: both[0], second: both[1], difference: change(both) })[column];
  const [part, more] = useParts(sorted(rows, order.value, fieldOf), 25);
  const figures = { first: comparing().first, second: comparing().second, difference: t().difference };
  const largest = Math.max(...rows.map(([, both]) => Math.abs(change(both))));
  return (
    <div class="run-table">
      <table class="table run-times">
        <thead>
          <tr>
            <SortingHeading order={order} column="name" text={title} />
            {Object.entries(figures).map(([column, text]) => (
              <SortingHeading key={column} {...{ order, column, text }} kind="figure" largestFirst />
            ))}
            <td class="bar" />
          </tr>
        </thead>
        <tbody>
          {part.map(([name, both]) => (
            <tr key={name}>
              <td>{name}</td>
              <td class="figure">{both[0] === null ? "–" : duration(both[0])}</td>
              <td class="figure">{both[1] === null ? "–" : duration(both[1])}</td>
              <td class="figure">{(change(both) < 0 ? "−" : "+") + duration(Math.abs(change(both)))}</td>
              <td class="bar">
                <Bar share={Math.abs(change(both)) / largest} color={`var(--series-${change(both) < 0 ? 3 : 6})`} />
              </td>
            </tr>
          ))}
        </tbody>
      </table>
      {more}
    </div>
  );
}
