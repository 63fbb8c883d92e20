import { Icon } from "../../shell/Icon";
import { route } from "../../shell/route";
import { Empty, Failure, Loading } from "../../shell/States";
import { byName, now, type Row, unread } from "../catalog";
import { runColor } from "../colors";
import { ago, moment, number } from "../format";
import { listLink, runLink, runLinkLike } from "../links";
import { shownRows } from "../list/query";
import { StatusMark } from "../parts";
import { Profile } from "../profile/Profile";
import { t as common } from "../strings";
import { Attempts } from "./Attempts";
import { Checkpoints } from "./Checkpoints";
import { type Details, useDetails } from "./details";
import { Histograms } from "./Histograms";
import { Images, Texts } from "./Media";
import { ModelGraph } from "./ModelGraph";
import { Overview } from "./Overview";
import { DataPipeline } from "./Pipeline";
import { Plots } from "./Plots";
import { t } from "./strings";
import { Tensors } from "./Tensors";

/** Each tab's view, and how many things it has to show. */
const TABS = {
  findings: [Overview, (run: Details) => run.findings.length],
  plots: [Plots, (run: Details) => run.plots.length],
  histograms: [Histograms, (run: Details) => run.logged.histogram.length],
  images: [Images, (run: Details) => run.logged.image.length],
  text: [Texts, (run: Details) => run.logged.text.length],
  tensors: [Tensors, (run: Details) => run.logged.tensor.length],
  graph: [ModelGraph, (run: Details) => +run.has_graph],
  data: [DataPipeline, (run: Details) => +(run.pipeline.length > 0)],
  checkpoints: [Checkpoints, (run: Details) => run.checkpoints.length],
  profile: [Profile, (run: Details) => run.profiles.length],
} as const;

type Tab = keyof typeof TABS;

export function RunPage({ name }: { name: string }) {
  const row = byName.value?.get(name);
  if (row) return <KnownRun row={row} />;
  if (unread.value) return <Loading />;
  return (
    <Empty title={t().noSuchRun(name)}>
      <a href={listLink()}>{common().views.list}</a>
    </Empty>
  );
}

function KnownRun({ row }: { row: Row }) {
  const { data, error, retry } = useDetails(row.name);
  const tab = Object.hasOwn(TABS, route.value.tab ?? "") ? (route.value.tab as Tab) : "findings";
  const [View] = TABS[tab];
  return (
    <>
      <header class="runs-head">
        <Title row={row} />
        <nav class="tabs">
          {(Object.keys(TABS) as Tab[]).map((each) => {
            const count = data ? TABS[each][1](data) : 0;
            const isCounted = count > 0 && !["graph", "data", "profile"].includes(each);
            return (
              <a
                key={each}
                href={runLink(row.name, { tab: each })}
                class={count || each === "findings" ? undefined : "vacant"}
                aria-current={each === tab ? "page" : undefined}
              >
                {t().tabs[each]}
                {isCounted && <span class={each === "findings" ? "chip danger" : "chip"}>{count}</span>}
              </a>
            );
          })}
        </nav>
      </header>
      {error && <Failure error={error} retry={retry} />}
      {!error && !data && <Loading />}
      {data && (
        <div key={tab} class="runs-scroller">
          <View name={row.name} details={data} />
        </div>
      )}
    </>
  );
}

function Title({ row }: { row: Row }) {
  const places = [row.name, row.latest].map((name) => shownRows.value.findIndex((each) => each.name === name));
  const at = places[0] < 0 ? places[1] : places[0];
  const neighbours = [
    ["up", t().previousRun, shownRows.value[at - 1]],
    ["down", t().nextRun, shownRows.value[at + 1]],
  ] as const;
  return (
    <div class="run-title">
      <a href={listLink()}>{common().views.list}</a>
      <Icon name="right" size={12} />
      <i class="run-dot" style={{ background: runColor(row.name) }} />
      <h1 title={row.path}>{row.name}</h1>
      {row.status !== "unknown" && <StatusMark status={row.status} />}
      <span class="muted" title={moment(row.updated)}>
        {[row.step !== null && t().atStep(number(row.step)), ago(row.updated, now.value), t().tools[row.tool ?? ""]]
          .filter(Boolean)
          .join(" · ")}
      </span>
      <span class="spacer" />
      <Attempts row={row} />
      {neighbours.map(
        ([icon, label, other]) =>
          other && (
            <a
              key={icon}
              class="icon-button"
              title={`${label}: ${other.name}`}
              aria-label={label}
              href={runLinkLike(other.name)}
            >
              <Icon name={icon} />
            </a>
          ),
      )}
    </div>
  );
}
