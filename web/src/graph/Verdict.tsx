import { Icon, IconButton } from "../shell/Icon";
import { translated } from "../shell/messages";
import { distance, percent, toNumber } from "./numbers";
import { Prose } from "./Prose";
import { t } from "./strings";
import type { Output } from "./types";
import type { View } from "./view";

const TONES = { diverged: "danger", degraded: "danger", inconclusive: "warning", noise: "good", match: "good" };
/** Rounding that moves the outputs by more than this gets no green tick. */
const HARMLESS = 0.01;

/** Those of the first output that is not fit for use, or else of the first that has any. */
function figuresOf(outputs: Output[]): [string, string][] {
  const share = (part: number) => `${Math.floor(100 * part + 1e-9)}%`;
  for (const output of [...outputs.filter(({ shortfall }) => shortfall), ...outputs]) {
    const { kl, top1, agreement, cosine, worst_part } = output;
    const names = t().outputFigures;
    if (kl != null && top1 != null) {
      return [
        [names.kl, distance(kl)],
        [names.top1, share(top1)],
      ];
    }
    if (agreement != null) return [[names.agreement, share(agreement)]];
    if (cosine != null) return [[names.cosine, (Math.floor(1e4 * cosine + 1e-9) / 1e4).toFixed(4)]];
    if (worst_part != null) return [[names.worstPart, percent(worst_part)]];
  }
  return [];
}

export function Verdict({ view }: { view: View }) {
  const { report, pending, trouble } = view.sheet;
  if (!report) {
    const text = trouble ? `${t().noVerdict} ${translated(trouble)}` : pending && view.trees.length > 1 && t().judging;
    return text ? (
      <div class="verdict" role="status">
        {pending && <div class="spinner" />}
        <p class="muted">{text}</p>
      </div>
    ) : null;
  }
  const headline = translated(report.headline);
  const culprits = view.culprits.value;
  const selected = view.culpritAt(view.focusOn(0));
  const at = Math.max(
    culprits.findIndex(({ culprit }) => culprit === selected),
    0,
  );
  const culprit = culprits[at]?.culprit;
  const turn = (by: number) => view.showCulprit((at + by + culprits.length) % culprits.length);
  const why = culprit?.cause?.text ?? culprit?.explanation;
  const harmful = report.verdict === "degraded" ? report.contributors[0] : undefined;
  const entry = harmful && view.trees[0].find(harmful.node);
  const tone =
    report.verdict === "noise" && toNumber(report.output_error ?? 0) > HARMLESS ? "warning" : TONES[report.verdict];
  return (
    <section class={`verdict ${tone}`} aria-label={t().verdict}>
      <span class="verdict-word">
        <Icon name={tone === "good" ? "check" : "warning"} />
        {t().verdicts[report.verdict]}
      </span>
      <div class="verdict-text">
        {culprit ? (
          <>
            <p>
              <button type="button" class="link strong" title={t().showCulprit} onClick={() => turn(0)}>
                {culprit.module || culprit.node}
              </button>
              <span class="muted">{` ${culprit.operator === culprit.node ? "" : `${culprit.operator} `}· ${headline}`}</span>
            </p>
            <p title={why}>
              <Prose text={why} />
            </p>
          </>
        ) : harmful ? (
          <>
            <p title={headline}>
              <Prose text={headline} />
            </p>
            <p title={harmful.cause?.text}>
              <span class="muted">{t().mostHarm}</span>{" "}
              <button
                type="button"
                class="link strong"
                onClick={() => entry !== undefined && view.reveal({ side: 0, entry })}
              >
                {harmful.module || harmful.node}
              </button>{" "}
              <Prose text={harmful.cause?.text} />
            </p>
          </>
        ) : (
          <p title={headline}>
            <Prose text={headline} />
          </p>
        )}
      </div>
      {culprits.length > 1 && (
        <div class="pager">
          <IconButton icon="left" label={t().previousCulprit} onClick={() => turn(-1)} />
          {`${at + 1} / ${culprits.length}`}
          <IconButton icon="right" label={t().nextCulprit} onClick={() => turn(1)} />
        </div>
      )}
      <Overall view={view} />
      <dl class="figures">
        {report.output_error !== null && (
          <div>
            <dt>{t().outputError}</dt>
            <dd>{percent(report.output_error)}</dd>
          </div>
        )}
        {!culprit &&
          report.verdict !== "match" &&
          figuresOf(report.generation ? [...report.outputs].reverse() : report.outputs).map(([name, figure]) => (
            <div key={name}>
              <dt>{name}</dt>
              <dd>{figure}</dd>
            </div>
          ))}
        <div title={t().coverageHint}>
          <dt>{t().coverage}</dt>
          <dd>{`${Math.floor(100 * report.coverage)}%`}</dd>
        </div>
      </dl>
    </section>
  );
}

/** The banner speaks of the step and rank on screen, which must not hide worse news from the others. */
function Overall({ view }: { view: View }) {
  const { overall, report } = view.sheet;
  const [culprit] = view.culpritsElsewhere.value;
  if (!overall || (overall.verdict === report?.verdict && !culprit)) return null;
  const worst = overall.recorded?.places.find(({ verdict }) => verdict === overall.verdict);
  const go = () => (culprit ? view.goToCulprit(culprit) : worst && view.goTo(worst));
  return (
    <button type="button" class={`overall ${TONES[overall.verdict]}`} title={translated(overall.headline)} onClick={go}>
      <small>{t().allPlaces}</small>
      {culprit ? t().faultsElsewhere(view.culpritsElsewhere.value.length) : t().verdicts[overall.verdict]}
    </button>
  );
}
