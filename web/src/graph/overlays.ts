import { preference } from "../shell/preferences";
import { bytes, compact, duration, INFINITE, percent, short } from "./numbers";
import { palette } from "./palette";
import { t } from "./strings";
import { CULPRIT, ROOT, type Tree } from "./tree";
import type { Sheet } from "./types";

export interface Range {
  from: number;
  colour: string;
  /** What the file calls it. */
  name?: string;
  hint?: string;
}

export interface Band {
  label: string;
  name?: string;
  colour: string;
  hint?: string;
  dashed?: boolean;
}

export interface GivenOverlay {
  title: string;
  /** By node name or dotted module path. */
  values: Record<string, number>;
  scale?: "linear" | "log";
  domain?: [number, number];
  format?(value: number): string;
}

/** A way to colour the entries. The arrays are by side, and then by entry. */
export interface Overlay {
  key: string;
  title: string;
  /** From the best news to the worst. */
  bands: Band[];
  /** What the user may change, if the bands are ranges of a number. */
  ranges?: Range[];
  /** An entry's own band, or -1. */
  own: Int8Array[];
  /** The same, but a group has that of its worst member. */
  shown: Int8Array[];
  describe(side: number, entry: number): string | undefined;
}

export const KINDS = "kinds";
export const GIVEN = "given";
const HIDDEN = ["status", "expected"];
const FIRST = ["error", "accumulated", "estimated", "precision", "support", "overflow"];
const SUMMED = ["time", "memory", "parameters"];
const ERRORS = ["error", "accumulated", "estimated"];
const FEWEST_FOR_QUARTERS = 8;
const OF_THE_VERDICT = [...ERRORS, "expected", "status"];
const FORMATS: Record<string, (value: number) => string> = { time: duration, memory: bytes, parameters: compact };

/** By overlay. */
export const ownRanges = preference<Record<string, Range[]>>("bands", {});

/** The first is the one to start with. */
export function overlayKeys(trees: Tree[]): string[] {
  const names = [...new Set(trees.flatMap((tree) => Object.keys(tree.data.overlays)))];
  if (names.includes("status") && !names.includes("error")) names.push("error");
  if (names.includes("memory")) return [...new Set(["time", "memory", KINDS, ...names])]; // A profile.
  const targets = names.filter((name) => name.startsWith("support:"));
  const rest = names.filter((name) => ![...FIRST, ...HIDDEN, ...targets].includes(name));
  const first = FIRST.filter((name) => names.includes(name));
  const keys = [...first, ...(targets.length > 1 ? targets : []), KINDS, ...rest];
  // A mask or a steep layer has an overflow level too, and is no reason to paint the whole graph by that.
  const critical = trees[0].data.overlays.overflow?.values.includes(3);
  return keys[0] === "overflow" && !critical ? [KINDS, ...keys.filter((key) => key !== KINDS)] : keys;
}

export function overlayTitle(key: string): string {
  const [kind, name] = [key.split(":", 1)[0], key.slice(key.indexOf(":") + 1)];
  if (kind === "figure") return name;
  if (kind === "support" && key !== kind) return t().supportOn(name);
  return (t().overlays as Record<string, string>)[key] ?? key;
}

/** It stands in for the suspect's column: the user's own metric, or an overlay that the host page gives. */
interface StandIn {
  title: string;
  values: Float64Array;
}

type Colouring = Omit<Overlay, "title">;

export function overlayOf(key: string, sheet: Sheet, trees: Tree[], standIn?: StandIn, given?: GivenOverlay): Overlay {
  const colours = palette();
  let overlay: Colouring;
  if (key === KINDS) overlay = byKind(trees);
  else if (key === "overflow") overlay = byRank(key, trees, t().overflows, colours.overflow, 1);
  else if (key.split(":")[0] === "support") {
    overlay = byRank(key, trees, t().supports, [colours.cool[1], colours.unsure, colours.culprit], 0);
  } else overlay = byRange(key, sheet, trees, standIn, given);
  if (key === "error") addStatus(overlay, trees);
  if (sheet.matched) addUnmatched(overlay, trees);
  return { ...overlay, title: standIn?.title ?? overlayTitle(key) };
}

function byKind(trees: Tree[]): Colouring {
  const none = () => trees.map((tree) => new Int8Array(tree.size).fill(-1));
  return { key: KINDS, bands: [], own: none(), shown: none(), describe: () => undefined };
}

function byRank(key: string, trees: Tree[], labels: string[], colours: string[], lowest: number): Colouring {
  const own = trees.map((tree) => new Int8Array(tree.column(key).map((rank) => (rank >= lowest ? rank - lowest : -1))));
  const shown = trees.map((tree, side) => tree.rollUp(own[side], Math.max));
  const bands = labels.map((label, at) => ({ label, colour: colours[at] }));
  return { key, bands, own, shown, describe: (side, entry) => labels[shown[side][entry]] };
}

/** The golden's entries have the numbers of their partners, unless they have their own. */
export function bothSides(trees: Tree[], suspect: Float64Array, key: string): Float64Array[] {
  const hasOwn = (tree: Tree) => key in tree.data.overlays && key !== "precision" && key !== "status";
  return trees.map((tree, side) =>
    side === 0 ? suspect : hasOwn(tree) ? tree.column(key) : lent(trees, suspect, key),
  );
}

/** Several of the suspect's steps may do the work of one, which then gets the worst of their numbers. */
function lent([suspect, golden]: Tree[], values: Float64Array, key: string): Float64Array {
  const partners = OF_THE_VERDICT.includes(key) ? suspect.compared : suspect.partners;
  const found = new Float64Array(golden.size).fill(Number.NaN);
  const lend = (from: number, to: number) => {
    if (from && to && golden.isReal(to) && !Number.isNaN(values[from]) && !(found[to] >= values[from]))
      found[to] = values[from];
  };
  partners.forEach((partner, entry) => {
    lend(entry, partner);
  });
  golden.partners.forEach((partner, entry) => {
    if (Number.isNaN(found[entry]) && partners[partner] === suspect.partners[partner]) lend(partner, entry);
  });
  return found;
}

function byRange(key: string, sheet: Sheet, trees: Tree[], standIn?: StandIn, given?: GivenOverlay): Colouring {
  const suspect = standIn?.values ?? trees[0].column(key);
  const format = given?.format ?? FORMATS[key] ?? (ERRORS.includes(key) ? percent : (n: number) => short(n, 3));
  const reversed = key === "precision" && sheet.higherIsBetter;
  const own = bothSides(trees, suspect, key);
  const totals = trees.map((tree, side) => {
    if (SUMMED.includes(key)) return summed(tree, own[side]);
    const worst = tree.rollUp(own[side], reversed ? Math.min : Math.max);
    return given ? worst.map((value, entry) => (Number.isNaN(own[side][entry]) ? value : own[side][entry])) : worst;
  });
  const ranges =
    (!given && savedRanges(key)) ||
    (key === "error" ? errorRanges(trees[0]) : usualRanges(key, sheet, totals[0], given));
  // The file's words describe its own index.
  const words = standIn ? { name: undefined, hint: undefined } : {};
  const bands: Band[] = ranges.map((range, at) => ({ ...range, ...words, label: rangeLabel(ranges, at, format) }));
  const broken = key !== "error" && own[0].some((value) => value >= INFINITE);
  const bandOf = (value: number) => {
    if (Number.isNaN(value)) return -1;
    if (broken && value >= INFINITE) return ranges.length;
    let at = ranges.length - 1;
    while (at > 0 && value < ranges[at].from) at--;
    return reversed ? ranges.length - 1 - at : at;
  };
  if (reversed) bands.reverse();
  if (broken) bands.push({ label: percent(INFINITE), colour: given ? palette().culprit : "#7a1f5c" });
  const describe = (side: number, entry: number) => {
    const value = totals[side][entry];
    if (Number.isNaN(value)) return undefined;
    const name = bands[bandOf(value)].name;
    return value >= INFINITE ? percent(value) : name ? `${format(value)}, ${name}` : format(value);
  };
  const [ownBands, shown] = [own, totals].map((sides) => sides.map((values) => new Int8Array(values.map(bandOf))));
  return { key, bands, ranges: given ? undefined : ranges, own: ownBands, shown, describe };
}

/** A module's own time includes its members'. */
function summed(tree: Tree, own: Float64Array): Float64Array {
  const totals = own.slice();
  for (let entry = tree.size - 1; entry > ROOT; entry--) {
    const parent = tree.data.parents[entry];
    if (Number.isNaN(own[parent]) && !Number.isNaN(totals[entry]))
      totals[parent] = (totals[parent] || 0) + totals[entry];
  }
  return totals;
}

function savedRanges(key: string): Range[] | undefined {
  const saved = ownRanges.value[key];
  const isSound = (range: Range) => Number.isFinite(range?.from) && /^#[0-9a-f]{6}$/i.test(range.colour);
  return Array.isArray(saved) && saved.length > 0 && saved.every(isSound) ? saved : undefined;
}

/** In low precision most errors are of one size, so the bands split those that are no fault into quarters. */
function errorRanges(tree: Tree): Range[] {
  const status = tree.column("status");
  const rounding = tree
    .column("error")
    .filter((error, entry) => status[entry] !== CULPRIT && error >= 1e-3 && error < INFINITE)
    .sort();
  const quarters = [0.25, 0.5, 0.75].map((share) =>
    Number(rounding[Math.floor(share * rounding.length)]?.toPrecision(2)),
  );
  const starts = rounding.length < FEWEST_FOR_QUARTERS ? [1e-5, 1e-3, 1e-2] : [1e-3, ...quarters];
  return [0, ...new Set(starts)].map((from, at) => ({ from, colour: palette().cool[at] }));
}

function usualRanges(key: string, sheet: Sheet, values: Float64Array, given?: GivenOverlay): Range[] {
  const { cool, warm } = palette();
  const ranges = (starts: number[], colours: string[]) => starts.map((from, at) => ({ from, colour: colours[at] }));
  if (ERRORS.includes(key)) return ranges([0, 1e-5, 1e-3, 1e-2, 0.1], warm);
  if (key === "precision") return sheet.bands?.length ? sheet.bands : ranges([0, 0.2, 0.4, 0.6, 0.8], warm);
  if (SUMMED.includes(key)) {
    const starts = [0, 0.002, 0.01, 0.05, 0.2].map((share) => Number((share * (values[ROOT] || 1)).toPrecision(1)));
    return ranges([...new Set(starts)], cool);
  }
  const finite = values.filter((value) => Math.abs(value) < INFINITE).sort();
  const [least, high] = given?.domain ?? [finite[0] ?? 0, finite.at(-1) ?? 1];
  const positive = least > 0 ? least : (finite.find((value) => value > 0) ?? 0);
  const logarithmic = positive > 0 && (given?.scale ? given.scale === "log" : least >= 0 && high > 100 * positive);
  const start = (share: number) =>
    logarithmic ? positive * (high / positive) ** share : least + share * (high - least);
  return ranges([...new Set([0, 0.2, 0.4, 0.6, 0.8].map((share) => Number(start(share).toPrecision(2))))], cool);
}

function rangeLabel(ranges: Range[], at: number, format: (value: number) => string): string {
  const [from, to] = [ranges[at].from, ranges[at + 1]?.from];
  if (to === undefined) return `≥ ${format(from)}`;
  return at === 0 ? `< ${format(to)}` : `${format(from)} – ${format(to)}`;
}

/** Only the comparison decides what is a fault, and what it did not compare must not look as if it passed. */
function addStatus(overlay: Colouring, trees: Tree[]): void {
  const colours = palette();
  const { describe } = overlay;
  const [verified, ignored, notCompared, culprit] = t().statuses;
  const ranged = overlay.bands.length;
  overlay.bands = [
    { label: verified, hint: t().verifiedHint, colour: colours.blank },
    ...overlay.bands,
    { label: ignored, colour: colours.blank, dashed: true },
    { label: notCompared, hint: t().notComparedHint, colour: colours.unsure, dashed: true },
    { label: culprit, colour: colours.culprit },
  ];
  bothSides(trees, trees[0].column("status"), "status").forEach((statuses, side) => {
    const own = overlay.own[side];
    statuses.forEach((status, entry) => {
      own[entry] = status > 0 ? ranged + status : status === 0 || own[entry] >= 0 ? own[entry] + 1 : -1;
    });
    overlay.shown[side] = trees[side].rollUp(own, Math.max);
  });
  overlay.describe = (side, entry) => {
    const band = overlay.shown[side][entry];
    const words = band === 0 || band > ranged ? overlay.bands[band].label : undefined;
    return [words, band === ranged + 2 ? undefined : describe(side, entry)].filter(Boolean).join(", ") || undefined;
  };
}

export function isUnmatched(tree: Tree, entry: number): boolean {
  return entry > ROOT && tree.partners[entry] === ROOT && tree.isReal(entry);
}

function addUnmatched(overlay: Colouring, trees: Tree[]): void {
  const worst = overlay.key === "error" ? overlay.bands.length - 1 : undefined;
  const grey = overlay.bands.push({ label: t().unmatched, colour: palette().unmatched }) - 1;
  trees.forEach((tree, side) => {
    const [own, shown] = [overlay.own[side], overlay.shown[side]];
    for (let entry = ROOT + 1; entry < tree.size; entry++) {
      const isNews = shown[entry] === worst || (overlay.key === "overflow" && shown[entry] >= 0);
      if (isUnmatched(tree, entry) && !isNews) own[entry] = shown[entry] = grey;
    }
  });
  // A figure would be against the verdict's partner, which only the panel has room to name.
  const { describe } = overlay;
  overlay.describe = (side, entry) => (overlay.shown[side][entry] === grey ? t().unmatched : describe(side, entry));
}
