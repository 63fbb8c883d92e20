import { batch, computed, signal } from "@preact/signals";
import { useEffect } from "preact/hooks";
import { get } from "../shell/api";

/** Non-finite numbers arrive as "nan", "inf" and "-inf". */
export type Numeric = number | string;
export type Status = "running" | "finished" | "failed" | "killed" | "unknown";

export interface Row {
  name: string;
  /** It stays with an attempt, whose name passes to the next one in its folder. */
  id: string;
  /** The name of the folder's latest attempt, and this one's number there, from 1. */
  latest: string;
  attempt: number;
  path: string;
  /** Rises whenever anything of the run changes. */
  version: number;
  status: Status;
  tool: string | null;
  /** When its first metric was logged. */
  started: Numeric | null;
  updated: Numeric | null;
  step: number | null;
  config: Record<string, unknown>;
  /** What the lineage knows besides the config. */
  recorded: Record<string, unknown>;
  metrics: Record<string, Numeric>;
  curves: string[];
  spark: { tag: string; xs: number[]; ys: (number | null)[] } | null;
  findings: { kind: string; title: string; step: number }[];
  /** The same for runs with the same data pipeline. */
  pipeline: string | null;
  resumed: { run: string; step?: number; time?: number } | null;
  /** The attempt of the same folder whose points it begins with, and the step of its own first. */
  parent: { attempt: number; step: number } | null;
  problems: string[];
  notes: { note: string; tags: string[]; problem?: string };
}

interface Changes {
  version: number;
  /** Both are left out if nothing has changed. */
  names?: string[];
  rows?: Row[];
  unread: number;
  problems: string[];
}

const POLL_MS = 1500;
const BUSY_POLL_MS = 50;
const BUSY_SHOW_MS = 3000;
const SETTLING_MS = 5000;

export const byName = signal<ReadonlyMap<string, Row> | undefined>(undefined);
export const rows = computed(() => [...(byName.value?.values() ?? [])]);
export const unread = signal(0);
/** Logs are still being read, and not yet for so long that charts of only some runs are worth drawing. */
export const settling = signal(false);
export const problems = signal<string[]>([]);
export const outage = signal<Error | undefined>(undefined);
/** In seconds, and coarse, for "5 minutes ago". */
export const now = signal(Date.now() / 1000);

let version = 0;
let unshown: string[] | undefined;
let shownAt = 0;
const received = new Map<string, Row>();

export async function catchUp(): Promise<void> {
  try {
    const changes = await get<Changes>("runs/list", { since: version });
    if (changes.version >= version) batch(() => apply(changes));
  } catch (error) {
    if (outage.peek()?.message !== (error as Error).message) outage.value = error as Error;
  }
}

function apply(changes: Changes): void {
  version = changes.version;
  outage.value = undefined;
  unread.value = changes.unread;
  settling.value = changes.unread > 0 && performance.now() < SETTLING_MS;
  if (changes.problems.join() !== problems.peek().join()) problems.value = changes.problems;
  if (Date.now() / 1000 - now.peek() > 30) now.value = Date.now() / 1000;
  for (const row of changes.rows ?? []) received.set(row.name, row);
  unshown = changes.names ?? unshown;
  // Drawing every few rows as they come would slow the reading of the rest.
  if (!unshown || (changes.unread && rows.peek().length && performance.now() < shownAt + BUSY_SHOW_MS)) return;
  byName.value = new Map(unshown.map((name) => [name, received.get(name) as Row]));
  [unshown, shownAt] = [undefined, performance.now()];
}

/** Keeps the rows up to date while the page can be seen. */
export function useCatalog(): void {
  useEffect(() => {
    let timer: number | undefined;
    let stopped = false;
    const poll = async () => {
      if (!document.hidden || !byName.peek()) await catchUp();
      clearTimeout(timer);
      if (!stopped) timer = setTimeout(poll, unread.peek() && !outage.peek() ? BUSY_POLL_MS : POLL_MS);
    };
    poll();
    document.addEventListener("visibilitychange", poll);
    return () => {
      stopped = true;
      clearTimeout(timer);
      document.removeEventListener("visibilitychange", poll);
    };
  }, []);
}

/** What requests and kept answers go by, so that a name's values are always those of the attempt in its row. */
export const idOf = (name: string) => byName.value?.get(name)?.id ?? name;

export function versionOf(names: string[]): number {
  return names.reduce((latest, name) => Math.max(latest, byName.value?.get(name)?.version ?? 0), 0);
}
