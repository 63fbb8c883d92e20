import "./runs.css";
import "./charts/charts.css";
import "./list/list.css";
import "./run/run.css";
import "./compare/compare.css";
import "./lineage/lineage.css";
import "./profile/profile.css";
import { useEffect, useErrorBoundary, useLayoutEffect, useRef } from "preact/hooks";
import { translated } from "../shell/messages";
import { markReady } from "../shell/ready";
import { route } from "../shell/route";
import { Empty, Failure, Loading } from "../shell/States";
import { attempts } from "./attempts";
import { byName, idOf, outage, problems, rows, unread, useCatalog } from "./catalog";
import { cursor, emphasis, zoom } from "./charts/settings";
import { Comparison } from "./compare/Comparison";
import { Lineage } from "./lineage/Lineage";
import { compareLink, lineageLink, listLink } from "./links";
import { chosen } from "./list/query";
import { RunList } from "./list/RunList";
import { Code, Notice } from "./parts";
import { RunPage } from "./run/RunPage";
import { WATCH } from "./run/remedies";
import { t } from "./strings";

const VIEWS = { list: RunList, compare: Comparison, lineage: Lineage };

export function Runs() {
  useCatalog();
  const { run, view: wanted } = route.value;
  const view = wanted === "compare" || wanted === "lineage" ? wanted : "list";
  const isListed = !!byName.value && (rows.value.length > 0 || !unread.value);
  useEffect(() => {
    markReady(isListed ? "runs" : undefined);
    return () => markReady(undefined);
  }, [isListed]);
  useLayoutEffect(() => {
    cursor.value = emphasis.value = undefined;
  }, [run, view]);
  // A new attempt takes over its folder's name, and has other steps.
  const shown = useRef<{ run?: string; id?: string }>({});
  const id = byName.value?.get(run ?? "")?.id;
  useLayoutEffect(() => {
    if (shown.current.id && shown.current.run === run) zoom.value = undefined;
    shown.current = { run, id };
  }, [run, id]);
  const [crash, recover] = useErrorBoundary(console.error);
  useEffect(recover, [route.value]);
  if (crash) return <Failure error={crash} retry={recover} />;
  if (!isListed) return outage.value ? <Failure error={outage.value} /> : <Loading />;
  const View = VIEWS[view];
  return (
    <div class="runs">
      {outage.value && <Notice tone="danger">{outage.value.message}</Notice>}
      {problems.value.map((problem) => (
        <Notice key={problem}>{translated(problem)}</Notice>
      ))}
      {run !== undefined ? (
        <RunPage key={idOf(run)} name={run} />
      ) : rows.value.length ? (
        <>
          <ViewTabs view={view} />
          <View />
        </>
      ) : (
        <Empty title={t().noRuns} hint={t().noRunsHint}>
          <Code text={WATCH} />
        </Empty>
      )}
    </div>
  );
}

function ViewTabs({ view }: { view: keyof typeof VIEWS }) {
  const links = { list: listLink(), compare: compareLink(chosen.value), lineage: lineageLink() };
  const counts = { list: attempts.value.size, compare: chosen.value.length, lineage: 0 };
  return (
    <header class="runs-head">
      <nav class="tabs">
        {(["list", "compare", "lineage"] as const).map((name) => (
          <a key={name} href={links[name]} aria-current={name === view ? "page" : undefined}>
            {t().views[name]}
            {counts[name] > 0 && <span class="chip">{counts[name]}</span>}
          </a>
        ))}
        <span class="spacer" />
        {unread.value > 0 && <span role="status">{t().reading(unread.value)}</span>}
      </nav>
    </header>
  );
}

export function RunsHelp() {
  return (
    <table class="table">
      <tbody>
        {t().help.map(([action, effect]) => (
          <tr key={action}>
            <th>{action}</th>
            <td>{effect}</td>
          </tr>
        ))}
      </tbody>
    </table>
  );
}
