import { useState } from "preact/hooks";
import { Swatch } from "../Legend";
import { count } from "../numbers";
import { Name } from "../Prose";
import { t } from "../strings";
import type { Spot, View } from "../view";

const PAGE = 100;

interface Props {
  view: View;
  spots: Spot[];
  /** By default, the selected one is marked. */
  marked?: Spot;
  /** More words, by entry. */
  notes?: Map<number, string>;
}

export function EntryList({ view, spots, notes, marked = view.selection.value }: Props) {
  const [limit, setLimit] = useState(PAGE);
  const overlay = view.overlay.value;
  const mixed = spots.at(-1)?.side !== spots[0]?.side;
  return (
    <ul class="entry-list">
      {spots.slice(0, limit).map(({ side, entry }) => {
        const tree = view.trees[side];
        const band = overlay.bands[overlay.shown[side][entry]];
        const { ops, modules } = tree.data;
        const module = tree.title(entry).replaceAll("/", ".").includes(modules[entry]) ? "" : modules[entry];
        const about = [mixed && t().sides[side], ops[entry], module, notes?.get(entry), overlay.describe(side, entry)];
        return (
          <li key={`${side} ${entry}`}>
            <button
              type="button"
              aria-current={marked?.side === side && marked.entry === entry}
              onClick={() => view.reveal({ side, entry })}
            >
              {band && <Swatch band={band} />}
              <span>
                <b>
                  <Name text={tree.title(entry)} />
                </b>
                <small>{about.filter(Boolean).join(" · ")}</small>
              </span>
            </button>
          </li>
        );
      })}
      {spots.length > limit && (
        <li>
          <button type="button" class="link" onClick={() => setLimit(limit + 5 * PAGE)}>
            {t().more(count(spots.length - limit))}
          </button>
        </li>
      )}
    </ul>
  );
}
