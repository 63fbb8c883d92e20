import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { ApiError, post } from "../../shell/api";
import { Icon } from "../../shell/Icon";
import { translated } from "../../shell/messages";
import { remembered } from "../../shell/remembered";
import { attemptsOf } from "../attempts";
import { catchUp, type Row } from "../catalog";
import { Notice } from "../parts";
import { t } from "./strings";

/** By the run's path: the note that an edit began from, and the text so far. It outlives the page until it is saved.
 * All windows show the same drafts, so none types over what it has not seen. */
const drafts = remembered<Record<string, [string, string] | undefined>>("runs.drafts", {}, { shared: true });

export function Notes({ row }: { row: Row }) {
  const { id, path, notes } = row;
  const [error, setError] = useState<Error>();
  const draft = drafts.value[path];
  const isOvertaken = !!draft && !draft.includes(notes.note);
  const setDraft = (next?: [string, string]) => {
    drafts.value = { ...drafts.value, [path]: next };
  };
  const edit = async (change: object) => {
    const failure = await post("runs/notes", { run: id, ...change }, {}, { keepalive: "add" in change }).then(
      () => undefined,
      (caught: Error) => caught,
    );
    await catchUp();
    setError(failure instanceof ApiError && failure.status === 409 ? undefined : failure);
    return !failure;
  };
  const save = async () => {
    if (!draft || !(await edit({ note: draft }))) return;
    const latest = drafts.value[path]?.[1] ?? draft[1]; // Typing may have gone on meanwhile.
    setDraft(latest === draft[1] ? undefined : [draft[1], latest]);
  };
  const problem = error?.message ?? (notes.problem && translated(notes.problem));
  return (
    <div class="run-notes">
      <Tags key={id} tags={notes.tags} edit={edit} />
      <textarea
        class="field"
        rows={3}
        aria-label={t().note}
        placeholder={t().noteHint}
        value={draft?.[1] ?? notes.note}
        onInput={(event) => setDraft([draft?.[0] ?? notes.note, event.currentTarget.value])}
      />
      {attemptsOf(row).length > 1 && <small class="muted">{t().sharedNotes}</small>}
      {problem && <Notice tone="danger">{problem}</Notice>}
      {draft && isOvertaken && (
        <Notice>
          {t().overtaken} <q>{notes.note}</q>
        </Notice>
      )}
      {draft && (
        <p class="run-chips">
          <button
            type="button"
            class="button primary"
            onClick={isOvertaken ? () => setDraft([notes.note, `${notes.note}\n${draft[1]}`]) : save}
          >
            {isOvertaken ? t().keepBoth : t().save}
          </button>
          <button type="button" class="button" onClick={() => setDraft()}>
            {t().discard}
          </button>
        </p>
      )}
    </div>
  );
}

/** A typed tag is saved by Enter, and also when the user goes elsewhere, closes the dialog or leaves the page. */
function Tags({ tags, edit }: { tags: string[]; edit(change: object): Promise<boolean> }) {
  const input = useRef<HTMLInputElement>(null);
  const sending = useRef<string>(undefined);
  const add = async (field: HTMLInputElement) => {
    const sent = field.value;
    if (!sent.trim() || sent === sending.current) return;
    sending.current = sent;
    if ((await edit({ add: sent.split(/[,，]/) })) && field.value.startsWith(sent)) {
      field.value = field.value.slice(sent.length); // Typing may have gone on meanwhile.
    }
    sending.current = undefined;
  };
  useLayoutEffect(() => {
    const field = input.current as HTMLInputElement;
    const leave = () => add(field);
    addEventListener("pagehide", leave);
    return () => {
      removeEventListener("pagehide", leave);
      leave();
    };
  }, []);
  const submit = (event: Event) => {
    event.preventDefault();
    add(input.current as HTMLInputElement);
  };
  return (
    <form class="run-chips" onSubmit={submit}>
      {tags.map((tag) => (
        <span key={tag} class="chip run-tag">
          {tag}
          <button type="button" aria-label={t().removeTag(tag)} onClick={() => edit({ remove: [tag] })}>
            <Icon name="close" size={11} />
          </button>
        </span>
      ))}
      <input
        ref={input}
        class="field"
        name="tag"
        aria-label={t().addTag}
        placeholder={t().addTag}
        autocomplete="off"
        // A look at another window is no end of the typing.
        onBlur={(event) => document.hasFocus() && add(event.currentTarget)}
      />
    </form>
  );
}
