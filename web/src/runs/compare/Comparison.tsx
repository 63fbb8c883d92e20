import { useState } from "preact/hooks";
import { get, post, useLoad } from "../../shell/api";
import { navigate, route } from "../../shell/route";
import { Empty, Failure, Loading } from "../../shell/States";
import { NAMES } from "../address";
import { attemptsOf, isEarlier, toggleFold, unfolded } from "../attempts";
import { byName, type Row, rows, unread, versionOf } from "../catalog";
import { Chart } from "../charts/Chart";
import { ChartControls } from "../charts/Controls";
import type { Mark } from "../charts/lines";
import { emphasis } from "../charts/settings";
import { chartsOf, isOneChart, isSought, linesOf, spansDecades, tagSearch, titleOfChart } from "../charts/tags";
import { rankedTags } from "../columns";
import { chosen, shownRows } from "../list/query";
import { Notice, RunName, SearchField, Segments, titleOf, toneOf, useParts } from "../parts";
import { ProfilePair } from "../profile/ProfilePair";
import type { Details } from "../run/details";
import { t as common } from "../strings";
import { CheckpointPair } from "./CheckpointPair";
import { type Compared, Differences, Splits } from "./Differences";
import { t } from "./strings";

const MOST_COMPARED = 200;
/** So few that their differences fit above the charts. */
const FEW = 4;

type Tab = keyof ReturnType<typeof t>["tabs"];

export function Comparison() {
  const { runs, tab: wanted } = route.value;
  const named = runs === undefined ? shownRows.value : chosen.value.flatMap((name) => byName.value?.get(name) ?? []);
  const compared = named.slice(0, MOST_COMPARED);
  const names = compared.map(({ name }) => name);
  const ids = compared.map(({ id }) => id);
  const tab = Object.hasOwn(t().tabs, wanted ?? "") ? (wanted as Tab) : "charts";
  const isAsked = names.length > 1 && (tab === "differences" || (tab === "charts" && names.length <= FEW));
  const { data, error, retry } = useLoad(
    async () => (isAsked ? { ...(await post<Compared>("runs/comparison", { runs: ids })), ids } : undefined),
    [ids.join(), isAsked, versionOf(names)],
  );
  const found = isAsked && data?.ids.join() === ids.join() ? { ...data, names } : undefined;
  return (
    <div class="run-comparison">
      <Chooser names={named.map(({ name }) => name)} />
      <div class="runs-scroller">
        <div class="runs-toolbar">
          <Segments label={t().view} options={t().tabs} value={tab} onChange={(next) => navigate({ tab: next })} />
        </div>
        {named.length > compared.length && <Notice>{t().tooMany(compared.length)}</Notice>}
        {!compared.length && (unread.value ? <Loading /> : <Empty title={t().chooseSome} />)}
        {error && <Failure error={error} retry={retry} />}
        {found && (
          <div class={tab === "charts" ? "run-brief" : "run-stack"} style={{ "--runs": names.length }}>
            <Differences
              compared={found}
              brief={tab === "charts"}
              onBaseline={(name) => choose([name, ...names.filter((other) => other !== name)])}
            />
            <Splits compared={found} brief={tab === "charts"} />
          </div>
        )}
        {tab === "differences" &&
          !found &&
          !error &&
          compared.length > 0 &&
          (isAsked ? <Loading /> : <Empty title={t().needTwo} />)}
        {compared.length > 0 && tab === "charts" && <SharedCharts compared={compared} found={found} />}
        {compared.length > 0 && tab === "checkpoints" && <CheckpointPair key={ids.join()} names={names} />}
        {compared.length > 0 && tab === "profiles" && <ProfilePair key={ids.join()} names={names} />}
      </div>
    </div>
  );
}

/** An empty choice is written out, since with none all runs are compared. */
const choose = (names: string[]) => navigate({ runs: NAMES.write(names) }, { replace: true });

function Chooser({ names }: { names: string[] }) {
  const [wanted, setWanted] = useState("");
  const text = wanted.trim().toLowerCase();
  // A folder's attempts are offered together once one of the earlier ones is compared.
  const isOpen = (latest: Row) =>
    text ||
    unfolded.value.includes(latest.name) ||
    attemptsOf(latest).some((row) => isEarlier(row) && names.includes(row.name));
  const offered = rows.value.flatMap((row) => (isEarlier(row) ? [] : isOpen(row) ? attemptsOf(row) : [row]));
  const matching = offered.filter(({ name }) => name.toLowerCase().includes(text));
  const [part, more] = useParts(matching, 100);
  const toggle = (name: string) =>
    choose(names.includes(name) ? names.filter((other) => other !== name) : [...names, name]);
  return (
    <aside class="run-chooser" aria-label={t().runs}>
      <SearchField label={t().findRun} value={wanted} onChange={setWanted} />
      <p>
        <span class="muted">{`${names.length} / ${offered.length}`}</span>
        <span class="spacer" />
        <button type="button" class="icon-button wide" onClick={() => choose(matching.map(({ name }) => name))}>
          {t().all}
        </button>
        <button type="button" class="icon-button wide" onClick={() => choose([])}>
          {t().none}
        </button>
      </p>
      <ul onPointerLeave={() => (emphasis.value = undefined)}>
        {part.map(({ name, latest, attempt, findings }) => (
          <li key={name} class={name === latest ? undefined : "earlier"} onPointerEnter={() => (emphasis.value = name)}>
            <input type="checkbox" aria-label={name} checked={names.includes(name)} onChange={() => toggle(name)} />
            <RunName name={name} />
            {name === latest && attempt > 1 && (
              <button
                type="button"
                class="chip run-fold"
                title={common().earlierAttempts(attempt - 1)}
                aria-label={common().earlierAttempts(attempt - 1)}
                onClick={() => toggleFold(name)}
              >
                +{attempt - 1}
              </button>
            )}
            {findings.length > 0 && (
              <span class={`chip ${toneOf(findings[0].kind)}`} title={findings.map(titleOf).join("\n")}>
                {findings.length}
              </span>
            )}
          </li>
        ))}
        {more}
      </ul>
    </aside>
  );
}

function SharedCharts({ compared, found }: { compared: Row[]; found?: Compared }) {
  const isSearching = !!tagSearch.value;
  const metrics = rankedTags(compared.map((row) => row.curves));
  // Each layer's curves are too many to show unasked.
  const { data: first } = useLoad(
    async () => (isSearching ? get<Details>("runs/run", { run: compared[0].id }) : undefined),
    [isSearching, compared[0].id],
  );
  const all = new Set([...metrics, ...(first?.plots.flatMap(({ lines }) => lines.map(({ tag }) => tag)) ?? [])]);
  const sought = [...all].filter(isSought);
  const [part, more] = useParts(isOneChart.value && sought.length ? [sought] : chartsOf(sought, compared), 36);
  const marksFor = (tags: string[]) =>
    (found?.splits ?? []).flatMap(({ curves }, at) =>
      curves
        .filter((curve) => tags.includes(curve.tag))
        .map((curve): Mark => ({ run: compared[at + 1].name, step: curve.parts_at, kind: "split", label: t().mark })),
    );
  return (
    <>
      <ChartControls searchHint={t().findTagHint} />
      <div class="chart-grid strip">
        {part.map((tags) => (
          <Chart
            key={tags[0]}
            title={titleOfChart(tags)}
            sources={linesOf(compared, tags)}
            marks={marksFor(tags)}
            legend={compared.length <= FEW || isOneChart.value}
            log={spansDecades(compared, tags)}
          />
        ))}
      </div>
      {more}
    </>
  );
}
