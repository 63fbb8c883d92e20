import { Icon, IconButton } from "../../shell/Icon";
import { translated } from "../../shell/messages";
import { attemptsOf, isEarlier, toggleFold, unfolded } from "../attempts";
import { now, type Row } from "../catalog";
import { emphasis } from "../charts/settings";
import { chartsOf } from "../charts/tags";
import { runColor } from "../colors";
import { cell, isMetric, label } from "../columns";
import { bestOf, DirectionButton, directionOf } from "../direction";
import { ago, moment, number, shown, toNumber } from "../format";
import { runLink } from "../links";
import { RunName, StatusMark, titleOf, toneOf, useParts } from "../parts";
import { SortingHeading } from "../sorting";
import { t as common } from "../strings";
import { chosen, order, search } from "./query";
import { t } from "./strings";

const MOST_FINDINGS = 2;

interface Props {
  rows: Row[];
  columns: string[];
  /** With it, each row has a button for its tags and note. */
  onEdit?(name: string): void;
}

export function RunTable({ rows, columns, onEdit }: Props) {
  const [part, more] = useParts(rows, 60);
  const picked = new Set(chosen.value);
  const best = bestByColumn(rows, columns.filter(isMetric).map(label));
  const hasNotes = !!onEdit || rows.some(({ notes }) => notes.note || notes.tags.length);
  const allPicked = rows.every(({ name }) => picked.has(name));
  const pick = (some: Row[], wanted: boolean) => {
    for (const { name } of some) picked[wanted ? "add" : "delete"](name);
    chosen.value = [...picked];
  };
  return (
    <div class="run-card run-table">
      <table class="table">
        <thead>
          <tr>
            <th class="tick">
              <input
                type="checkbox"
                aria-label={t().chooseAll}
                checked={allPicked}
                onChange={() => pick(rows, !allPicked)}
              />
            </th>
            <Heading column="name" text={t().own.name} />
            <Heading column="status" text={t().own.status} />
            <Heading column="findings" text={t().own.findings} />
            <th>{t().trend}</th>
            {columns.map((column) => (
              <Heading
                key={column}
                column={column}
                text={label(column)}
                kind={isMetric(column) ? "figure" : "figure setting"}
              />
            ))}
            <Heading column="step" text={t().own.step} kind="figure" />
            <Heading column="updated" text={t().own.updated} />
            {hasNotes && <th>{t().notes}</th>}
          </tr>
        </thead>
        <tbody onPointerLeave={() => (emphasis.value = undefined)}>
          {part.map((row) => (
            <tr
              key={row.id}
              class={picked.has(row.name) ? "picked" : undefined}
              onPointerEnter={() => (emphasis.value = row.name)}
            >
              <td class="tick">
                <input
                  type="checkbox"
                  aria-label={t().choose(row.name)}
                  checked={picked.has(row.name)}
                  onChange={() => pick([row], !picked.has(row.name))}
                />
              </td>
              <td class={isEarlier(row) ? "name earlier" : "name"}>
                <RunName name={row.name} />
                {!isEarlier(row) && <Fold row={row} />}
              </td>
              <td>
                <StatusMark status={row.status} />
              </td>
              <td>
                <FindingChips row={row} />
              </td>
              <td class="spark">{row.spark && <Sparkline spark={row.spark} color={runColor(row.name)} />}</td>
              {columns.map((column) => (
                <Figure key={column} column={column} value={cell(row, column)} best={best.get(column)} />
              ))}
              <td class="figure">{number(row.step)}</td>
              <td class="muted" title={moment(row.updated)}>
                {ago(row.updated, now.value)}
              </td>
              {hasNotes && <NotesCell row={row} onEdit={onEdit} />}
            </tr>
          ))}
        </tbody>
      </table>
      {more}
    </div>
  );
}

/** Columns that hold one quantity under several names have one best value between them. */
function bestByColumn(rows: Row[], tags: string[]): Map<string, number | undefined> {
  const best = new Map<string, number | undefined>();
  for (const names of chartsOf(tags, rows)) {
    const values = names.flatMap((tag) => rows.map((row) => cell(row, `metric.${tag}`)));
    for (const tag of names) best.set(`metric.${tag}`, bestOf(tag, values));
  }
  return best;
}

function Fold({ row }: { row: Row }) {
  const [count, isOpen] = [attemptsOf(row).length - 1, unfolded.value.includes(row.name)];
  if (!count) return null;
  return (
    <button
      type="button"
      class="chip run-fold"
      title={common().attemptsHint}
      aria-expanded={isOpen}
      onClick={() => toggleFold(row.name)}
    >
      <Icon name={isOpen ? "down" : "right"} size={11} />
      {common().earlierAttempts(count)}
    </button>
  );
}

function Heading({ column, text, kind }: { column: string; text: string; kind?: string }) {
  const largestFirst = isMetric(column)
    ? directionOf(text) === "max"
    : ["findings", "updated", "step"].includes(column);
  return (
    <SortingHeading {...{ order, column, text, kind, largestFirst }}>
      {isMetric(column) && <DirectionButton tag={text} />}
    </SortingHeading>
  );
}

function Figure({ column, value, best }: { column: string; value: unknown; best?: number }) {
  const isFraction = typeof value === "number" && !Number.isInteger(value);
  const text = isFraction || (isMetric(column) && value !== undefined) ? number(value as number) : shown(value);
  const isNotFinite = isMetric(column) && value !== undefined && !Number.isFinite(toNumber(value));
  const isBest = best !== undefined && value === best;
  const tone = isNotFinite ? "not-finite" : isBest ? "best" : isMetric(column) ? "" : "setting";
  return (
    <td class={`figure ${tone}`} title={isBest ? t().best : shown(value)}>
      {text}
    </td>
  );
}

export function FindingChips({ row }: { row: Row }) {
  const hidden = row.findings.slice(MOST_FINDINGS);
  return (
    <span class="run-chips">
      {row.findings.slice(0, MOST_FINDINGS).map((finding) => (
        <a key={finding.kind} class={`chip ${toneOf(finding.kind)}`} href={runLink(row.name)}>
          {titleOf(finding)}
        </a>
      ))}
      {hidden.length > 0 && (
        <a class="chip" href={runLink(row.name)} title={hidden.map(titleOf).join("\n")}>
          +{hidden.length}
        </a>
      )}
      {row.problems.length > 0 && (
        <a class="chip" href={runLink(row.name)} title={row.problems.map(translated).join("\n")}>
          {t().unreadable}
        </a>
      )}
    </span>
  );
}

function NotesCell({ row: { name, notes }, onEdit }: { row: Row } & Pick<Props, "onEdit">) {
  return (
    <td class="notes" title={notes.note}>
      {onEdit && <IconButton icon="plus" label={t().edit(name)} onClick={() => onEdit(name)} />}
      {notes.tags.map((tag) => (
        <button
          key={tag}
          type="button"
          class="chip run-tag"
          onClick={() => (search.value = /\s/.test(tag) ? `tag="${tag}"` : `tag=${tag}`)}
        >
          {tag}
        </button>
      ))}
      <span class="muted">{notes.note}</span>
    </td>
  );
}

function Sparkline({ spark: { tag, xs, ys }, color }: { spark: NonNullable<Row["spark"]>; color: string }) {
  const path = ys.map((y, at) =>
    y === null ? "" : `${(ys[at - 1] ?? null) === null ? "M" : "L"}${xs[at]} ${100 - y}h0`,
  );
  const notFinite = ys.map((y, at) => (y === null ? `M${xs[at]} 0h0` : ""));
  return (
    <svg class="sparkline" viewBox="0 0 100 100" preserveAspectRatio="none" role="img">
      <title>{tag}</title>
      <path d={path.join("")} stroke={color} />
      <path d={notFinite.join("")} class="not-finite" />
    </svg>
  );
}
