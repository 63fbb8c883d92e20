import { type Signal, signal } from "@preact/signals";

/** A signal that outlives the page. A sandboxed frame has no storage, and there it lasts for one visit.
 * Each window goes its own way from what it found, unless it is `shared`: then all hold the latest value. */
export function remembered<T>(key: string, initial: T, { shared = false } = {}): Signal<T> {
  const name = `layerglass.1.${key}`;
  const value = signal(initial);
  /** The value as it was last read or written. To write it back could undo what another window did since. */
  let known = JSON.stringify(initial);
  const read = () =>
    ifStorable(() => {
      const stored = localStorage.getItem(name);
      if (stored === null || stored === known) return;
      known = stored;
      value.value = JSON.parse(stored);
    });
  read();
  value.subscribe((now) =>
    ifStorable(() => {
      const text = JSON.stringify(now);
      if (text === known) return;
      localStorage.setItem(name, text);
      known = text;
    }),
  );
  // A page that comes back from the browser's history has missed the events.
  if (shared) for (const event of ["storage", "pageshow"]) addEventListener(event, read);
  return value;
}

/** Storage may be forbidden, full or damaged, and the page works without it. */
function ifStorable(action: () => void) {
  try {
    action();
  } catch {}
}
