import { attemptsOf, isEarlier } from "../attempts";
import type { Row } from "../catalog";
import { compareLink, runLinkLike } from "../links";
import { t } from "../strings";

/** Says that the folder holds other attempts, and leads to them. */
export function Attempts({ row }: { row: Row }) {
  const all = attemptsOf(row);
  if (all.length < 2) return null;
  return (
    <>
      <select
        class={isEarlier(row) ? "field run-attempts earlier" : "field run-attempts"}
        aria-label={t().attempt}
        title={t().attemptsHint}
        value={row.name}
        onChange={(event) => location.assign(runLinkLike(event.currentTarget.value))}
      >
        {all.map((each) => (
          <option key={each.id} value={each.name}>
            {t().attemptOf(each.attempt, all.length)}
          </option>
        ))}
      </select>
      <a class="button" href={compareLink(all.map(({ name }) => name).reverse())}>
        {t().compareAttempts}
      </a>
    </>
  );
}
