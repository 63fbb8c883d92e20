import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { IconButton } from "../shell/Icon";
import { useKeys } from "../shell/keys";
import { remembered } from "../shell/remembered";
import { isStandalone } from "../shell/standalone";
import { ownStatistics } from "./BandEditor";
import { exportPicture } from "./canvas/export";
import { Pane } from "./canvas/Pane";
import { Stage } from "./canvas/stage";
import { DepthChart } from "./DepthChart";
import { Generated } from "./Generated";
import { handleKey } from "./keyboard";
import { Legend } from "./Legend";
import { complain } from "./notices";
import { Panel } from "./panel/Panel";
import { Search } from "./Search";
import { t } from "./strings";
import type { Column } from "./types";
import { Verdict } from "./Verdict";
import { together, type View } from "./view";

const showsChart = remembered("chart", true);

interface Props {
  view: View;
  title: string;
  uploaded?: boolean;
  /** Inside another page it takes keys only while the pointer or the focus is in it. */
  embedded?: boolean;
  onDrawn?(): void;
}

export function Workbench({ view, title, uploaded, embedded, onDrawn }: Props) {
  const stages = useMemo(() => [new Stage(), new Stage()], []);
  const root = useRef<HTMLDivElement>(null);
  const drawn = useRef(new Set<number>()).current;
  const [showsPanel, setShowsPanel] = useState<boolean>();
  const panel = showsPanel ?? (!embedded || !!(view.selection.value || view.results.value));
  const sides = view.sides.value;
  useKeys((event) => {
    if (embedded && !root.current?.matches(":hover, :focus-within")) return false;
    if (event.key !== "/") return handleKey(event, view, stages);
    root.current?.querySelector<HTMLElement>("input[type=search]")?.focus();
    return true;
  });
  useOwnMetric(view);
  // The first search would otherwise have to make the index.
  useEffect(() => {
    const timer = setTimeout(() => view.trees.map((tree) => tree.search([])), 300);
    return () => clearTimeout(timer);
  }, [view]);
  const noteDrawn = (side: number) => {
    drawn.add(side);
    if (sides.every((each) => drawn.has(each))) onDrawn?.();
  };
  const save = (format: "svg" | "png") => {
    const name = title.replace(/^.*\//, "").replace(/\.(vis\.db|\w+)$/, "");
    exportPicture(view, stages.slice(0, sides.length), format, name);
  };
  const hasChart = "error" in view.trees[0].data.overlays;
  const selected = view.selection.value;
  return (
    <div class={embedded ? "workbench" : "workbench whole-page"} ref={root}>
      {view.outdated.value && (
        <div class="outdated" role="status">
          {t().changedOnDisk}
          <button type="button" class="button primary" onClick={view.reload}>
            {t().reload}
          </button>
        </div>
      )}
      <Verdict view={view} />
      {view.sheet.report?.generation && <Generated view={view} generation={view.sheet.report.generation} />}
      <div class="bench-body">
        <div class="bench-main">
          <div class="bench-tools">
            <Search view={view} />
            <span class="spacer" />
            {view.trees.length > 1 && (
              <IconButton
                icon="columns"
                label={t().sideBySide}
                pressed={sides.length > 1}
                onClick={() => view.address.change({ alone: sides.length > 1 ? "1" : "0" })}
              />
            )}
            {sides.length > 1 && (
              <IconButton
                icon="link"
                label={t().together}
                pressed={together.value}
                onClick={() => {
                  together.value = !together.value;
                }}
              />
            )}
            {hasChart && (
              <IconButton
                icon="chart"
                label={t().showChart}
                pressed={showsChart.value}
                onClick={() => {
                  showsChart.value = !showsChart.value;
                }}
              />
            )}
            {(["svg", "png"] as const).map((format) => (
              <button
                key={format}
                type="button"
                class="icon-button wide"
                title={t().exportAs(format.toUpperCase())}
                onClick={() => save(format)}
              >
                {format.toUpperCase()}
              </button>
            ))}
            <IconButton icon="sidebar" label={t().showPanel} pressed={panel} onClick={() => setShowsPanel(!panel)} />
          </div>
          <div class="panes">
            {sides.map((side) => (
              <Pane key={side} view={view} side={side} stage={stages[side]} onDrawn={() => noteDrawn(side)} />
            ))}
          </div>
          <Legend view={view} />
          {hasChart && showsChart.value && <DepthChart view={view} />}
        </div>
        {panel && <Panel view={view} uploaded={uploaded} />}
      </div>
      <div class="unseen" aria-live="polite">
        {selected && view.trees[selected.side].title(selected.entry)}
      </div>
    </div>
  );
}

function useOwnMetric(view: View): void {
  const usable = view.overlay.value.key === "precision" && view.sheet.editing && !view.sheet.higherIsBetter;
  const statistics = usable && !isStandalone ? [ownStatistics.value].flat().join(",") : "";
  useEffect(() => {
    const stop = new AbortController();
    const take = (column?: Column) => {
      view.metric.value = column && { ...column, statistics: statistics.replaceAll(",", ", ") };
    };
    if (!statistics) take();
    else {
      const asked = view.ask<Column>("metric", { statistics }, stop.signal);
      asked.then(take, (error) => stop.signal.aborted || complain(error));
    }
    return () => stop.abort();
  }, [view, statistics]);
}
