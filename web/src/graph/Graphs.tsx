import "./graph.css";
import { useEffect, useLayoutEffect, useState } from "preact/hooks";
import { useLoad } from "../shell/api";
import { markReady } from "../shell/ready";
import { navigate, route } from "../shell/route";
import { Empty, Failure, Loading } from "../shell/States";
import { isStandalone } from "../shell/standalone";
import { filesIn } from "./dropped";
import {
  chooseModel,
  currentKey,
  currentView,
  failures,
  justUploaded,
  listing,
  loadListing,
  showsSafety,
  upload,
} from "./files";
import { announce, Notice } from "./notices";
import { SafetyDialog } from "./SafetyDialog";
import { t } from "./strings";
import { useView } from "./useView";
import type { Address } from "./view";
import { Workbench } from "./Workbench";

const address: Address = {
  state: route,
  change: (changes, options) => navigate({ file: currentKey.peek(), ...changes }, options),
};

export function Graphs() {
  const { error, retry } = useLoad(loadListing, []);
  const dropping = useDrop();
  const [files, key] = [listing.value, currentKey.value];
  if (error) return <Failure error={error} retry={retry} />;
  if (!files) return <Loading />;
  const barred = files.files.filter((file) => file.barred);
  const undecided = files.trusted === null && barred.length > 0;
  const opens = key !== undefined && !barred.some((file) => file.key === key);
  return (
    <>
      {opens ? (
        <OpenFile key={key} file={key} />
      ) : (
        <Empty title={barred.length ? t().onlyUnsafe : t().noFiles} hint={t().noFilesHint}>
          <button type="button" class="button primary" onClick={chooseModel}>
            {t().openFile}
          </button>
        </Empty>
      )}
      {(undecided || showsSafety.value) && <SafetyDialog listing={files} />}
      {dropping && <div class="drop-zone">{t().dropHere}</div>}
      <Notice />
    </>
  );
}

function OpenFile({ file }: { file: string }) {
  const { view, error, retry } = useView(file, address);
  const entry = listing.value?.files.find((known) => known.key === file);
  const title = entry?.title ?? file;
  useLayoutEffect(() => {
    currentView.value = view;
    if (!view) markReady(undefined);
    document.title = `${title} – layerglass`;
    return () => {
      currentView.value = undefined;
    };
  }, [view]);
  useEffect(() => {
    const { [file]: _, ...others } = failures.peek();
    if (error || view) failures.value = error ? { ...others, [file]: error.message } : others;
    if (view && justUploaded.peek() === file) {
      announce(t().uploaded(title));
      justUploaded.value = undefined;
    }
  }, [error, view]);
  if (error) return <Failure error={error} retry={retry} />;
  if (!view) return <Loading label={t().reading(title)} />;
  return (
    <Workbench
      key={JSON.stringify(view.params)}
      view={view}
      title={title}
      uploaded={entry?.uploaded}
      onDrawn={() => markReady("graph")}
    />
  );
}

/** Whether files are being dragged over the page. */
function useDrop(): boolean {
  const [dropping, setDropping] = useState(false);
  useLayoutEffect(() => {
    const stop = new AbortController();
    const listen = (event: DragEvent) => {
      if (isStandalone || !event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      setDropping(event.type === "dragover");
      if (event.type === "drop") upload(filesIn(event.dataTransfer));
    };
    for (const type of ["dragover", "dragleave", "drop"] as const) addEventListener(type, listen, stop);
    return () => stop.abort();
  }, []);
  return dropping;
}
