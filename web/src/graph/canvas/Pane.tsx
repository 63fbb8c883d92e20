import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { useLoad } from "../../shell/api";
import { IconButton } from "../../shell/Icon";
import { Empty, Failure, Loading } from "../../shell/States";
import { t } from "../strings";
import type { Box, Scene } from "../types";
import type { View } from "../view";
import { fromMap } from "./minimap";
import { boxFor, styleOf } from "./paint";
import type { Stage } from "./stage";
import { usePointer } from "./usePointer";

interface Props {
  view: View;
  side: number;
  stage: Stage;
  onDrawn(): void;
}

export function Pane({ view, side, stage, onDrawn }: Props) {
  const open = view.opened(side).join(".");
  const micro = view.microStep.value;
  const wanted = `${open} ${micro}`;
  const { data, error, retry } = useLoad(
    async (signal) => ({
      wanted,
      scene: await view.ask<Scene>("scene", { side, open, micro }, signal),
    }),
    [wanted, view.sheet.revision, view.sheet.stamp, view.inferredEnds.value],
  );
  const scene = data?.scene;
  const [hovered, setHovered] = useState<Box>();
  const handlers = usePointer(view, side, stage, setHovered);
  const style = scene && styleOf(view, side, scene);
  const holder = useRef<HTMLDivElement>(null);

  useLayoutEffect(() => {
    const measure = () => {
      stage.camera.resize(holder.current?.clientWidth ?? 0, holder.current?.clientHeight ?? 0);
      stage.draw();
    };
    const observer = new ResizeObserver(measure);
    if (holder.current) observer.observe(holder.current);
    measure();
    return () => observer.disconnect();
  }, []);

  useFollowing(view, side, stage, data?.wanted === wanted ? scene : undefined, micro);

  useLayoutEffect(() => {
    if (!scene || stage.scene !== scene) return;
    stage.style = style;
    stage.draw();
    onDrawn();
  });

  // A canvas hides its contents, so scripts and tests get them here.
  useLayoutEffect(() => {
    const describe = (box: Box) => ({
      ...stage.camera.toScreen(box),
      name: view.trees[side].data.names[box.entry],
      entry: box.entry,
      size: view.trees[side].data.ends[box.entry] - box.entry,
      kind: box.kind,
      title: box.title,
      fill: stage.style?.fillOf(box),
      lit: stage.style?.isLit(box.entry),
      border: stage.style?.focus?.box === box ? stage.style.focus.colour : null,
    });
    Object.assign(stage.canvas ?? {}, {
      boxes: () => stage.scene?.boxes.map(describe) ?? [],
      linkTo: (entry: number) => view.linkTo({ side, entry }),
    });
  });

  const steer = (event: PointerEvent) => {
    if (!scene || !event.buttons) return;
    stage.minimap?.setPointerCapture(event.pointerId);
    stage.camera.centre(...fromMap(scene, event.offsetX, event.offsetY));
  };
  const label = view.trees[side].data.label;
  const tip = useMemo(() => hovered && <Tip view={view} side={side} stage={stage} box={hovered} />, [hovered, view]);
  return (
    <div class="pane" data-side={side} aria-busy={data?.wanted !== wanted && !error}>
      {view.trees.length > 1 && (
        <div class="pane-title" title={label}>
          <b>{t().sides[side]}</b>
          {label && <span>{label.replace(/^.*[/\\](?=[^/\\]+[/\\][^/\\]+$)/, "…/")}</span>}
        </div>
      )}
      <div class="pane-stage" ref={holder}>
        <canvas
          class="scene"
          ref={(element) => {
            stage.canvas = element;
          }}
          tabIndex={0}
          aria-label={t().canvasLabel}
          {...handlers}
        />
        <canvas
          class="minimap"
          ref={(element) => {
            stage.minimap = element;
          }}
          hidden
          title={t().minimap}
          onPointerDown={steer}
          onPointerMove={steer}
        />
        <div class="pane-tools">
          <IconButton icon="plus" label={t().zoomIn} onClick={() => stage.camera.zoom(1.25)} />
          <IconButton icon="minus" label={t().zoomOut} onClick={() => stage.camera.zoom(0.8)} />
          <IconButton icon="fit" label={t().fit} onClick={() => scene && stage.camera.fit(scene)} />
          <IconButton icon="collapse" label={t().closeAll} onClick={() => view.closeAll(side)} />
        </div>
        {tip}
        {error && <Failure error={error} retry={retry} />}
        {!error && !scene && <Loading />}
        {scene?.boxes.length === 0 && <Empty title={t().noNodes} />}
      </div>
    </div>
  );
}

/** Moves the camera when a scene arrives or a node is to be revealed. A group that opens stays under the pointer. */
function useFollowing(view: View, side: number, stage: Stage, scene: Scene | undefined, micro?: number): void {
  const focus = view.focusOn(side);
  const reveals = view.reveals.value;
  const last = useRef({ focus, reveals, micro });
  useLayoutEffect(() => {
    if (!scene) return;
    const [before, { camera }] = [stage.scene, stage];
    stage.scene = scene;
    if (!scene.boxes.length) return;
    const box = boxFor(view, side, scene, focus);
    const was = before?.boxes.find((other) => other.entry === box?.entry);
    const isOtherSize = before?.width !== scene.width || before.height !== scene.height;
    const isAskedFor = last.current.reveals !== reveals;
    const isClickedHere = stage.pointer && view.selection.value?.side === side;
    if (!before || last.current.micro !== micro || (isOtherSize && !was)) {
      const input = view.sheet.ends?.find(([entry]) => view.trees[0].data.kinds[entry] !== "output");
      camera.start(scene, box, boxFor(view, side, scene, input?.[0] ?? 0));
    } else if (box && was) {
      camera.move((was.x + was.width / 2 - box.x - box.width / 2) * camera.scale, (was.y - box.y) * camera.scale);
    }
    if (box && (isAskedFor || (last.current.focus !== focus && !isClickedHere))) camera.show(scene, box);
    last.current = { focus, reveals, micro };
  }, [scene, focus, reveals]);
}

function Tip({ view, side, stage, box }: Omit<Props, "onDrawn"> & { box: Box }) {
  const { x, y, height } = stage.camera.toScreen(box);
  const overlay = view.overlay.value;
  const figure = overlay.describe(side, box.entry);
  const place =
    y + height + 70 < stage.camera.height
      ? { top: `${y + height + 8}px` }
      : { bottom: `${stage.camera.height - y + 8}px` };
  return (
    <div
      class="tip"
      role="tooltip"
      style={{ left: `${Math.max(Math.min(x, stage.camera.width - 280), 8)}px`, ...place }}
    >
      <b>{view.trees[side].title(box.entry)}</b>
      {figure && <span>{`${overlay.title}: ${figure}`}</span>}
    </div>
  );
}
