import { useLayoutEffect, useMemo, useState } from "preact/hooks";
import { apiUrl, post } from "../../shell/api";
import { download } from "../../shell/download";
import { chooseFiles } from "../files";
import { announce, complain } from "../notices";
import { count } from "../numbers";
import { isUnmatched } from "../overlays";
import { t } from "../strings";
import { ROOT } from "../tree";
import type { Spot, View } from "../view";
import { EntryList } from "./EntryList";
import { Facts, Section } from "./parts";

interface Counts {
  done: number;
  skipped: number;
}

export function Matches({ view, uploaded }: { view: View; uploaded?: boolean }) {
  const lonely = useMemo(
    () =>
      view.trees.map((tree, side) =>
        [...tree.partners.keys()].filter((entry) => isUnmatched(tree, entry)).map((entry) => ({ side, entry })),
      ),
    [view],
  );
  const picks = usePicks(view);
  const manual = (view.sheet.manual ?? []).map((entry) => ({ side: 0, entry }));
  return (
    <>
      {view.sheet.editing ? (
        <Editor view={view} picks={picks} uploaded={uploaded} />
      ) : (
        <p class="muted">{t().readOnly}</p>
      )}
      {lonely.map((spots, side) => (
        <Section key={t().sides[side]} title={`${t().unmatchedIn[side]} (${count(spots.length)})`}>
          <div class="short-list">
            <EntryList view={view} spots={spots} marked={{ side, entry: picks[side] }} />
          </div>
        </Section>
      ))}
      {manual.length > 0 && (
        <Section title={`${t().matchedByHand} (${count(manual.length)})`}>
          <EntryList view={view} spots={manual} />
        </Section>
      )}
    </>
  );
}

/**
 * The two halves of the next match. Selecting an unmatched node, in a list or in a graph, makes it its side's half.
 * Until the other half is picked too, the verdict's partner is offered.
 */
function usePicks(view: View): number[] {
  const [picked, setPicked] = useState<Spot[]>([]);
  const spot = view.selection.value;
  const isFree = ({ side, entry }: Spot) => isUnmatched(view.trees[side], entry);
  useLayoutEffect(() => setPicked([]), [view.sheet.numbering]);
  useLayoutEffect(() => {
    // Another node on the side that was picked first begins another match.
    if (spot && isFree(spot))
      setPicked(([first]) => (first && first.side !== spot.side && isFree(first) ? [first, spot] : [spot]));
  }, [spot?.side, spot?.entry, view]);
  const [suspect, golden] = [0, 1].map((side) => picked.find((pick) => pick.side === side && isFree(pick))?.entry);
  const { compared } = view.trees[0];
  const offered = [golden ? compared.indexOf(golden) : ROOT, suspect ? compared[suspect] : ROOT];
  return [suspect, golden].map(
    (entry, side) => entry ?? (isFree({ side, entry: offered[side] }) ? offered[side] : ROOT),
  );
}

function Editor({ view, picks, uploaded }: { view: View; picks: number[]; uploaded?: boolean }) {
  const [children, setChildren] = useState(true);
  const [sentFrom, setSentFrom] = useState<View>();
  const [isSending, setIsSending] = useState(false);
  const [existing, setExisting] = useState<string>();
  const [isDiscarding, setIsDiscarding] = useState(false);
  const { unsaved = 0, places = [], undoable = false, configs = [] } = view.sheet.editing ?? {};
  const words = t();
  // Until the sheet that shows an edit has come, the buttons would act on the old one.
  const busy = isSending || sentFrom === view;
  const send = <T,>(action: string, body: object, onDone: (answer: T) => void) => {
    setSentFrom(view);
    setIsSending(true);
    setIsDiscarding(false);
    post<T>(`graphs/${action}`, body, view.params)
      .then(onDone, complain)
      .finally(() => {
        setIsSending(false);
        view.reload();
      });
  };
  const telling = (phrase: (done: number) => string) => (counts: Counts) =>
    announce(
      `${phrase(counts.done)} ${counts.skipped ? words.skipped(counts.skipped) : ""}`.trim(),
      counts.skipped > 0,
    );
  const selected = view.focusOn(0);
  const isPair = selected > ROOT && view.trees[0].isReal(selected) && view.focusOn(1) > ROOT;
  const pair = isPair ? [selected, view.focusOn(1)] : picks;
  const [suspect, golden] = pair.map((entry, side) => view.trees[side].data.names[entry]);
  const importFrom = (name: string, content: string) => send("import", { name, content }, telling(words.matched));
  const exportAll = (overwrite: boolean) =>
    send<{ name: string; written: boolean; content: string }>("export", { overwrite }, ({ name, written, content }) => {
      setExisting(written ? undefined : name);
      if (written && uploaded) download(name, new Blob([content]));
      if (written) announce(words.wrote(name));
    });
  const saved = (counts: Counts & { copies?: string[] }) => {
    telling(words.saved)(counts);
    for (const file of counts.copies ?? [])
      Object.assign(document.createElement("a"), { href: apiUrl("files/download", { file }), download: "" }).click();
  };
  const undo = (everything: boolean) => send("undo", { everything }, telling(words.undone));
  const button = (label: string, onClick: () => void, enabled = true, primary = false) => (
    <button type="button" class={primary ? "button primary" : "button"} disabled={busy || !enabled} onClick={onClick}>
      {label}
    </button>
  );
  const { place } = view.sheet;
  const isElsewhere = places.some(({ step, rank }) => step !== place?.step || rank !== place.rank);
  return (
    <>
      <div class="match-card">
        <Facts
          rows={[suspect, golden].map((name, side) => [
            words.sides[side],
            name || (
              <span key={words.sides[side]} class="muted">
                {words.pickHint}
              </span>
            ),
          ])}
        />
        <label class="check">
          <input type="checkbox" checked={children} onChange={() => setChildren(!children)} />
          {words.withChildren}
        </label>
        <div class="actions">
          {button(
            words.match,
            () => send("match", { suspect, golden, children }, telling(words.matched)),
            !isPair && picks.every(Boolean),
          )}
          {button(words.unmatch, () => send("unmatch", { suspect, children }, telling(words.unmatchedPairs)), isPair)}
          <span class="spacer" />
          {button(words.undo, () => undo(false), undoable)}
        </div>
        <div class="actions">
          <span class="spacer muted">{unsaved > 0 && words.unsavedPairs(unsaved)}</span>
          {button(words.discard, () => setIsDiscarding(!isDiscarding), unsaved > 0)}
          {button(words.save, () => send("save", {}, saved), unsaved > 0, true)}
        </div>
        {isDiscarding && (
          <div class="actions config">
            <span>{words.discardQuestion(unsaved)}</span>
            {button(words.discardAll, () => undo(true))}
          </div>
        )}
        {isElsewhere &&
          places.map((other) => (
            <button
              key={`${other.step} ${other.rank}`}
              type="button"
              class="link neighbour"
              onClick={() => view.goTo(other)}
            >
              {`${words.place(other.step, other.rank)}: ${words.unsavedPairs(other.count)}`}
            </button>
          ))}
        {view.sheet.lacksTensors && <p class="muted">{words.lacksTensors}</p>}
      </div>
      <Section title={words.configs}>
        {configs.map((name) => (
          <div key={name} class="actions config">
            <span>{name}</span>
            {button(words.apply, () => importFrom(name, ""))}
          </div>
        ))}
        <div class="actions">
          {button(words.importMatches, () =>
            chooseFiles(async ([file]) => importFrom(file.name, (await file.text()) || " ")),
          )}
          {button(words.exportMatches, () => exportAll(false), !!view.sheet.manual?.length)}
        </div>
        {existing && (
          <div class="actions config">
            <span>{words.exists(existing)}</span>
            {button(words.replace, () => exportAll(true))}
          </div>
        )}
      </Section>
    </>
  );
}
