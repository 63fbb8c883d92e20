import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { t } from "../strings";
import type { View } from "../view";
import { EntryList } from "./EntryList";
import { Matches } from "./Matches";
import { NodeDetails } from "./NodeDetails";
import { Overview, ShowFolded } from "./Overview";

type Tab = "overview" | "node" | "results" | "matches";

export function Panel({ view, uploaded }: { view: View; uploaded?: boolean }) {
  const [spot, results] = [view.selection.value, view.results.value];
  const lost = !spot && view.state("node");
  const [chosen, choose] = useState<Tab>(results ? "results" : spot || lost ? "node" : "overview");
  const asked = `${view.state("find")} ${view.state("only")}`;
  const body = useRef<HTMLDivElement>(null);
  // A list stays up while its rows are picked.
  useLayoutEffect(() => {
    if (chosen === "matches" || (chosen === "results" && results && !document.activeElement?.matches("canvas"))) return;
    choose(spot || lost ? "node" : "overview");
    body.current?.scrollTo(0, 0);
  }, [spot?.entry, spot?.side]);
  useLayoutEffect(() => {
    if (results) choose("results");
  }, [asked]);
  const offered = { overview: true, node: true, results, matches: view.sheet.matched };
  const tabs = (Object.keys(offered) as Tab[]).filter((name) => offered[name]);
  const tab = tabs.includes(chosen) ? chosen : spot ? "node" : "overview";
  return (
    <aside class="side-panel">
      <div class="tabs" role="tablist">
        {tabs.map((name) => (
          <button key={name} type="button" role="tab" aria-selected={name === tab} onClick={() => choose(name)}>
            {name === "overview" && view.sheet.report ? t().findings : t().tabs[name]}
            {name === "matches" && !!view.sheet.editing?.unsaved && <span class="dot" title={t().unsaved} />}
          </button>
        ))}
      </div>
      <div class="panel-body" role="tabpanel" ref={body}>
        {tab === "overview" && <Overview view={view} />}
        {tab === "node" &&
          (spot ? (
            <NodeDetails view={view} spot={spot} />
          ) : (
            <p class="muted">{lost ? t().noSuchNode(lost) : t().selectHint}</p>
          ))}
        {tab === "results" && results && (
          <>
            {results.length ? (
              <EntryList key={asked} view={view} spots={results} />
            ) : (
              <p class="muted">{t().noResults}</p>
            )}
            <ShowFolded view={view} />
          </>
        )}
        {tab === "matches" && <Matches view={view} uploaded={uploaded} />}
      </div>
    </aside>
  );
}
