import { boxFor } from "./canvas/paint";
import type { Stage } from "./canvas/stage";
import type { View } from "./view";

const ZOOM = 1.15;
const PAN = 60;

/** Returns whether the key was one of ours. */
export function handleKey(event: KeyboardEvent, view: View, stages: Stage[]): boolean {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const spot = view.selection.value;
  const sides = view.sides.value;
  const side = sides.find((at) => stages[at].pointer) ?? sides.find((at) => at === spot?.side) ?? 0;
  const { camera, pointer, scene } = stages[side];
  const actions: Record<string, () => unknown> = {
    w: () => camera.zoom(ZOOM, pointer?.x, pointer?.y),
    s: () => camera.zoom(1 / ZOOM, pointer?.x, pointer?.y),
    a: () => camera.move(PAN, 0),
    d: () => camera.move(-PAN, 0),
    f: () => scene && camera.fit(scene),
    n: () => view.step(1),
    p: () => view.step(-1),
    u: () => view.toggleTrace("up"),
    j: () => view.toggleTrace("down"),
    x: () => spot && view.partnerOf(spot) && view.reveal({ side: 1 - spot.side, entry: view.partnerOf(spot) }),
    Escape: () => view.select(undefined, { find: undefined, only: undefined, trace: undefined }),
  };
  // Buttons and links have their own use for these.
  const isFree = !(event.target as Element).closest("button, a, summary, input, aside");
  const action = Object.hasOwn(actions, key) ? actions[key] : isFree && walking(key, view, stages);
  if (action) action();
  return !!action;
}

/** The arrows walk the boxes as they would a tree of folders. */
function walking(key: string, view: View, stages: Stage[]): (() => unknown) | undefined {
  const side = view.sides.value.includes(view.selection.value?.side ?? 0) ? (view.selection.value?.side ?? 0) : 0;
  const [{ scene }, tree] = [stages[side], view.trees[side]];
  if (!scene) return undefined;
  const here = boxFor(view, side, scene, view.focusOn(side));
  const entries = scene.boxes.map((box) => box.entry).sort((a, b) => a - b);
  const at = here ? entries.indexOf(here.entry) : -1;
  const go = (entry?: number) => entry && view.reveal({ side, entry }, { replace: true });
  const toggle = () => here && tree.isGroup(here.entry) && view.toggle({ side, entry: here.entry });
  return {
    ArrowDown: () => go(entries[at + 1]),
    ArrowUp: () => go(entries[Math.max(at - 1, 0)]),
    ArrowRight: () => (here?.kind === "group" ? toggle() : go(entries[at + 1])),
    ArrowLeft: () => (here?.kind === "frame" ? toggle() : go(here && tree.data.parents[here.entry])),
    Enter: toggle,
  }[key];
}
