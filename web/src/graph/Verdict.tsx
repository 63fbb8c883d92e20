import { Icon, IconButton } from "../shell/Icon";
import { percent, toNumber } from "./numbers";
import { t } from "./strings";
import type { View } from "./view";

const TONES = { diverged: "danger", inconclusive: "warning", noise: "good", match: "good" };
/** Rounding that moves the outputs by more than this gets no green tick. */
const HARMLESS = 0.01;

export function Verdict({ view }: { view: View }) {
  const { report, pending, trouble } = view.sheet;
  if (!report) {
    const text = trouble ? `${t().noVerdict} ${trouble}` : pending && view.trees.length > 1 && t().judging;
    return text ? (
      <div class="verdict" role="status">
        {pending && <div class="spinner" />}
        <p class="muted">{text}</p>
      </div>
    ) : null;
  }
  const culprits = view.culprits.value;
  const selected = view.culpritAt(view.focusOn(0));
  const at = Math.max(
    culprits.findIndex(({ culprit }) => culprit === selected),
    0,
  );
  const culprit = culprits[at]?.culprit;
  const turn = (by: number) => view.showCulprit((at + by + culprits.length) % culprits.length);
  const why = culprit?.cause?.text ?? culprit?.explanation;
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
              <span class="muted">{` ${culprit.operator} · ${report.headline}`}</span>
            </p>
            <p title={why}>{why}</p>
          </>
        ) : (
          <p title={report.headline}>{report.headline}</p>
        )}
      </div>
      {culprits.length > 1 && (
        <div class="pager">
          <IconButton icon="left" label={t().previousCulprit} onClick={() => turn(-1)} />
          {`${at + 1} / ${culprits.length}`}
          <IconButton icon="right" label={t().nextCulprit} onClick={() => turn(1)} />
        </div>
      )}
      <dl class="figures">
        {report.output_error !== null && (
          <div>
            <dt>{t().outputError}</dt>
            <dd>{percent(report.output_error)}</dd>
          </div>
        )}
        <div title={t().coverageHint}>
          <dt>{t().coverage}</dt>
          <dd>{`${Math.floor(100 * report.coverage)}%`}</dd>
        </div>
      </dl>
    </section>
  );
}
