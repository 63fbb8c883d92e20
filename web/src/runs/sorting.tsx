import type { ComponentChildren } from "preact";
import type { Spelling, State } from "./address";
import { toNumber } from "./format";

export type Order = { column: string; descending: boolean } | undefined;

export const ORDER: Spelling<Order> = {
  read: (text) => (text ? { column: text.replace(/^-/, ""), descending: text.startsWith("-") } : undefined),
  write: (order) => order && (order.descending ? "-" : "") + order.column,
};

/** What is missing or NaN comes last either way. */
export function sorted<T>(items: T[], order: Order, cell: (item: T, column: string) => unknown): T[] {
  if (!order) return items;
  const keyed = items.map((item) => ({ item, key: toNumber(cell(item, order.column)) ?? cell(item, order.column) }));
  const isMissing = (key: unknown) => key === undefined || key === null || Number.isNaN(key);
  const collator = new Intl.Collator("en", { numeric: true });
  keyed.sort((a, b) => {
    if (isMissing(a.key) || isMissing(b.key)) return +isMissing(a.key) - +isMissing(b.key);
    const areNumbers = typeof a.key === "number" && typeof b.key === "number";
    const sign = areNumbers ? Number(a.key) - Number(b.key) || 0 : collator.compare(`${a.key}`, `${b.key}`);
    return order.descending ? -sign : sign;
  });
  return keyed.map(({ item }) => item);
}

interface Props {
  order: State<Order>;
  column: string;
  text: string;
  kind?: string;
  largestFirst?: boolean;
  children?: ComponentChildren;
}

/** A click sorts by the column, a second turns the order round, and a third ends it. */
export function SortingHeading({ order, column, text, kind, largestFirst = false, children }: Props) {
  const own = order.value?.column === column ? order.value : undefined;
  const sort = () => {
    const isLastTurn = own && own.descending !== largestFirst;
    order.value = isLastTurn ? undefined : { column, descending: own ? !largestFirst : largestFirst };
  };
  return (
    <th class={kind} aria-sort={own && (own.descending ? "descending" : "ascending")}>
      {children}
      <button type="button" title={text} onClick={sort}>
        {text}
      </button>
    </th>
  );
}
