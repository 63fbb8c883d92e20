import { computed } from "@preact/signals";
import { remembered } from "../../shell/remembered";
import { rows } from "../catalog";
import { chartsOf } from "../charts/tags";
import { differingSettings, isBookkeeping, label, metricsOf, settingsOf } from "../columns";
import { matching, order } from "./query";

/** Columns and axes are those of the runs that pass the filter. */
export const metrics = computed(() => metricsOf(matching.value));
export const settings = computed(() => settingsOf(matching.value));
export const differing = computed(() => differingSettings(matching.value));

/** The user's choices, which overrule the picks below. */
export const columnChoices = remembered<Record<string, boolean>>("runs.columns", {});

export function picked(all: string[], usual: string[]): string[] {
  const isUsual = (column: string) => usual.includes(column) || column === order.value?.column;
  return [...new Set([...usual, ...all])].filter((column) => columnChoices.value[column] ?? isUsual(column));
}

export const listedMetrics = computed(() => {
  const telling = metrics.value.filter((column, index) => !index || !isBookkeeping(label(column)));
  const tags = chartsOf(telling.map(label), matching.value).slice(0, 3).flat();
  return picked(
    metrics.value,
    tags.map((tag) => `metric.${tag}`),
  );
});

export const listedSettings = computed(() => {
  // A run on its own shows what sets it apart from the others.
  const isAlone = matching.value.length === 1;
  const telling = isAlone
    ? differingSettings(rows.value).filter((column) => settings.value.includes(column))
    : differing.value;
  return picked(settings.value, telling.slice(0, 4));
});
