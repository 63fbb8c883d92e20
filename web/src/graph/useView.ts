import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { get } from "../shell/api";
import type { Sheet } from "./types";
import { type Address, View } from "./view";

interface Loaded {
  view?: View;
  error?: Error;
}

const CHECK_EVERY = 3000;

/** Loads the sheet that the address names. A large comparison comes twice: at once, and again with its verdict. */
export function useView(file: string, address: Address): Loaded & { retry(): void } {
  const [loaded, setLoaded] = useState<Loaded>({});
  const [attempt, setAttempt] = useState(0);
  const answered = useRef(-1);
  const retry = () => setAttempt((count) => count + 1);
  const { step, rank, constants } = address.state.value;
  const isAt = (wanted: string | undefined, shown: unknown) => wanted === undefined || wanted === `${shown}`;
  const { params: shown } = loaded.view ?? {};
  const fits =
    shown?.file === file && shown.constants === constants && isAt(step, shown.step) && isAt(rank, shown.rank);
  const view = fits ? loaded.view : undefined;

  useLayoutEffect(() => {
    const isCurrent = view !== undefined && answered.current === attempt;
    if (isCurrent && !view.sheet.pending) return;
    const stop = new AbortController();
    if (loaded.error) setLoaded({});
    const params = view && !isCurrent ? view.params : { file, step, rank, constants };
    get<Sheet>("graphs/sheet", { ...params, patient: +isCurrent }, stop.signal).then(
      (sheet) => {
        if (stop.signal.aborted) return;
        answered.current = attempt;
        setLoaded({ view: new View(sheet, file, address, retry) });
      },
      (error) => stop.signal.aborted || setLoaded({ error }),
    );
    return () => stop.abort();
  }, [file, step, rank, constants, attempt, view]);

  // Another window, or another program, may edit the same file.
  useEffect(() => {
    if (!view?.sheet.editing || view.sheet.pending) return;
    const compare = (revision: number) => revision === view.sheet.revision || retry();
    const check = () => document.hidden || get<number>("graphs/revision", view.params).then(compare, () => {});
    const timer = setInterval(check, CHECK_EVERY);
    return () => clearInterval(timer);
  }, [view]);

  return { view, error: loaded.error, retry };
}
