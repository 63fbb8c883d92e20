import { useState } from "preact/hooks";
import { Dialog } from "../shell/Dialog";
import { IconButton } from "../shell/Icon";
import { preference } from "../shell/preferences";
import { STATISTICS } from "./numbers";
import { overlayTitle, ownRanges } from "./overlays";
import { t } from "./strings";
import type { View } from "./view";

const MOST_BANDS = 12;

/** Those that make the user's own precision metric. With none, the file's index is shown. */
export const ownStatistics = preference<string[]>("statistics", []);

export function BandEditor({ view, onClose }: { view: View; onClose(): void }) {
  const { key, ranges = [] } = view.overlay.value;
  const [rows, setRows] = useState(() => ranges.map(({ from, colour }, id) => ({ id, from: `${from}`, colour })));
  const [statistics, setStatistics] = useState(ownStatistics.value);
  const starts = rows.map((row) => (row.from.trim() ? Number(row.from) : Number.NaN));
  const isSound = starts.every(Number.isFinite) && new Set(starts).size === rows.length;
  const change = (id: number, changes: object) =>
    setRows(rows.map((row) => (row.id === id ? { ...row, ...changes } : row)));
  const finish = (keep: boolean) => {
    const { [key]: _, ...others } = ownRanges.value;
    const mine = rows.map(({ colour }, at) => ({ from: starts[at], colour })).sort((a, b) => a.from - b.from);
    const isSame = JSON.stringify(mine) === JSON.stringify(ranges.map(({ from, colour }) => ({ from, colour })));
    if (!keep || !isSame) ownRanges.value = keep ? { ...others, [key]: mine } : others;
    if (key === "precision") ownStatistics.value = keep ? statistics : [];
    view.address.change({ only: undefined }, { replace: true });
    onClose();
  };
  return (
    <Dialog title={`${t().editBands}: ${overlayTitle(key)}`} onClose={onClose}>
      {key === "precision" && view.sheet.editing && !view.sheet.higherIsBetter && (
        <fieldset class="choices">
          <legend>{t().metricHint}</legend>
          {STATISTICS.map((name) => (
            <label key={name}>
              <input
                type="checkbox"
                checked={statistics.includes(name)}
                onChange={() =>
                  setStatistics(STATISTICS.filter((each) => statistics.includes(each) !== (each === name)))
                }
              />
              {name}
            </label>
          ))}
        </fieldset>
      )}
      <p class="muted">{t().bandsHint}</p>
      {rows.map(({ id, from, colour }) => (
        <div key={id} class="band-row">
          <input
            type="color"
            aria-label={t().bandColour}
            value={colour}
            onInput={(event) => change(id, { colour: event.currentTarget.value })}
          />
          <label>
            {t().bandFrom}
            <input
              class="field"
              inputMode="decimal"
              value={from}
              onInput={(event) => change(id, { from: event.currentTarget.value })}
            />
          </label>
          <IconButton
            icon="close"
            label={t().removeBand}
            disabled={rows.length < 2}
            onClick={() => setRows(rows.filter((row) => row.id !== id))}
          />
        </div>
      ))}
      {!isSound && <p class="problem">{t().badBands}</p>}
      <footer class="actions">
        <button
          type="button"
          class="button"
          disabled={rows.length >= MOST_BANDS}
          onClick={() =>
            setRows([...rows, { id: Math.max(...rows.map((row) => row.id)) + 1, from: "", colour: "#cc79a7" }])
          }
        >
          {t().addBand}
        </button>
        <span class="spacer" />
        <button type="button" class="button" onClick={() => finish(false)}>
          {t().reset}
        </button>
        <button type="button" class="button primary" disabled={!isSound} onClick={() => finish(true)}>
          {t().apply}
        </button>
      </footer>
    </Dialog>
  );
}
