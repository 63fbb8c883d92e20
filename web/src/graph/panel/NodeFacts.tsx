import type { ComponentChildren } from "preact";
import { useMemo } from "preact/hooks";
import { Swatch } from "../Legend";
import { compact, duration, percent, short } from "../numbers";
import { bothSides, isUnmatched, overlayTitle } from "../overlays";
import { Name, Prose } from "../Prose";
import { t } from "../strings";
import { ROOT } from "../tree";
import type { Spot, View } from "../view";
import { Facts } from "./parts";

type Row = readonly [string, ComponentChildren];

const JUDGED = ["error", "expected", "accumulated", "estimated"];
const OF_THE_FILE = ["precision", "overflow", "time", "parameters"];

/** A node's partner and its figures. Where the verdict chose another partner than the file, each has its own list. */
export function NodeFacts({ view, spot: { side, entry } }: { view: View; spot: Spot }) {
  const [tree, overlay, words] = [view.trees[side], view.overlay.value, t()];
  const columns = useMemo(() => {
    const keys = [...JUDGED, ...OF_THE_FILE].filter((key) => view.trees.some(({ data }) => key in data.overlays));
    return new Map(keys.map((key) => [key, bothSides(view.trees, view.trees[0].column(key), key)]));
  }, [view]);
  const formats: Record<string, (value: number) => string | undefined> = {
    precision: (index) => {
      const name = view.sheet.bands?.findLast(({ from }, at) => at === 0 || index >= from)?.name;
      return name ? `${short(index, 3)}, ${name}` : short(index, 3);
    },
    overflow: (level) => words.overflows[level - 1],
    time: duration,
    parameters: compact,
  };
  const isGrey = overlay.describe(side, entry) === words.unmatched;
  const figure = !isGrey && overlay.describe(side, entry);
  const coloured: Row = [
    overlay.title,
    figure && (
      <>
        <Swatch band={overlay.bands[overlay.shown[side][entry]]} /> <Prose text={figure} />
      </>
    ),
  ];
  const figures = (keys: string[]) =>
    keys.map((key): Row => {
      const title = key === "expected" ? words.expectedNoise : overlayTitle(key);
      const value = columns.get(key)?.[side][entry] ?? Number.NaN;
      return [title, (isGrey || title !== overlay.title) && !Number.isNaN(value) && (formats[key] ?? percent)(value)];
    });
  const linkTo = (other: number) =>
    other > ROOT && (
      <button type="button" class="link" onClick={() => view.reveal({ side: 1 - side, entry: other })}>
        <Name text={view.trees[1 - side].title(other)} />
      </button>
    );
  const partner = tree.partners[entry];
  const [suspect] = view.trees;
  const compared = side ? Math.max(suspect.compared.indexOf(entry), ROOT) : suspect.compared[entry];
  const isApart = !!view.sheet.matched && tree.isReal(entry) && compared !== partner;
  const isJudged = JUDGED.includes(overlay.key);
  const module = tree.data.modules[entry];
  const own: Row[] = [
    [words.module, module !== tree.data.names[entry] && module],
    [words.sides[1 - side], linkTo(partner) || (view.sheet.matched && isUnmatched(tree, entry) && words.unmatched)],
  ];
  const judged = [...(isJudged ? [coloured] : []), ...figures(JUDGED)];
  const filed = [...(isJudged ? [] : [coloured]), ...figures(OF_THE_FILE)];
  const known = (rows: Row[]) => rows.filter(([, value]) => value);
  if (!isApart) return <Facts rows={known([...own, ...judged, ...filed])} />;
  return (
    <>
      <Facts rows={known([...own, ...filed])} />
      <div class="match-card other-partner">
        <Facts rows={known([[words.comparedWith, linkTo(compared) || words.unmatched], ...judged])} />
        <p class="muted">{words.otherPartner}</p>
      </div>
    </>
  );
}
