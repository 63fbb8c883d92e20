import { computed } from "@preact/signals";
import { linkTo, type Route, route } from "../shell/route";
import { NAMES } from "./address";

/** Which runs are meant goes along from screen to screen. The rest of an address is about its own screen. */
const CARRIED = ["search", "only", "sort", "unfolded", "runs", "ranges"];
// As text, so that links are not drawn again when another part of the address changes.
const carried = computed(() =>
  JSON.stringify(Object.fromEntries(CARRIED.map((key) => [key, route.value[key] || undefined]))),
);
const link = (place: Route) => linkTo({ page: "runs", ...JSON.parse(carried.value), ...place });

export const listLink = () => link({});
export const lineageLink = () => link({ view: "lineage" });
export const runLink = (run: string, more: Route = {}) => link({ run, ...more });

/** Another run in the same tab, with the same curves drawn in the same way. */
export function runLinkLike(run: string): string {
  const { tab, find, together, axis, log, bulk } = route.value;
  return link({ run, tab, find, together, axis, log, bulk });
}

/** With no names, it compares the runs that the list shows. */
export const compareLink = (names: string[]) => link({ view: "compare", runs: NAMES.write(names) || undefined });
