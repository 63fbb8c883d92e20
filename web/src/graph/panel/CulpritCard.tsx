import type { ComponentChildren } from "preact";
import { percent } from "../numbers";
import { Prose } from "../Prose";
import { t } from "../strings";
import type { Culprit } from "../types";

export function CulpritCard({ culprit, children }: { culprit: Culprit; children?: ComponentChildren }) {
  const { cause, pattern, proof, repeats, region } = culprit;
  const rest = culprit.explanation
    .replace(cause?.text ?? "", "")
    .replace(pattern ?? "", "")
    .trim();
  const labelled = [
    [t().file, culprit.file],
    [t().generation.when, culprit.decoding_step != null && t().generation.step(culprit.decoding_step)],
    [t().cause, cause?.text],
    [t().pattern, pattern],
    [t().proof, proof && t().onceFixed(percent(proof.output_error))],
  ];
  return (
    <div class="culprit-card">
      {children}
      {rest && (
        <p>
          <Prose text={rest} />
        </p>
      )}
      {labelled.map(
        ([label, text]) =>
          text && (
            <p key={label}>
              <b>{label}</b> <Prose text={text} />
            </p>
          ),
      )}
      <p class="muted">
        <Prose
          text={[
            culprit.operator === culprit.stage
              ? typeof culprit.error === "number" && t().stages.offBy(percent(culprit.error))
              : t().introduces(percent(culprit.error), percent(culprit.expected)),
            repeats.length > 0 && t().repeats(repeats.length),
            region.length > 1 && t().region(region.length),
          ]
            .filter(Boolean)
            .join(" ")}
        />
      </p>
    </div>
  );
}
