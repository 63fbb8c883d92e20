import type { Row } from "../catalog";
import { cell, differingSettings, identity, isIdentifier } from "../columns";

export interface Suspect {
  column: string;
  value: unknown;
  /** What the runs without findings have there. */
  others: unknown[];
  /** None of them has this value, or for a number, comes near it. */
  alone: boolean;
}

export interface Apart {
  peer: Row;
  peers: number;
  suspects: Suspect[];
}

/** The settings in which a run departs from those without findings, and the one of them that is most like it. */
export function suspectsOf(row: Row, all: Row[]): Apart | undefined {
  const isComparable = (other: Row) => other.tool === row.tool && other.spark?.tag === row.spark?.tag;
  const isQuiet = (other: Row) => !other.findings.length && !other.problems.length && other.status !== "failed";
  // A run that has only just begun has no findings either.
  const hasLasted = (other: Row) => (other.step ?? 0) >= (row.findings[0]?.step ?? 0);
  const peers = all.filter((other) => other !== row && isQuiet(other) && isComparable(other) && hasLasted(other));
  // Without any settings, nothing tells which run is like this one.
  if (!peers.length || !Object.keys({ ...row.config, ...row.recorded }).length) return undefined;
  const among = [row, ...peers];
  // A run that logged no config may well have had the others' settings.
  const isKnown = (column: string) => Object.keys(column.startsWith("config.") ? row.config : row.recorded).length > 0;
  const columns = differingSettings(among).filter(
    (column) => isKnown(column) && !isIdentifier(column, among) && !/seed/i.test(column),
  );
  const departures = (other: Row) =>
    columns.filter((column) => identity(cell(other, column)) !== identity(cell(row, column)));
  const distances = peers.map((other) => departures(other).length);
  const peer = peers[distances.indexOf(Math.min(...distances))];
  const suspects = departures(peer).map((column) => {
    const value = cell(row, column);
    const others = [...new Map(peers.map((other) => [identity(cell(other, column)), cell(other, column)])).values()];
    return { column, value, others, alone: isAlone(value, others) };
  });
  return { peer, peers: peers.length, suspects: suspects.sort((a, b) => +b.alone - +a.alone) };
}

function isAlone(value: unknown, others: unknown[]): boolean {
  const numbers = others.filter((other) => typeof other === "number");
  if (typeof value === "number" && numbers.length) return value < Math.min(...numbers) || value > Math.max(...numbers);
  return others.every((other) => identity(other) !== identity(value));
}
