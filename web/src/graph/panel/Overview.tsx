import { useMemo } from "preact/hooks";
import { compact, count, duration } from "../numbers";
import { t } from "../strings";
import type { Report } from "../types";
import { FORGOTTEN, type View } from "../view";
import { CulpritCard } from "./CulpritCard";
import { EntryList } from "./EntryList";
import { Facts, Section, Sentences } from "./parts";

const MOST_OPERATORS = 24;
const MOST_SLOW = 8;

export function Overview({ view }: { view: View }) {
  const { report, facts, operators, ends = [] } = view.sheet;
  const { kinds, ops, overlays } = view.trees[0].data;
  const parameters = overlays.parameters?.values.reduce((sum, value) => sum + value, 0);
  const tally = useMemo(() => {
    const counts = new Map<string, number>();
    for (const op of ops.filter((_, entry) => kinds[entry] === "call")) counts.set(op, (counts.get(op) ?? 0) + 1);
    return [...counts].sort((a, b) => b[1] - a[1]).slice(0, MOST_OPERATORS);
  }, [ops]);
  const support = view.trees[0].column("support");
  const lacking = (overlays.support?.entries ?? [])
    .filter((entry) => support[entry] > 0)
    .sort((a, b) => support[b] - support[a] || a - b)
    .map((entry) => ({ side: 0, entry }));
  const sizes = [
    [t().nodes, count(operators)] as const,
    ...(parameters ? [[t().overlays.parameters, compact(parameters)] as const] : []),
  ];
  return (
    <>
      {report && <Findings view={view} report={report} />}
      {lacking.length > 0 && (
        <Section title={`${t().supportProblems} (${count(lacking.length)})`}>
          <EntryList view={view} spots={lacking} />
        </Section>
      )}
      <Section title={t().model}>
        <Facts rows={[...facts.map(([name, fact]) => [factTitle(name), fact] as const), ...sizes]} />
        <ShowFolded view={view} />
      </Section>
      {!report && <Slowest view={view} />}
      {ends.length > 0 && (
        <Section title={t().inputsAndOutputs} closed={ends.length > 8}>
          <EntryList view={view} spots={ends.map(([entry]) => ({ side: 0, entry }))} notes={new Map(ends)} />
        </Section>
      )}
      <Section title={t().operators} closed={!!report}>
        {tally.map(([op, times]) => (
          <button key={op} type="button" class="tally" onClick={() => view.address.change({ find: op })}>
            <span>{op}</span>
            <i style={{ width: `${(100 * times) / tally[0][1]}px` }} />
            <span class="muted">{count(times)}</span>
          </button>
        ))}
      </Section>
    </>
  );
}

function factTitle(name: string): string {
  const titles: Record<string, string> = t().facts;
  return Object.hasOwn(titles, name) ? titles[name] : name[0].toUpperCase() + name.slice(1);
}

function Slowest({ view }: { view: View }) {
  const [tree] = view.trees;
  const seconds = tree.column("time");
  const slowest = useMemo(() => {
    const timed = tree.data.overlays.time?.entries.filter((entry) => !tree.isGroup(entry)) ?? [];
    return timed.sort((a, b) => seconds[b] - seconds[a]).slice(0, MOST_SLOW);
  }, [tree]);
  if (!slowest.length) return null;
  const isTold = view.overlay.value.key === "time";
  const notes = new Map(isTold ? [] : slowest.map((entry) => [entry, duration(seconds[entry])]));
  return (
    <Section title={t().slowest}>
      <EntryList view={view} spots={slowest.map((entry) => ({ side: 0, entry }))} notes={notes} />
    </Section>
  );
}

function Findings({ view, report }: { view: View; report: Report }) {
  const contributors = report.contributors.flatMap(({ node }) => view.trees[0].find(node) ?? []);
  const places = view.sheet.places ?? [];
  const isDegraded = report.verdict === "degraded";
  return (
    <>
      <p>{report.headline}</p>
      {report.culprits.map((culprit, at) => (
        <CulpritCard key={culprit.node} culprit={culprit}>
          <button type="button" class="link strong" onClick={() => view.showCulprit(at)}>
            {`${at + 1}. ${culprit.node}`}
          </button>
          {places.length > 1 && <p class="muted">{`${t().step} ${culprit.step} · ${t().rank} ${culprit.rank}`}</p>}
        </CulpritCard>
      ))}
      {report.proof && <p class={report.proof.complete ? "proof" : "proof partial"}>{report.proof.text}</p>}
      {!report.culprits.length && contributors.length > 0 && (
        <Section title={isDegraded ? t().harmful : t().contributors}>
          <EntryList view={view} spots={contributors.map((entry) => ({ side: 0, entry }))} />
          {report.contributors.map(({ node, cause }) => cause && <p key={node}>{`${node}: ${cause.text}`}</p>)}
        </Section>
      )}
      <Sentences title={t().notCompared} lines={report.not_compared} />
      <Sentences title={t().notes} lines={report.notes} />
      {!report.holds_values && <p class="muted">{t().valuesLeftOut}</p>}
      <Section title={t().asText} closed={!isDegraded && !report.advice && !report.optimizer && !report.sweep}>
        <pre class="stack">{view.sheet.text}</pre>
      </Section>
    </>
  );
}

export function ShowFolded({ view }: { view: View }) {
  const shown = view.state("constants") !== undefined;
  if (!shown && !view.sheet.folded) return null;
  return (
    <label class="check">
      <input
        type="checkbox"
        checked={shown}
        onChange={() => view.address.change({ ...FORGOTTEN, constants: shown ? undefined : "1" })}
      />
      {t().showFolded(shown ? "" : count(view.sheet.folded ?? 0))}
    </label>
  );
}
