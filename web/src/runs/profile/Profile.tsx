import { GraphView } from "../../graph/GraphView";
import { apiUrl, get, useLoad } from "../../shell/api";
import { Icon } from "../../shell/Icon";
import { translated } from "../../shell/messages";
import { Failure, Loading } from "../../shell/States";
import { oneOf, useAddressed, WHOLE } from "../address";
import { idOf } from "../catalog";
import { seriesColor } from "../colors";
import { bytes, duration, number, percent } from "../format";
import { Card, Segments } from "../parts";
import type { RunProps } from "../run/details";
import { NotLogged } from "../run/Missing";
import { t } from "./strings";
import { Layers, type ModuleRow, Modules, type OperatorRow, Operators } from "./Tables";

/** Times are seconds for one step. */
interface Measured {
  device: string;
  steps: number;
  seconds: number;
  peak_bytes: number | null;
  phases: Record<string, number>;
  modules: ModuleRow[];
  operators: OperatorRow[];
  advice: { kind: string; message: string }[];
  notes: string[];
  /** Of its graph, if it has one. */
  source: string | null;
}

const PHASES = ["forward", "data", "backward", "optimizer"];

export function Profile({ name, details: { profiles } }: RunProps) {
  const [wanted, setWanted] = useAddressed("step", WHOLE);
  const [view, setView] = useAddressed("by", oneOf("modules", "layers", "operators", "graph"));
  const step = profiles.find((each) => each === wanted) ?? profiles.at(-1);
  const { data, error, retry } = useLoad(
    async (signal) =>
      step === undefined ? undefined : get<Measured>("runs/profile", { run: idOf(name), step }, signal),
    [step],
  );
  if (step === undefined) return <NotLogged name={name} topic="profile" />;
  if (!data) return error ? <Failure error={error} retry={retry} /> : <Loading />;
  const { graph: _, ...tables } = t().views;
  return (
    <>
      <div class="run-halves">
        <Split profile={data} />
        <Card title={t().advice}>
          <ul class="run-advice">
            {data.advice.map(({ message }) => (
              <li key={message}>{translated(message)}</li>
            ))}
            {[...(data.advice.length ? [] : [t().noAdvice]), ...data.notes].map((note) => (
              <li key={note} class="muted">
                {translated(note)}
              </li>
            ))}
          </ul>
        </Card>
      </div>
      <div class="runs-toolbar">
        <Segments label={t().by} options={data.source ? t().views : tables} value={view} onChange={setView} />
        <span class="spacer" />
        {profiles.length > 1 && (
          <label class="run-picker">
            <span class="muted">{t().until}</span>
            <select class="field" value={step} onChange={(event) => setWanted(Number(event.currentTarget.value))}>
              {profiles.map((each) => (
                <option key={each} value={each}>
                  {number(each)}
                </option>
              ))}
            </select>
          </label>
        )}
        <a class="button" href={apiUrl("runs/trace", { run: idOf(name), step })} download>
          <Icon name="download" />
          {t().trace}
        </a>
      </div>
      {view === "modules" && <Modules rows={data.modules} whole={data.seconds} />}
      {view === "layers" && <Layers rows={data.modules} whole={data.seconds} />}
      {view === "operators" && <Operators rows={data.operators} whole={data.seconds} />}
      {view === "graph" && data.source && (
        <div class="run-graph">
          <div class="run-card run-graph-view">
            <GraphView source={data.source} />
          </div>
        </div>
      )}
    </>
  );
}

function Split({ profile }: { profile: Measured }) {
  const phases = Object.entries(profile.phases);
  const colorOf = (phase: string) =>
    PHASES.includes(phase) ? seriesColor(PHASES.indexOf(phase)) : "var(--border-strong)";
  const peak = profile.peak_bytes ? t().peak(bytes(profile.peak_bytes)) : "";
  return (
    <Card
      title={t().step}
      hint={`${t().measured(profile.steps, profile.device)} ${peak}`}
      tools={<strong class="run-total">{duration(profile.seconds)}</strong>}
    >
      <div class="run-split">
        {phases.map(([phase, seconds]) => (
          <i key={phase} style={{ flexGrow: (1000 * seconds) / profile.seconds, background: colorOf(phase) }} />
        ))}
      </div>
      <dl class="run-phases">
        {phases.map(([phase, seconds]) => (
          <div key={phase}>
            <dt>
              <i class="run-dot" style={{ background: colorOf(phase) }} />
              {t().phases[phase] ?? phase}
            </dt>
            <dd>
              {duration(seconds)}{" "}
              <small class="muted">{percent(Math.round((100 * seconds) / profile.seconds) / 100)}</small>
            </dd>
          </div>
        ))}
      </dl>
    </Card>
  );
}
