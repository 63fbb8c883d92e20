import { addressed } from "../address";
import type { Row } from "../catalog";
import { cell } from "../columns";
import { shown } from "../format";

/** The lowest and highest number to keep, if any, and then the other values to keep, as they are shown.
 * These are values and not places on an axis, since an axis is scaled anew when a run comes or changes. */
export type Range = (number | string)[];
type Ranges = Record<string, Range | undefined>;

const isRange = (range: unknown) => Array.isArray(range) && range.every((end) => /number|string/.test(typeof end));

/** By column. */
export const ranges = addressed<Ranges>("ranges", {
  read(text = "{}") {
    try {
      return Object.fromEntries(Object.entries(JSON.parse(text) as Ranges).filter(([, range]) => isRange(range)));
    } catch {
      return {};
    }
  },
  write: (all) => JSON.stringify(all),
});

export function isInRange(row: Row, column: string): boolean {
  const [range, value] = [ranges.value[column], cell(row, column)];
  if (!range) return true;
  const [low, high] = range.filter((end) => typeof end === "number");
  return typeof value === "number" ? value >= low && value <= high : range.includes(shown(value));
}
