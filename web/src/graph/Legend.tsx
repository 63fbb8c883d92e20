import { useMemo, useState } from "preact/hooks";
import { IconButton } from "../shell/Icon";
import { BandEditor } from "./BandEditor";
import { count } from "./numbers";
import { type Band, GIVEN, KINDS, overlayTitle } from "./overlays";
import { palette } from "./palette";
import { t } from "./strings";
import type { View } from "./view";

export function Swatch({ band }: { band?: Pick<Band, "colour" | "dashed"> }) {
  return <span class="swatch" style={{ background: band?.colour, borderStyle: band?.dashed ? "dashed" : undefined }} />;
}

/** Each band is also a filter. */
export function Legend({ view }: { view: View }) {
  const [editing, setEditing] = useState(false);
  const [overlay, chosen] = [view.overlay.value, view.bandFilter.value];
  const counts = useMemo(() => {
    const found = overlay.bands.map(() => 0);
    overlay.own.forEach((bands, side) => {
      const { partners } = view.trees[side];
      bands.forEach((band, entry) => {
        if (band >= 0 && (!side || !partners[entry] || overlay.key === "overflow")) found[band]++;
      });
    });
    return found;
  }, [overlay]);
  const toggle = (band: number) => {
    const bands = chosen.includes(band) ? chosen.filter((other) => other !== band) : [...chosen, band];
    view.address.change({ only: bands.join(".") || undefined });
  };
  return (
    <div class="legend">
      <select
        class="field"
        aria-label={t().colourBy}
        title={t().colourBy}
        value={overlay.key}
        onChange={(event) => view.address.change({ colour: event.currentTarget.value, only: undefined })}
      >
        {view.overlayKeys.value.map((key) => (
          <option key={key} value={key}>
            {key === overlay.key ? overlay.title : key === GIVEN ? view.given.value?.title : overlayTitle(key)}
          </option>
        ))}
      </select>
      <div class="bands">
        {overlay.key === KINDS &&
          Object.entries(t().families).map(([family, label]) => (
            <span key={family} class="band">
              <Swatch band={{ colour: palette().families[family] }} />
              {label}
            </span>
          ))}
        {overlay.bands.map(
          (band, at) =>
            (counts[at] > 0 || overlay.key !== "error") && (
              <button
                key={band.label}
                type="button"
                class="band"
                title={band.hint ?? t().filterBy}
                aria-pressed={chosen.includes(at)}
                onClick={() => toggle(at)}
              >
                <Swatch band={band} />
                {band.name && <b>{band.name}</b>} {band.label} <span class="muted">{count(counts[at])}</span>
              </button>
            ),
        )}
      </div>
      {overlay.ranges && <IconButton icon="sliders" label={t().editBands} onClick={() => setEditing(true)} />}
      {editing && <BandEditor view={view} onClose={() => setEditing(false)} />}
    </div>
  );
}
