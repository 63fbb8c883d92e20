import { computed } from "@preact/signals";
import { addressed, NAMES } from "./address";
import { type Row, rows } from "./catalog";

export const isEarlier = (row: Row) => row.latest !== row.name;

/** By the name of a folder's latest attempt: all of its attempts, the latest first. */
export const attempts = computed(() => {
  const found = new Map<string, Row[]>();
  for (const row of rows.value) found.set(row.latest, [...(found.get(row.latest) ?? []), row]);
  for (const group of found.values()) group.sort((a, b) => b.attempt - a.attempt);
  return found;
});

export const attemptsOf = (row: Row) => attempts.value.get(row.latest) ?? [row];

export const isContinued = (row: Row) => attemptsOf(row).some(({ parent }) => parent?.attempt === row.attempt);

/** The latest attempts whose earlier ones are listed and charted too. */
export const unfolded = addressed("unfolded", NAMES);

export function toggleFold(name: string): void {
  const others = unfolded.value.filter((each) => each !== name);
  unfolded.value = others.length < unfolded.value.length ? others : [...others, name];
}

/** Earlier attempts go under the latest. Where a search has left that one out, they stand for themselves. */
export function folded(some: Row[]): Row[] {
  const [names, open] = [new Set(some.map(({ name }) => name)), new Set(unfolded.value)];
  return some.flatMap((row) => {
    if (isEarlier(row)) return names.has(row.latest) ? [] : [row];
    return open.has(row.name) ? attemptsOf(row).filter(({ name }) => names.has(name)) : [row];
  });
}
