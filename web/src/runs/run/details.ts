import { get, type Loaded, useLoad } from "../../shell/api";
import { idOf, type Numeric, versionOf } from "../catalog";
import type { LineSource, Mark } from "../charts/lines";
import { seriesColor } from "../colors";
import { titleOf } from "../parts";
import { t } from "./strings";

export interface Finding {
  kind: string;
  title: string;
  step: number;
  evidence: string;
  advice: string;
  tag: string | null;
  layer: string | null;
  operator: string | null;
  batch: string | null;
}

export interface Stage {
  name: string;
  role: string;
  parameters: Record<string, unknown>;
  inputs: number[];
}

/** Another tool's has only a path, and perhaps a size. */
export interface Checkpoint {
  path: string;
  bytes?: number;
  number?: number;
  step?: number;
  epoch?: number;
  time?: number;
  metrics?: Record<string, Numeric>;
}

export type Measure = "update_ratio" | "gradient_norm" | "dead" | "saturated";

export interface PlotPlan {
  key: string;
  section: "training" | "optimizer" | "other";
  family: string | null;
  lines: { tag: string; label: string; rank: number | null }[];
}

export interface Details {
  id: string;
  findings: Finding[];
  problems: string[];
  lineage: Record<string, unknown>;
  pipeline: Stage[];
  checkpoints: Checkpoint[];
  plots: PlotPlan[];
  loss: string | null;
  logged: Record<"histogram" | "image" | "text" | "tensor", string[]>;
  has_graph: boolean;
  measures: Measure[];
  profiles: number[];
  missing: string[];
}

export interface RunProps {
  name: string;
  details: Details;
}

export function useDetails(name: string): Loaded<Details> {
  const run = idOf(name);
  const loaded = useLoad((signal) => get<Details>("runs/run", { run }, signal), [run, versionOf([name])]);
  return loaded.data?.id === run ? loaded : { ...loaded, data: undefined };
}

export function plotTitle({ family, lines }: PlotPlan): string {
  const isOneTag = lines.every(({ tag, label }) => label === lines[0].tag && tag === label);
  return isOneTag || !family ? lines[0].tag : t().families[family];
}

export function sourcesOf(run: string, { lines }: Pick<PlotPlan, "lines">): LineSource[] {
  return lines.map(({ tag, label, rank }, index) => {
    return { run, tag, rank, label: rank === null ? label : `${label} · rank ${rank}`, color: seriesColor(index) };
  });
}

export const showsTag = (plot: PlotPlan, tag: string | null | undefined) => plot.lines.some((line) => line.tag === tag);

export function marksOf(run: string, findings: Finding[]): Mark[] {
  return findings.map((finding) => ({ run, step: finding.step, kind: "finding", label: titleOf(finding) }));
}

export function startsLogarithmic(plot: PlotPlan, findings: Finding[]): boolean {
  const blowsUp = findings.some(({ kind }) => /divergence|exploding/.test(kind));
  const mayBlowUp = plot.family === "loss" || /grad.*norm/i.test(plot.lines[0].tag);
  return plot.family === "update_ratio" || plot.family === "gradient_norm" || (blowsUp && mayBlowUp);
}
