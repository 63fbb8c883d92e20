import type { Column, SentTree, TreeData, Words } from "./types";

export const ROOT = 0;
export const CULPRIT = 3;
/** Before a word of a search, it asks for exactly that operator. */
export const OPERATOR = "op:";

const unpacked = ({ words, places }: Words) => places.map((place) => words[place]);

export class Tree {
  readonly data: TreeData;
  readonly size: number;
  /** ROOT where there is none. */
  readonly partners: Int32Array;
  /** The partners that the verdict's figures are against. */
  readonly compared: Int32Array;
  readonly microSteps: Map<number, number>;
  private readonly columns = new Map<string, Float64Array>();
  private lowered?: string[];
  private loweredOps?: Set<string>;

  /** `before` has the structure, if only marks were sent. */
  constructor(sent: SentTree, before?: Tree) {
    if ("names" in sent) {
      this.data = { ...sent, ops: unpacked(sent.ops), modules: unpacked(sent.modules), kinds: unpacked(sent.kinds) };
    } else {
      this.data = { ...(before as Tree).data, ...sent };
      this.lowered = before?.lowered;
    }
    const { data } = this;
    this.size = data.names.length;
    this.partners = new Int32Array(this.spread(data.partners));
    this.compared = this.partners.slice();
    data.compared.entries.forEach((entry, at) => {
      this.compared[entry] = data.compared.values[at];
    });
    this.microSteps = new Map(data.microSteps.entries.map((entry, at) => [entry, data.microSteps.values[at]]));
  }

  /** One number for each entry, and NaN where there is none. */
  spread(column?: Column): Float64Array {
    const values = new Float64Array(this.size).fill(Number.NaN);
    column?.entries.forEach((entry, at) => {
      values[entry] = column.values[at];
    });
    return values;
  }

  column(name: string): Float64Array {
    const values = this.columns.get(name) ?? this.spread(this.data.overlays[name]);
    this.columns.set(name, values);
    return values;
  }

  has(entry: number): boolean {
    return Number.isInteger(entry) && entry > ROOT && entry < this.size;
  }

  isGroup(entry: number): boolean {
    return this.data.ends[entry] > entry + 1;
  }

  /** Runs and parts are the viewer's own doing, and stand for nothing in the file. */
  isReal(entry: number): boolean {
    return this.data.kinds[entry] !== "run" && this.data.kinds[entry] !== "part";
  }

  holds(group: number, entry: number): boolean {
    return group <= entry && entry < this.data.ends[group];
  }

  /** The groups around an entry, outermost first. */
  ancestors(entry: number): number[] {
    const found: number[] = [];
    for (let at = this.data.parents[entry]; at > ROOT; at = this.data.parents[at]) found.unshift(at);
    return found;
  }

  title(entry: number): string {
    return this.data.names[entry] || this.data.ops[entry];
  }

  microStepOf(entry: number): number | undefined {
    return this.microSteps.get(this.ancestors(entry)[0] ?? entry);
  }

  /** By a node's name, or else by a module's path. Names need not be unique, so a culprit goes first. */
  find(name: string): number | undefined {
    const { names, modules } = this.data;
    const status = this.column("status");
    const blamed = names.findIndex((other, entry) => other === name && status[entry] === CULPRIT);
    const inside = () => modules.findIndex((module) => module.startsWith(`${name}.`));
    const found = [() => blamed, () => names.indexOf(name, 1), () => modules.indexOf(name, 1), inside];
    for (const look of found) {
      const entry = look();
      if (entry > ROOT) return entry;
    }
    return undefined;
  }

  /** The entries that read the same as this title, in order. A link tells them apart by their position here. */
  namesakes(title: string): number[] {
    return [...this.data.names.keys()].filter((entry) => entry > ROOT && this.title(entry) === title);
  }

  /** Marks the entries whose name, operator or module holds every word. An operator's name is no part of another's. */
  search(words: string[]): Uint8Array {
    const { names, ops, modules, kinds } = this.data;
    const own = (entry: number) => (kinds[entry] === "call" ? modules[entry] : "");
    this.lowered ??= names.map((name, entry) => `${name}\n${ops[entry]}\n${own(entry)}`.toLowerCase());
    this.loweredOps ??= new Set([...new Set(ops)].map((op) => op.toLowerCase()));
    const found = new Uint8Array(this.size).fill(1);
    for (const word of words) {
      const op = word.startsWith(OPERATOR) ? word.slice(OPERATOR.length) : undefined;
      const whole = /^\w+$/.test(word) && this.loweredOps.has(word) && new RegExp(`(?<![a-z])${word}(?![a-z])`);
      const fits = (text: string, entry: number) =>
        op === undefined
          ? text.includes(word) && (!whole || whole.test(text))
          : kinds[entry] === "call" && ops[entry].toLowerCase().replaceAll(" ", "_") === op;
      this.lowered.forEach((text, entry) => {
        if (found[entry] && !fits(text, entry)) found[entry] = 0;
      });
    }
    return found;
  }

  /** Marks an entry, and all that feeds it or that it feeds. */
  trace(entry: number, upstream: boolean): Uint8Array {
    const { sources, targets, ends } = this.data;
    const reached = new Uint8Array(this.size).fill(1, entry, ends[entry]);
    const [from, to] = upstream ? [targets, sources] : [sources, targets];
    const onward = new Map<number, number[]>();
    from.forEach((start, edge) => {
      onward.get(start)?.push(to[edge]) ?? onward.set(start, [to[edge]]);
    });
    const pending = Array.from({ length: ends[entry] - entry }, (_, offset) => entry + offset);
    for (const at of pending) {
      for (const next of onward.get(at) ?? []) {
        if (!reached[next]) pending.push(next);
        reached[next] = 1;
      }
    }
    return reached;
  }

  /** Gives each group the value that `join` makes of its own and its members'. */
  rollUp<T extends Float64Array | Int8Array | Uint8Array>(own: T, join: (a: number, b: number) => number): T {
    const values = own.slice() as T;
    const { parents } = this.data;
    for (let entry = this.size - 1; entry > ROOT; entry--) {
      const mine = values[entry];
      const above = values[parents[entry]];
      if (!Number.isNaN(mine)) values[parents[entry]] = Number.isNaN(above) ? mine : join(above, mine);
    }
    return values;
  }
}
