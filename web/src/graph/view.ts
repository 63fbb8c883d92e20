import { computed, type ReadonlySignal, signal } from "@preact/signals";
import { ApiError, get, type Params } from "../shell/api";
import { remembered } from "../shell/remembered";
import type { Route } from "../shell/route";
import { isStandalone } from "../shell/standalone";
import { INFINITE } from "./numbers";
import { GIVEN, type GivenOverlay, overlayKeys, overlayOf } from "./overlays";
import { t } from "./strings";
import { ROOT, Tree } from "./tree";
import type { Column, Culprit, Place, Sheet } from "./types";

/** Where the state of a view lives: in the page's URL, or in memory for a graph inside another page. */
export interface Address {
  state: ReadonlySignal<Route>;
  change(changes: Route, options?: { replace?: boolean }): void;
}

export interface Spot {
  side: number;
  entry: number;
}

export interface Metric extends Column {
  statistics: string;
}

const CONFLICT = 409;
const OPEN_KEYS = ["open", "open2"];
/** What refers to the entries of one sheet, and so must go when another is shown. */
export const FORGOTTEN: Route = Object.fromEntries(
  [...OPEN_KEYS, "numbering", "node", "nth", "side", "trace", "micro"].map((key) => [key, undefined]),
);

/** Opening or closing a group does the same to its partner. */
export const together = remembered("together", true);

const narrowness = matchMedia("(max-width: 700px)");
/** There is room for one side only. styles/phone.css has the same width. */
const isNarrow = signal(narrowness.matches);
narrowness.addEventListener("change", ({ matches }) => {
  isNarrow.value = matches;
});

const numbers = (text = "") => text.split(".").filter(Boolean).map(Number);

/** One sheet on screen: what is open, selected, coloured and filtered. */
export class View {
  readonly trees: Tree[];
  readonly params: Params;
  readonly given = signal<GivenOverlay | undefined>(undefined);
  /** The user's own precision metric. */
  readonly metric = signal<Metric | undefined>(undefined);
  /** Rises whenever the selection should be brought into sight. */
  readonly reveals = signal(0);
  /** The inputs and outputs again, once the shapes that are slow to infer are known. */
  readonly inferredEnds = signal<Sheet["ends"]>(undefined);
  /** The file is no longer the one that is shown. */
  readonly outdated = signal(false);
  private readonly pieces = new Map<string, ReadonlySignal<string | undefined>>();

  constructor(
    readonly sheet: Sheet,
    readonly file: string,
    readonly address: Address,
    readonly reload: () => void,
    before?: View,
  ) {
    this.trees = sheet.trees.map((sent, side) => new Tree(sent, before?.trees[side]));
    const { place, numbering } = sheet;
    this.params = { file, step: place?.step, rank: place?.rank, constants: address.state.peek().constants, numbering };
  }

  /** Asks the server about this sheet. */
  async ask<T>(what: string, params: Params, stop?: AbortSignal): Promise<T> {
    try {
      return await get<T>(`graphs/${what}`, { ...this.params, ...params }, stop);
    } catch (error) {
      if (!(error instanceof ApiError) || error.status !== CONFLICT) throw error;
      this.outdated.value = true;
      throw new Error(t().changedOnDisk);
    }
  }

  /** Reading one key this way depends on that key alone. */
  state(key: string): string | undefined {
    const piece = this.pieces.get(key) ?? computed(() => this.address.state.value[key]);
    this.pieces.set(key, piece);
    return piece.value;
  }

  readonly sides = computed(() =>
    this.trees[1] && (this.state("alone") ?? `${+isNarrow.value}`) === "0" ? [0, 1] : [0],
  );

  readonly microStep = computed(() => (this.state("micro") === undefined ? undefined : Number(this.state("micro"))));

  /** Each culprit, with its entry if it shows in this step and rank. */
  readonly culprits = computed(() =>
    (this.sheet.report?.culprits ?? []).map((culprit) => {
      const { place } = this.sheet;
      const here = !place || culprit.step === null || (culprit.step === place.step && culprit.rank === place.rank);
      // A node that an optimizer made is not in the graph as it was written, but its module is.
      const find = (name: string | null) => (here && name ? this.trees[0].find(name) : undefined);
      return { culprit, entry: find(culprit.node) ?? find(culprit.golden_node) ?? find(culprit.module) };
    }),
  );

  /** Those that show only in other steps and ranks. */
  readonly culpritsElsewhere = computed(() => {
    const here = new Set(this.sheet.report?.culprits.flatMap(({ node, repeats }) => [node, ...repeats]));
    return this.sheet.overall?.culprits.filter(({ node }) => !here.has(node)) ?? [];
  });

  /** Until the user picks something, that is the node that the link names, or the first culprit. */
  readonly selection = computed((): Spot | undefined => {
    const [named, nth] = [this.state("node"), this.state("nth")];
    const side = this.state("side") === "1" && this.trees[1] ? 1 : 0;
    const first = () => this.culprits.value.find(({ entry }) => entry)?.entry;
    const tree = this.trees[side];
    const byName = (name: string) => (nth === undefined ? tree.find(name) : tree.namesakes(name)[Number(nth) - 1]);
    const entry = named === undefined ? first() : named && byName(named);
    return entry ? { side, entry } : undefined;
  });

  readonly overlayKeys = computed(() => [...(this.given.value ? [GIVEN] : []), ...overlayKeys(this.trees)]);

  readonly overlay = computed(() => {
    const keys = this.overlayKeys.value;
    const key = keys.find((known) => known === this.state("colour")) ?? keys[0];
    const [given, metric] = [key === GIVEN && this.given.value, key === "precision" && this.metric.value];
    if (given)
      return overlayOf(key, this.sheet, this.trees, { title: given.title, values: this.byName(given.values) }, given);
    const own = metric ? { title: t().ownMetric(metric.statistics), values: this.trees[0].spread(metric) } : undefined;
    return overlayOf(key, this.sheet, this.trees, own);
  });

  readonly bandFilter = computed(() => numbers(this.state("only")));

  /** What the search and the filter leave, or undefined if neither is in use. */
  readonly results = computed((): Spot[] | undefined => {
    const words = (this.state("find") ?? "").toLowerCase().split(/\s+/).filter(Boolean);
    const bands = this.bandFilter.value;
    if (!words.length && !bands.length) return undefined;
    const found: Spot[] = [];
    for (const side of this.sides.value) {
      const tree = this.trees[side];
      const named = tree.search(words);
      const own = bands.length ? this.overlay.value.own[side] : undefined;
      // The golden's colours are mostly borrowed, and would list each pair twice.
      const repeats = (entry: number) => side && own && tree.partners[entry] && this.overlay.value.key !== "overflow";
      for (let entry = ROOT + 1; entry < tree.size; entry++) {
        if (tree.data.parents[entry] === ROOT && this.isOtherMicroStep(tree, entry)) entry = tree.data.ends[entry] - 1;
        else if (named[entry] && (!own || bands.includes(own[entry])) && !repeats(entry)) found.push({ side, entry });
      }
    }
    return found;
  });

  /** By side, the entries that stay bright while a trace, a search or a filter dims the rest. */
  readonly lit = computed((): (Uint8Array | undefined)[] => {
    const [way, results] = [this.state("trace"), this.results.value];
    return this.trees.map((tree, side) => {
      const start = way && this.focusOn(side);
      if (start) return tree.rollUp(tree.trace(start, way === "up"), Math.max);
      if (!results) return undefined;
      const marks = new Uint8Array(tree.size);
      for (const spot of results) marks[spot.side === side ? spot.entry : this.partnerOf(spot)] = 1;
      return tree.rollUp(marks, Math.max);
    });
  });

  partnerOf({ side, entry }: Spot): number {
    return this.trees[side].partners[entry];
  }

  /** The selected entry if it is on this side, or else its partner; ROOT for neither. */
  focusOn(side: number): number {
    const spot = this.selection.value;
    return !spot ? ROOT : spot.side === side ? spot.entry : this.partnerOf(spot);
  }

  culpritAt(entry: number): Culprit | undefined {
    const name = this.trees[0].data.names[entry];
    const all = this.culprits.value;
    const elsewhere = () => all.find(({ culprit }) => name && [...culprit.repeats, ...culprit.region].includes(name));
    return (all.find((found) => found.entry === entry) ?? elsewhere())?.culprit;
  }

  opened(side: number): number[] {
    const listed = this.state(OPEN_KEYS[side]);
    // Groups are listed by their numbers, which stand for others once the file has changed.
    if (listed !== undefined && this.state("numbering") === this.sheet.numbering) return numbers(listed);
    const focus = this.focusOn(side);
    const usual = this.sheet.report && focus ? [] : this.trees[side].data.opened;
    return focus ? this.withOpen(side, usual, this.trees[side].ancestors(focus)) : this.withOpen(side, [], usual);
  }

  select(spot: Spot | undefined, more: Route = {}, options = {}): void {
    // From here on the address says it all, and a verdict that comes late moves nothing.
    const open = this.trees.map((_, side) => [OPEN_KEYS[side], this.opened(side).join(".")]);
    const place = this.sheet.place && { step: `${this.sheet.place.step}`, rank: `${this.sheet.place.rank}` };
    const { numbering } = this.sheet;
    this.address.change({ ...place, ...this.linkTo(spot), numbering, ...Object.fromEntries(open), ...more }, options);
  }

  /** By name, so that it leads to the same node in another step, or after the file has changed. */
  linkTo(spot: Spot | undefined): Route {
    if (!spot) return { node: "", nth: undefined, side: undefined };
    const tree = this.trees[spot.side];
    const node = tree.title(spot.entry);
    const nth = tree.find(node) === spot.entry ? undefined : `${tree.namesakes(node).indexOf(spot.entry) + 1}`;
    return { node, nth, side: spot.side ? "1" : undefined };
  }

  /** Select an entry, and open the way to it and to its partner. */
  reveal(spot: Spot, options = {}): void {
    const changes: Route = spot.side && this.sides.value.length < 2 ? { alone: "0" } : {};
    this.trees.forEach((tree, side) => {
      const entry = side === spot.side ? spot.entry : this.partnerOf(spot);
      if (!entry) return;
      changes[OPEN_KEYS[side]] = this.withOpen(side, this.opened(side), tree.ancestors(entry)).join(".");
      if (this.isOtherMicroStep(tree, tree.ancestors(entry)[0] ?? entry)) changes.micro = undefined;
    });
    this.select(spot, changes, options);
    this.reveals.value++;
  }

  toggle(spot: Spot): void {
    const opens = !this.opened(spot.side).includes(spot.entry);
    const changes: Route = {};
    this.trees.forEach((tree, side) => {
      const entry = side === spot.side ? spot.entry : together.value ? this.partnerOf(spot) : ROOT;
      if (!entry || !tree.isGroup(entry)) return;
      const around = tree.ancestors(entry);
      const kept = isStandalone ? around : this.opened(side).filter((other) => other !== entry);
      changes[OPEN_KEYS[side]] = (opens ? this.withOpen(side, kept, [...around, entry]) : kept).join(".");
    });
    this.select(spot, changes);
  }

  toggleTrace(way: "up" | "down"): void {
    this.address.change({ trace: this.state("trace") === way ? undefined : way });
  }

  closeAll(side: number): void {
    this.select(this.selection.value, { [OPEN_KEYS[side]]: "" });
  }

  /** Go to the next or the previous of the results or, with no search, of the culprits. */
  step(direction: 1 | -1): void {
    const spot = this.selection.value;
    const results = this.results.value;
    const all = results ?? this.culprits.value.map(({ entry }) => ({ side: 0, entry }));
    if (!all.length) return;
    const at = all.findIndex((other) => other.side === spot?.side && other.entry === spot.entry);
    const next = at < 0 && direction < 0 ? all.length - 1 : (at + direction + all.length) % all.length;
    if (results) this.reveal(results[next]);
    else this.showCulprit(next);
  }

  showCulprit(index: number): void {
    const { culprit, entry } = this.culprits.value[index];
    if (entry) this.reveal({ side: 0, entry });
    else this.goToCulprit(culprit);
  }

  goToCulprit({ step, rank, node, operator, stage }: Culprit): void {
    // A stage of a training step, such as the update, is no node.
    if (step !== null && rank !== null) this.goTo({ step, rank }, operator === stage ? {} : { node });
  }

  canGoTo({ step, rank }: Place): boolean {
    return this.sheet.places?.some((known) => known.step === step && known.rank === rank) ?? false;
  }

  goTo(place: Place, more: Route = {}): void {
    const known = this.sheet.places?.find(({ step, rank }) => step === place.step && rank === place.rank);
    if (!known) return;
    const where = { file: known.file ?? this.file, step: `${place.step}`, rank: `${place.rank}` };
    this.address.change({ ...FORGOTTEN, ...where, ...more });
  }

  /** A file with no server behind it holds only the scenes in which one chain of groups is open. */
  private withOpen(side: number, opened: number[], more: number[]): number[] {
    const isEnough = more.every((entry) => opened.includes(entry));
    const all = isStandalone && !isEnough ? more : [...opened, ...more];
    return [...new Set(all)].filter((entry) => this.trees[side].has(entry)).sort((a, b) => a - b);
  }

  private isOtherMicroStep(tree: Tree, entry: number): boolean {
    const wanted = this.microStep.value;
    return wanted !== undefined && (tree.microSteps.get(entry) ?? wanted) !== wanted;
  }

  private byName(values: Record<string, number>): Float64Array {
    const { names, modules } = this.trees[0].data;
    return Float64Array.from(names, (name, entry) => {
      const key = [name, modules[entry]].find((known) => known && Object.hasOwn(values, known));
      return key === undefined ? Number.NaN : Number.isFinite(values[key]) ? values[key] : INFINITE;
    });
  }
}
