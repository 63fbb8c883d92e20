import { computed, signal } from "@preact/signals";
import { remembered } from "../../shell/remembered";
import { navigate, route } from "../../shell/route";
import { addressed, FLAG, oneOf, SPAN } from "../address";

export type Axis = "step" | "epoch" | "time";
export type Span = [number, number];

/** All charts on a screen share these, which is what links their zoom and their cursor. */
export const zoom = addressed("zoom", SPAN);
export const cursor = signal<number | undefined>(undefined);
export const smoothing = remembered("runs.smoothing", 0);
export const logScale = addressed("log", FLAG);
export const fitBulk = addressed("bulk", FLAG);
/** The run or line that the pointer is on, anywhere on the page. */
export const emphasis = signal<string | undefined>(undefined);

/** Only the screens that can choose the axis go by another than the step. */
export const axis = computed<Axis>(() => {
  const { run, view, tab } = route.value;
  const canChoose = run === undefined ? view === "compare" : tab === "plots";
  return canChoose ? oneOf("step", "epoch", "time").read(route.value.axis) : "step";
});

/** It is for all charts, so it ends the choices for single ones. */
export function chooseLogScale(isWanted: boolean): void {
  const own = Object.keys(route.peek()).filter((key) => key.startsWith("log."));
  navigate(Object.fromEntries(own.map((key) => [key, undefined])), { replace: true });
  logScale.value = isWanted;
}

export function chooseAxis(chosen: Axis): void {
  navigate({ axis: chosen === "step" ? undefined : chosen, zoom: undefined }, { replace: true });
}
