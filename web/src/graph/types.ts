/** What the server sends. An entry is a node or a group of one tree, by its number there. */

/** Non-finite numbers come as "nan", "inf" and "-inf". */
export type Figure = number | string;

export interface Column {
  entries: number[];
  values: number[];
}

export interface TreeData {
  label: string;
  names: string[];
  ops: string[];
  modules: string[];
  kinds: string[];
  parents: number[];
  /** Those inside an entry follow it, up to this one. */
  ends: number[];
  sources: number[];
  targets: number[];
  partners: Column;
  /** Where the verdict chose another partner than the file did. */
  compared: Column;
  microSteps: Column;
  overlays: Record<string, Column>;
  opened: number[];
}

/** A list of texts, as its distinct words and the place of each text among them. */
export interface Words {
  words: string[];
  places: number[];
}

type Packed = "ops" | "modules" | "kinds";
type Marks = Pick<TreeData, "partners" | "compared" | "overlays">;

/** Only the marks come if the page has the rest. */
export type SentTree = Marks | (Omit<TreeData, Packed> & Record<Packed, Words>);

export interface Step {
  node: string;
  module: string | null;
  operator: string;
  source: string | null;
  error: Figure;
  expected: Figure;
  precision: string;
  /** How far its rounding alone moves the outputs, by `measure`. */
  harm?: Figure | null;
  measure?: "kl" | "cosine" | "error" | null;
  cause?: { kind: string; text: string } | null;
}

export interface Culprit extends Step {
  stage: string;
  explanation: string;
  golden_node: string | null;
  repeats: string[];
  region: string[];
  step: number | null;
  rank: number | null;
  decoding_step?: number | null;
  file?: string | null;
  pattern?: string | null;
  proof?: { output_error: Figure } | null;
}

export interface Output {
  suspect: string;
  kl?: Figure | null;
  top1?: number | null;
  agreement?: number | null;
  cosine?: number | null;
  worst_part?: Figure | null;
  /** Why it is not fit for use. */
  shortfall?: string | null;
}

export interface Generation {
  first_different_token: number | null;
  kl: Figure;
  top1: number;
  parting: { reason: string; near_tie: boolean; golden_chance: Figure; suspect_chance: Figure } | null;
  /** The one among `prompts` that the rest is about. */
  prompt: number;
  prompts: unknown[];
  /** `call` is the traced call that computes the token. */
  tokens: { kl: Figure; error: Figure; same: boolean; call: number | null }[];
  texts: { prompt: string; golden: string[]; suspect: string[]; choices: string[] } | null;
}

export interface Report {
  generation?: Generation | null;
  holds_values: boolean;
  verdict: "match" | "noise" | "degraded" | "diverged" | "inconclusive";
  headline: string;
  output_error: Figure | null;
  coverage: number;
  culprits: Culprit[];
  contributors: Step[];
  outputs: Output[];
  not_compared: string[];
  notes: string[];
  golden: string;
  suspect: string;
  recorded?: { places: PlaceVerdict[]; stages?: StageRow[]; parts_at?: { step: number; stage: Stage } | null } | null;
  advice?: unknown;
  optimizer?: unknown;
  sweep?: unknown;
  proof?: { complete: boolean; text: string } | null;
}

export interface Place {
  step: number;
  rank: number;
  /** Where each step and rank has a file of its own. */
  file?: string;
}

export const STAGES = ["weights", "data", "forward", "loss", "backward", "gradients", "optimizer"] as const;
export type Stage = (typeof STAGES)[number];

export interface StageCell {
  status: "agrees" | "fault" | "follows" | "not compared";
  error: Figure | null;
}

/** One step of two training runs. */
export type StageRow = { step: number } & Record<Stage, StageCell>;

export interface PlaceVerdict extends Place {
  verdict: Report["verdict"];
  culprits: string[];
}

export interface Sheet {
  trees: SentTree[];
  /** Sheets that share it differ only in their marks. */
  structure: string;
  /** Sheets that share it number their entries alike. */
  numbering: string;
  /** Changes with the file on the disk. */
  stamp?: number | null;
  facts: [string, string][];
  operators: number;
  /** As `summary` counts them: in the main graph, in functions and in subgraphs. */
  tallies?: Partial<Record<"ops" | "function_ops" | "subgraph_ops", [string, number][]>>;
  parameters?: number | null;
  /** The inputs and outputs, each with its type. */
  ends?: [number, string][];
  /** How many operators on constants and shapes are left out. */
  folded?: number;
  /** On the step and rank that are shown. */
  report?: Report;
  /** On all steps and ranks, if there are several. */
  overall?: Report;
  /** The report as the terminal shows it. */
  text?: string;
  /** The verdict is still to be asked for. */
  pending?: boolean;
  /** So are the shapes that are slow to infer. */
  shapesPending?: boolean;
  trouble?: string;
  place?: Place;
  places?: Place[];
  /** Calls are paired one to one, so a call with no partner is news. */
  matched?: boolean;
  manual?: number[];
  bands?: { from: number; colour: string; name: string; hint: string }[];
  higherIsBetter?: boolean;
  lacksTensors?: boolean;
  tips?: Record<string, string>;
  revision?: number;
  editing?: { unsaved: number; places: (Place & { count: number })[]; undoable: boolean; configs: string[] };
}

export interface Rect {
  x: number;
  y: number;
  width: number;
  height: number;
}

export interface Box extends Rect {
  entry: number;
  kind: "call" | "input" | "output" | "constant" | "group" | "frame";
  title: string;
  name: string;
  details: string[];
  tag: string;
  stacked: boolean;
  family: string;
  titleX?: number;
  /** Its place in a stack of boxes that follow each other. */
  first?: boolean;
  last?: boolean;
  oneLine?: boolean;
}

export interface Line {
  source: number;
  target: number;
  points: number[];
  /** If not, it was too long to route, and only its ends are given. */
  whole: boolean;
  data: boolean;
  label: string;
}

export interface Scene {
  width: number;
  height: number;
  /** Frames first, outer ones before inner ones. */
  boxes: Box[];
  lines: Line[];
}

export interface TensorRow {
  names: string[];
  fields: Record<string, string>[];
  neighbours: number[][];
  errors: Record<string, string>;
  kept: boolean;
}

export interface Grid {
  cells: Figure[][];
  rows: number;
  columns: number;
}

export interface Preview {
  statistics: Record<string, Figure>[];
  low?: number;
  high?: number;
  histograms?: number[][];
  first?: Figure[];
  error?: Figure;
  heat?: Grid;
  /** Relative errors, each a power of ten. */
  blocks?: Grid;
  /** All that could give the values away was left out. */
  redacted?: boolean;
  worst?: { index: number[]; suspect: Figure; golden: Figure }[];
}

export interface Details {
  /** Those that the attributes, the stacks and the tensors' columns belong to. */
  sides: number[];
  attributes: Record<string, string>[];
  figures?: [string, string][];
  notes?: string[];
  peers?: { rank: number; node: string; figure: string; way: string }[];
  stacks: string[][];
  tensors: Partial<Record<"inputs" | "weights" | "outputs", TensorRow[]>>;
  look: Preview | null;
}

export interface FileEntry {
  key: string;
  title: string;
  problems: { path: string; code: string }[];
  barred?: boolean;
  uploaded?: boolean;
}

export interface Listing {
  files: FileEntry[];
  trusted: boolean | null;
  complete: boolean;
}
