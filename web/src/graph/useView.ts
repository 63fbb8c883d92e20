import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { get } from "../shell/api";
import type { Sheet } from "./types";
import { type Address, View } from "./view";

interface Loaded {
  view?: View;
  error?: Error;
}

const CHECK_EVERY = 3000;
const FIRST_PICTURE = 400;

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
    const before = loaded.view?.file === file ? loaded.view : undefined;
    get<Sheet>("graphs/sheet", { ...params, patient: +isCurrent, known: before?.sheet.structure }, stop.signal).then(
      (sheet) => {
        if (stop.signal.aborted) return;
        answered.current = attempt;
        setLoaded({ view: new View(sheet, file, address, retry, before) });
      },
      (error) => stop.signal.aborted || setLoaded({ error }),
    );
    return () => stop.abort();
  }, [file, step, rank, constants, attempt, view]);

  // Inferring shapes at once would take a core from the first picture. Without them the graph is still right.
  useEffect(() => {
    if (!view?.sheet.shapesPending) return;
    const take = (ends: Sheet["ends"]) => {
      view.inferredEnds.value = ends;
    };
    const timer = setTimeout(() => view.ask<Sheet["ends"]>("shapes", {}).then(take, () => {}), FIRST_PICTURE);
    return () => clearTimeout(timer);
  }, [view]);

  // Another window, or another program, may change the file. Matches are taken in at once.
  useEffect(() => {
    if (!view || view.sheet.pending || typeof view.sheet.stamp !== "number") return;
    const { editing, revision, stamp } = view.sheet;
    const check = async () => {
      if (editing && (await view.ask("revision", {})) !== revision) retry();
      if (!editing && (await view.ask("stamp", {})) !== stamp) view.outdated.value = true;
    };
    const timer = setInterval(() => document.hidden || check().catch(() => {}), CHECK_EVERY);
    return () => clearInterval(timer);
  }, [view]);

  return { view, error: loaded.error, retry };
}
