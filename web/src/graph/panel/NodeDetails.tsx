import { useLoad } from "../../shell/api";
import { IconButton } from "../../shell/Icon";
import { Name, Prose } from "../Prose";
import { t } from "../strings";
import type { Details } from "../types";
import type { Spot, View } from "../view";
import { ContributorCard } from "./Contributors";
import { CulpritCard } from "./CulpritCard";
import { NodeFacts } from "./NodeFacts";
import { Facts, Section, Sentences } from "./parts";
import { TensorCard } from "./TensorCard";
import { TensorPreview } from "./TensorPreview";

const ROLES = ["inputs", "weights", "outputs"] as const;

export function NodeDetails({ view, spot }: { view: View; spot: Spot }) {
  const { side, entry } = spot;
  const tree = view.trees[side];
  const key = `${view.sheet.numbering} ${view.sheet.stamp} ${side} ${entry}`;
  const { data, error } = useLoad(
    async (signal) => ({ key, ...(await view.ask<Details>("details", { side, entry }, signal)) }),
    [key, view, view.inferredEnds.value],
  );
  const details = data?.key === key ? data : undefined;
  const culprit = view.culpritAt(view.focusOn(0));
  const { culprits, contributors } = view.sheet.report ?? {};
  const name = view.trees[0].data.names[view.focusOn(0)];
  const contributor = !culprits?.length && contributors?.find(({ node }) => node === name);
  const sides = details?.sides ?? [];
  return (
    <>
      <header class="node-head">
        <div>
          <h2>{tree.data.ops[entry] || t().group}</h2>
          <p class="node-name">
            <Name text={tree.data.names[entry]} />
          </p>
        </div>
        {tree.data.sources.length > 0 && (
          <>
            <IconButton
              icon="upstream"
              label={t().upstream}
              pressed={view.state("trace") === "up"}
              onClick={() => view.toggleTrace("up")}
            />
            <IconButton
              icon="downstream"
              label={t().downstream}
              pressed={view.state("trace") === "down"}
              onClick={() => view.toggleTrace("down")}
            />
          </>
        )}
        <IconButton icon="target" label={t().showNode} onClick={() => view.reveal(spot)} />
      </header>
      {culprit && <CulpritCard culprit={culprit} />}
      {contributor && (
        <ContributorCard step={contributor} introduced={view.trees[0].column("error")[view.focusOn(0)]} />
      )}
      <NodeFacts view={view} spot={spot} />
      {error && <p class="problem">{error.message}</p>}
      {details && (
        <div key={key}>
          <Sentences title={t().notes} lines={details.notes} />
          <Attributes sides={details.attributes} />
          {details.look && (
            <Section title={t().resultAgainstGolden}>
              <TensorPreview preview={details.look} />
            </Section>
          )}
          {!!details.figures?.length && (
            <Section title={t().figures}>
              <Facts rows={details.figures} />
            </Section>
          )}
          <Peers view={view} side={side} peers={details.peers} />
          {ROLES.map(
            (role) =>
              details.tensors[role] && (
                <Section key={role} title={t().roles[role]}>
                  {details.tensors[role].map((row, position) => (
                    <TensorCard
                      key={position}
                      view={view}
                      row={row}
                      sides={sides}
                      where={{ ...spot, role, position }}
                    />
                  ))}
                </Section>
              ),
          )}
          {details.stacks.map(
            (frames, at) =>
              frames.length > 0 && (
                <Section
                  key={sides[at]}
                  title={sides.length > 1 ? `${t().stack} · ${t().sides[at]}` : t().stack}
                  closed={sides[at] !== side}
                >
                  <pre class="stack">{frames.join("\n")}</pre>
                </Section>
              ),
          )}
        </div>
      )}
    </>
  );
}

function Peers({ view, side, peers }: { view: View; side: number; peers: Details["peers"] }) {
  if (!peers?.length) return null;
  const step = view.sheet.place?.step ?? 0;
  const rows = peers.map(({ rank, node, figure, way }) => {
    const go = () => view.goTo({ step, rank }, { node, side: side ? "1" : undefined });
    const link = (
      <>
        <button type="button" class="link" disabled={!view.canGoTo({ step, rank })} onClick={go}>
          {node}
        </button>
        <span class="muted">{` ${way} · ${figure}`}</span>
      </>
    );
    return [`${t().rank} ${rank}`, link] as const;
  });
  return (
    <Section title={t().peers}>
      <Facts rows={rows} />
    </Section>
  );
}

/** Of a pair, the suspect's and the golden's side by side. */
function Attributes({ sides }: { sides: Details["attributes"] }) {
  const names = [...new Set(sides.flatMap(Object.keys))];
  if (!names.length) return null;
  return (
    <Section title={t().attributes}>
      {sides.length > 1 ? (
        <table class="numbers">
          <tbody>
            <tr>
              <td />
              {t().sides.map((name) => (
                <th key={name}>{name}</th>
              ))}
            </tr>
            {names.map((name) => (
              <tr key={name} class={sides[0][name] === sides[1][name] ? undefined : "apart"}>
                <th>{name}</th>
                <td class="setting">
                  <Prose text={sides[0][name] ?? "–"} />
                </td>
                <td class="setting">
                  <Prose text={sides[1][name] ?? "–"} />
                </td>
              </tr>
            ))}
          </tbody>
        </table>
      ) : (
        <Facts rows={Object.entries(sides[0])} />
      )}
    </Section>
  );
}
