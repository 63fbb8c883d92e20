import { useMemo } from "preact/hooks";
import { translated } from "../../shell/messages";
import { count, duration } from "../numbers";
import { Prose } from "../Prose";
import { t } from "../strings";
import type { Report } from "../types";
import { FORGOTTEN, type View } from "../view";
import { Contributors } from "./Contributors";
import { CulpritCard } from "./CulpritCard";
import { EntryList } from "./EntryList";
import { Operators } from "./Operators";
import { Places } from "./Places";
import { Facts, Section, Sentences } from "./parts";
import { Stages } from "./Stages";

const MOST_SLOW = 8;

export function Overview({ view }: { view: View }) {
  const { report, facts, operators, parameters } = view.sheet;
  const ends = view.inferredEnds.value ?? view.sheet.ends ?? [];
  const { overlays } = view.trees[0].data;
  const coloured = view.overlay.value;
  const target = coloured.key.startsWith("support:") ? coloured : undefined;
  const support = view.trees[0].column(target?.key ?? "support");
  const lacking = (overlays[target?.key ?? "support"]?.entries ?? [])
    .filter((entry) => support[entry] > 0)
    .sort((a, b) => support[b] - support[a] || a - b)
    .map((entry) => ({ side: 0, entry }));
  const sizes = [
    [t().nodes, count(operators)] as const,
    ...(parameters ? [[t().overlays.parameters, count(parameters)] as const] : []),
  ];
  return (
    <>
      {report && <Findings view={view} report={report} />}
      {lacking.length > 0 && (
        <Section title={`${t().supportProblems(target?.key.slice("support:".length))} (${count(lacking.length)})`}>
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
      <Operators view={view} />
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
  const isDegraded = report.verdict === "degraded";
  return (
    <>
      <p>
        <Prose text={translated(report.headline)} />
      </p>
      {report.culprits.map((culprit, at) => (
        <CulpritCard key={culprit.node} culprit={culprit}>
          <button type="button" class="link strong" onClick={() => view.showCulprit(at)}>
            {`${at + 1}. ${culprit.node}`}
          </button>
        </CulpritCard>
      ))}
      {report.proof && (
        <p class={report.proof.complete ? "proof" : "proof partial"}>
          <Prose text={report.proof.text} />
        </p>
      )}
      <Stages view={view} />
      <Contributors view={view} report={report} />
      <Places view={view} />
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
