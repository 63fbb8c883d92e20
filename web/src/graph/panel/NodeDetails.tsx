import { get, useLoad } from "../../shell/api";
import { IconButton } from "../../shell/Icon";
import { Swatch } from "../Legend";
import { compact, duration, percent, short } from "../numbers";
import { GIVEN, isUnmatched, overlayTitle } from "../overlays";
import { t } from "../strings";
import type { Details } from "../types";
import type { Spot, View } from "../view";
import { CulpritCard } from "./CulpritCard";
import { Facts, Section, Sentences } from "./parts";
import { TensorCard } from "./TensorCard";
import { TensorPreview } from "./TensorPreview";

const ROLES = ["inputs", "weights", "outputs"] as const;

export function NodeDetails({ view, spot }: { view: View; spot: Spot }) {
  const { side, entry } = spot;
  const tree = view.trees[side];
  const key = `${side} ${entry}`;
  const { data, error } = useLoad(
    async (signal) => ({ key, ...(await get<Details>("graphs/details", { ...view.params, side, entry }, signal)) }),
    [key, view],
  );
  const details = data?.key === key ? data : undefined;
  const partner = view.partnerOf(spot);
  const culprit = view.culpritAt(view.focusOn(0));
  const sides = partner ? [0, 1] : [side];
  return (
    <>
      <header class="node-head">
        <div>
          <h2>{tree.data.ops[entry] || t().group}</h2>
          <p class="node-name">{tree.data.names[entry]}</p>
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
      <Facts rows={factsOf(view, spot)} />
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
                  title={partner ? `${t().stack} · ${t().sides[at]}` : t().stack}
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

function factsOf(view: View, spot: Spot) {
  const { side, entry } = spot;
  const [tree, overlay, words] = [view.trees[side], view.overlay.value, t()];
  const partner = view.partnerOf(spot);
  const figure = overlay.describe(side, entry);
  const own = (name: string, format: (value: number) => string | undefined, title = overlayTitle(name)) => {
    const value = name in tree.data.overlays ? tree.column(name)[entry] : view.trees[0].column(name)[partner];
    return [title, name === overlay.key || Number.isNaN(value) ? undefined : format(value)] as const;
  };
  const link = partner > 0 && (
    <button type="button" class="link" onClick={() => view.reveal({ side: 1 - side, entry: partner })}>
      {view.trees[1 - side].title(partner)}
    </button>
  );
  const coloured = figure && (
    <>
      <Swatch band={overlay.bands[overlay.shown[side][entry]]} /> {figure}
    </>
  );
  const rows = [
    [words.module, tree.data.modules[entry] !== tree.data.names[entry] && tree.data.modules[entry]] as const,
    [words.sides[1 - side], link || (view.sheet.matched && isUnmatched(tree, entry) && words.unmatched)] as const,
    [overlay.key === GIVEN ? (view.given.value?.title ?? "") : overlayTitle(overlay.key), coloured] as const,
    own("error", percent),
    own("expected", percent, words.expectedNoise),
    own("accumulated", percent),
    own("precision", short),
    own("overflow", (level) => words.overflows[level - 1]),
    own("time", duration),
    own("parameters", compact),
  ];
  return rows.filter(([, value]) => value);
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
                <td>{sides[0][name] ?? "–"}</td>
                <td>{sides[1][name] ?? "–"}</td>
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
