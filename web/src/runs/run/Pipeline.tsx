import type { JSX } from "preact";
import { identity } from "../columns";
import { flatten, shown } from "../format";
import { Card } from "../parts";
import type { RunProps, Stage } from "./details";
import { NotLogged } from "./Missing";
import { t } from "./strings";

export function DataPipeline({ name, details }: RunProps) {
  if (!details.pipeline.length) return <NotLogged name={name} topic="pipeline" />;
  return (
    <Card title={t().pipeline} hint={t().pipelineHint}>
      <Pipeline stages={details.pipeline} />
    </Card>
  );
}

/** Stages of different pipelines are matched by name and turn, so that one more transform is one difference. */
function keyed(stages: Stage[]): Map<string, Stage> {
  const turn = (at: number) => stages.slice(0, at).filter(({ name }) => name === stages[at].name).length;
  return new Map(stages.map((stage, at) => [`${stage.name} ${turn(at)}`, stage]));
}

/** Each stage feeds one later stage, so the graph is a tree and the browser can lay it out. */
export function Pipeline({ stages, beside = [] }: { stages: Stage[]; beside?: Stage[][] }) {
  const [keys, others] = [[...keyed(stages).keys()], beside.map(keyed)];
  const drawn = new Set<number>();
  const branch = (at: number): JSX.Element | null => {
    if (drawn.has(at) || !stages[at]) return null;
    drawn.add(at);
    const inputs = Array.isArray(stages[at].inputs) ? stages[at].inputs.map(branch).filter(Boolean) : [];
    return (
      <div key={at} class="stage-branch">
        {inputs.length > 0 && <div class="stage-inputs">{inputs}</div>}
        <StageCard stage={stages[at]} counterparts={others.map((other) => other.get(keys[at]))} />
      </div>
    );
  };
  return <div class="run-pipeline">{stages.map((_, at) => branch(stages.length - 1 - at))}</div>;
}

function StageCard({ stage, counterparts }: { stage: Stage; counterparts: (Stage | undefined)[] }) {
  const theirs = counterparts.flatMap((counterpart) =>
    counterpart ? [new Map(flatten(counterpart.parameters ?? {}))] : [],
  );
  const parameters = flatten(stage.parameters ?? {});
  return (
    <section
      class={`stage ${counterparts.includes(undefined) ? "lone" : ""}`}
      data-role={stage.role}
      aria-label={stage.name}
    >
      <header>
        <strong>{shown(stage.name)}</strong>
        <small>{t().roles[stage.role] ?? shown(stage.role)}</small>
      </header>
      {parameters.length > 0 && (
        <dl class="run-facts">
          {parameters.map(([key, value]) => {
            const differs = theirs.some((other) => identity(other.get(key)) !== identity(value));
            return (
              <div key={key}>
                <dt>{key}</dt>
                <dd>{differs ? <mark>{shown(value)}</mark> : shown(value)}</dd>
              </div>
            );
          })}
        </dl>
      )}
    </section>
  );
}
