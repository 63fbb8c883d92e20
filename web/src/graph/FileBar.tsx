import { Icon } from "../shell/Icon";
import { isStandalone } from "../shell/standalone";
import {
  chooseModel,
  currentKey,
  currentView,
  failures,
  listing,
  loadListing,
  openFile,
  showsSafety,
  usableFiles,
} from "./files";
import { t } from "./strings";
import { FORGOTTEN, type View } from "./view";

/** The pickers in the page's top bar. */
export function FileBar() {
  const [files, key, view] = [usableFiles.value, currentKey.value, currentView.value];
  const unsafe = listing.value?.files.filter((file) => file.problems.length).length;
  const known = files.some((file) => file.key === key);
  return (
    <>
      {files.length > 0 && (
        <select
          class="field file-picker"
          aria-label={t().file}
          value={key}
          onFocus={() => isStandalone || loadListing().catch(() => {})}
          onChange={(event) => openFile(event.currentTarget.value)}
        >
          {!known && <option value={key}>{key}</option>}
          {files.map((file) => (
            <option key={file.key} value={file.key} title={failures.value[file.key]}>
              {file.key in failures.value ? `${file.title} (${t().broken})` : file.title}
            </option>
          ))}
          {listing.value?.complete === false && <option disabled>{t().tooManyFiles}</option>}
        </select>
      )}
      {view && <PlacePickers view={view} />}
      {!!unsafe && (
        <button
          type="button"
          class="chip warning"
          onClick={() => {
            showsSafety.value = true;
          }}
        >
          <Icon name="warning" size={13} />
          {t().unsafeFiles(unsafe)}
        </button>
      )}
      <span class="spacer" />
      {!isStandalone && (
        <button type="button" class="button" onClick={chooseModel}>
          <Icon name="folder" />
          {t().openFile}
        </button>
      )}
    </>
  );
}

function PlacePickers({ view }: { view: View }) {
  const { place, places = [] } = view.sheet;
  const distinct = (numbers: Iterable<number>) => [...new Set(numbers)].sort((a, b) => a - b);
  const microSteps = isStandalone ? [] : distinct(view.trees[0].microSteps.values());
  const go = (axis: "step" | "rank", value: number) => {
    const fitting = places.filter((other) => other[axis] === value);
    const other = axis === "step" ? "rank" : "step";
    const same = { node: view.state("node") || undefined, nth: view.state("nth"), side: view.state("side") };
    view.goTo(fitting.find((each) => each[other] === place?.[other]) ?? fitting[0], same);
  };
  return (
    <>
      {place &&
        places.length > 1 &&
        (["step", "rank"] as const).map((axis) => (
          <label key={axis} class="picker">
            {t()[axis]}
            <select class="field" value={place[axis]} onChange={(event) => go(axis, Number(event.currentTarget.value))}>
              {distinct(places.map((each) => each[axis])).map((number) => (
                <option key={number}>{number}</option>
              ))}
            </select>
          </label>
        ))}
      {microSteps.length > 1 && (
        <label class="picker">
          {t().microStep}
          <select
            class="field"
            value={view.state("micro") ?? ""}
            onChange={({ currentTarget }) =>
              view.address.change({ ...FORGOTTEN, node: "", micro: currentTarget.value || undefined })
            }
          >
            <option value="">{t().all}</option>
            {microSteps.map((number) => (
              <option key={number}>{number}</option>
            ))}
          </select>
        </label>
      )}
    </>
  );
}
