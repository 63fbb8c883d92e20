import "./graph.css";
import { signal } from "@preact/signals";
import { useEffect, useLayoutEffect, useMemo, useRef } from "preact/hooks";
import type { Route } from "../shell/route";
import { Failure, Loading } from "../shell/States";
import { Notice } from "./notices";
import type { GivenOverlay } from "./overlays";
import { useView } from "./useView";
import type { Address, View } from "./view";
import { Workbench } from "./Workbench";

export type { GivenOverlay };

interface Props {
  /** A key that the server has registered. */
  source: string;
  overlay?: GivenOverlay;
  /** A node's name or a module's path. */
  select?: string;
  onSelect?(name: string | undefined): void;
}

/** A graph inside another page. It fills its parent, and leaves the URL alone. */
export function GraphView({ source, overlay, select, onSelect }: Props) {
  const address = useMemo((): Address => {
    const state = signal<Route>({ node: select });
    return {
      state,
      change(changes) {
        state.value = { ...state.peek(), ...changes };
      },
    };
  }, [source]);
  const { view, error, retry } = useView(source, address);
  const name = view && selectedName(view, overlay);
  const agreed = useRef(select);
  useLayoutEffect(() => {
    if (view) view.given.value = overlay;
  }, [view, overlay]);
  useEffect(() => {
    if (!view || select === agreed.current) return;
    agreed.current = select;
    const entry = select === undefined ? undefined : view.trees[0].find(select);
    if (entry) view.reveal({ side: 0, entry });
    else view.select(undefined);
  }, [view, select]);
  useEffect(() => {
    if (!view || view.state("numbering") === undefined || name === agreed.current) return;
    agreed.current = name;
    onSelect?.(name);
  }, [name]);
  return (
    <div class="graph-view" data-source={source}>
      {error && <Failure error={error} retry={retry} />}
      {!error && (view ? <Workbench key={source} view={view} title={source} embedded /> : <Loading />)}
      <Notice />
    </div>
  );
}

/** The name that the overlay knows it by, or else its module's path. */
function selectedName(view: View, overlay?: GivenOverlay): string | undefined {
  const entry = view.focusOn(0);
  const { names, modules } = view.trees[0].data;
  if (!entry) return undefined;
  return overlay && Object.hasOwn(overlay.values, names[entry]) ? names[entry] : modules[entry] || names[entry];
}
