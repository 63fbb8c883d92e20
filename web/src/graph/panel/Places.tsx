import { translated } from "../../shell/messages";
import { t } from "../strings";
import type { View } from "../view";
import { CulpritCard } from "./CulpritCard";
import { Section } from "./parts";

const MOST_ROWS = 200;

/** The verdict of each step and rank, and the faults that the one on screen does not have. */
export function Places({ view }: { view: View }) {
  const { overall, place } = view.sheet;
  if (!overall) return null;
  const rows = overall.recorded?.places ?? [];
  return (
    <Section title={t().allPlaces}>
      <p>{translated(overall.headline)}</p>
      {view.culpritsElsewhere.value.map((culprit) => (
        <CulpritCard key={culprit.node} culprit={culprit}>
          <button type="button" class="link strong" onClick={() => view.goToCulprit(culprit)}>
            {culprit.node}
          </button>
          <p class="muted">{t().place(culprit.step ?? 0, culprit.rank ?? 0)}</p>
        </CulpritCard>
      ))}
      <ul class="entry-list short-list places">
        {rows.slice(0, MOST_ROWS).map((row) => (
          <li key={`${row.step} ${row.rank}`}>
            <button
              type="button"
              aria-current={row.step === place?.step && row.rank === place.rank}
              disabled={!view.canGoTo(row)}
              onClick={() => view.goTo(row)}
            >
              <span class="spacer">{t().place(row.step, row.rank)}</span>
              <span class={row.culprits.length ? "problem" : "muted"}>{t().verdicts[row.verdict]}</span>
            </button>
          </li>
        ))}
      </ul>
    </Section>
  );
}
