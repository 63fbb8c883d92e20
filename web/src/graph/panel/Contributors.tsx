import { distance, percent } from "../numbers";
import { Name, Prose } from "../Prose";
import { t } from "../strings";
import type { Report, Step } from "../types";
import type { View } from "../view";
import { Section } from "./parts";

/** The report's own figures, whatever the graph is coloured by. */
function figuresOf({ harm, measure, error }: Step): string {
  const harmed = harm != null && measure && t().harm(measure === "error" ? percent(harm) : distance(harm));
  return [harmed, t().ownError(percent(error))].filter(Boolean).join(" · ");
}

function Meaning({ step: { measure } }: { step: Step }) {
  return measure ? <p class="muted">{t().harmMeaning(t().measures[measure])}</p> : null;
}

export function Contributors({ view, report }: { view: View; report: Report }) {
  const steps = report.contributors;
  if (report.culprits.length || !steps.length) return null;
  return (
    <Section title={report.verdict === "degraded" ? t().harmful : t().contributors}>
      <ul class="entry-list contributors">
        {steps.map((step) => {
          const entry = view.trees[0].find(step.node);
          return (
            <li key={step.node}>
              <button type="button" disabled={!entry} onClick={() => entry && view.reveal({ side: 0, entry })}>
                <span>
                  <b>
                    <Name text={step.node} />
                  </b>
                  <small>
                    <Prose text={`${figuresOf(step)} · ${step.operator}`} />
                  </small>
                </span>
              </button>
              {step.cause && (
                <p>
                  <Prose text={step.cause.text} />
                </p>
              )}
            </li>
          );
        })}
      </ul>
      <Meaning step={steps.find(({ measure }) => measure) ?? steps[0]} />
    </Section>
  );
}

/** `introduced` is the figure by which the node is coloured. */
export function ContributorCard({ step, introduced }: { step: Step; introduced: number }) {
  const isOther = introduced >= 0 && percent(introduced) !== percent(step.error);
  return (
    <div class="culprit-card contributor">
      <p>
        <b>
          <Prose text={figuresOf(step)} />
        </b>
      </p>
      {step.cause && (
        <p>
          <b>{t().cause}</b> <Prose text={step.cause.text} />
        </p>
      )}
      <Meaning step={step} />
      {isOther && (
        <p class="muted">
          <Prose text={t().reachesResult(percent(introduced))} />
        </p>
      )}
    </div>
  );
}
