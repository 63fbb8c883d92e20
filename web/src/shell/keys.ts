import { useLayoutEffect, useRef } from "preact/hooks";

/** TensorBoard keeps the focus in its own page until our frame is clicked. */
const host = parent !== window && location.pathname.includes("/data/plugin/") && frameElement ? parent : undefined;

/** A picker needs the arrows, Enter and Space, and has little use for letters. */
function isTaken({ target, key }: KeyboardEvent): boolean {
  const within = (selector: string) => !!(target as Element).closest?.(selector);
  const isForPicker = within("select, input[type=range]") && !/^(\S|Escape)$/.test(key);
  return isForPicker || within("input:not([type=checkbox], [type=range]), textarea, dialog");
}

/** Hears the keys that are not meant for a field, a dialog or the browser. Return true from `handle` to claim one. */
export function useKeys(handle: (event: KeyboardEvent) => boolean): void {
  const latest = useRef(handle);
  latest.current = handle;
  useLayoutEffect(() => {
    const stop = new AbortController();
    const listen = (event: KeyboardEvent) => {
      if (isTaken(event) || event.ctrlKey || event.metaKey || event.altKey) return;
      if (latest.current(event)) event.preventDefault();
    };
    const listenToHost = (event: KeyboardEvent) => {
      const isInField = (event.composedPath()[0] as Element).matches?.("input, textarea");
      if (frameElement?.getClientRects().length && !isInField) listen(event);
    };
    addEventListener("keydown", listen, stop);
    host?.addEventListener("keydown", listenToHost, stop);
    addEventListener("pagehide", () => host?.removeEventListener("keydown", listenToHost), stop);
    return () => stop.abort();
  }, []);
}
