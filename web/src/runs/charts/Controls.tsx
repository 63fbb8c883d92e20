import type { State } from "../address";
import { SearchField, Segments } from "../parts";
import { axis, chooseAxis, chooseLogScale, fitBulk, logScale, smoothing, zoom } from "./settings";
import { t } from "./strings";
import { tagSearch, together } from "./tags";

export function ChartControls({ searchHint }: { searchHint?: string }) {
  return (
    <div class="runs-toolbar pinned">
      <SearchField
        label={t().findTag}
        hint={searchHint}
        value={tagSearch.value}
        onChange={(text) => (tagSearch.value = text)}
      />
      {tagSearch.value.trim() && <Toggle label={t().together} state={together} hint={t().togetherHint} />}
      <Segments label={t().axis} options={t().axes} value={axis.value} onChange={chooseAxis} />
      <Smoothing />
      <Toggle label={t().allLog} state={logScale} onChange={chooseLogScale} />
      <Toggle label={t().fitBulk} state={fitBulk} hint={t().fitBulkHint} />
      <span class="spacer" />
      <ResetZoom />
      {!zoom.value && <span class="muted">{t().dragToZoom}</span>}
    </div>
  );
}

export function Smoothing() {
  return (
    <label class="runs-slider">
      {t().smoothing}
      <input
        type="range"
        min={0}
        max={1}
        step={0.02}
        value={smoothing.value}
        onInput={(event) => (smoothing.value = event.currentTarget.valueAsNumber)}
      />
    </label>
  );
}

export function ResetZoom() {
  return zoom.value ? (
    <button type="button" class="button" onClick={() => (zoom.value = undefined)}>
      {t().resetZoom}
    </button>
  ) : null;
}

interface ToggleProps {
  label: string;
  hint?: string;
  state: State<boolean>;
  onChange?(isSet: boolean): void;
}

function Toggle({ label, hint, state, onChange = (isSet) => (state.value = isSet) }: ToggleProps) {
  return (
    <button type="button" class="button" title={hint} aria-pressed={state.value} onClick={() => onChange(!state.value)}>
      {label}
    </button>
  );
}
