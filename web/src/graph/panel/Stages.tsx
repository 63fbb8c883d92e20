import { percent, toNumber } from "../numbers";
import { t } from "../strings";
import { STAGES, type StageCell } from "../types";
import type { View } from "../view";
import { Section } from "./parts";

const MOST_ROWS = 100;
const MARKS = { agrees: "✓", fault: "✕", follows: "↓", "not compared": "?" };

/** Of two training runs: each step, stage by stage, and where they first part. */
export function Stages({ view }: { view: View }) {
  const { stages: all, parts_at: parting } = view.sheet.report?.recorded ?? {};
  if (!all) return null;
  const words = t().stages;
  const first = Math.max(0, all.findIndex(({ step }) => step === parting?.step) - MOST_ROWS / 2);
  const rows = all.slice(first, first + MOST_ROWS);
  const told = ({ status, error }: StageCell) =>
    words.statuses[status] + (error !== null && toNumber(error) > 0 ? `, ${percent(error)}` : "");
  return (
    <Section title={words.title}>
      {parting && <p>{words.partsAt(parting.step, words.names[parting.stage])}</p>}
      <table class="stages">
        <thead>
          <tr>
            <th scope="col">{t().step}</th>
            {STAGES.map((stage) => (
              <th key={stage} scope="col">
                <span>{words.names[stage]}</span>
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row) => {
            const place = view.sheet.places?.find(({ step }) => step === row.step);
            return (
              <tr key={row.step} aria-current={row.step === view.sheet.place?.step}>
                <th scope="row">
                  <button type="button" class="link" disabled={!place} onClick={() => place && view.goTo(place)}>
                    {row.step}
                  </button>
                </th>
                {STAGES.map((stage) => (
                  <td key={stage} data-status={row[stage].status} title={`${words.names[stage]}: ${told(row[stage])}`}>
                    {MARKS[row[stage].status]}
                  </td>
                ))}
              </tr>
            );
          })}
        </tbody>
      </table>
      <p class="muted stage-legend">
        {(Object.keys(MARKS) as StageCell["status"][]).map((status) => (
          <span key={status}>{`${MARKS[status]} ${words.statuses[status]}`}</span>
        ))}
      </p>
    </Section>
  );
}
