import type { ComponentChildren } from "preact";
import { useRef, useState } from "preact/hooks";
import { apiUrl, get, useLoad } from "../../shell/api";
import { useAddressed, WHOLE } from "../address";
import { idOf, versionOf } from "../catalog";
import { number } from "../format";
import { StepSlider } from "../parts";
import { useWhileSeen } from "../sizing";
import type { RunProps } from "./details";
import { Gallery } from "./Gallery";
import { t } from "./strings";

export interface Entry {
  run: string;
  tag: string;
  /** Among the tag's entries, in the order in which they were logged. */
  position: number;
}

interface SteppedProps {
  run: string;
  tag: string;
  kind: "image" | "text" | "tensor";
  children(entry: Entry, step: number): ComponentChildren;
}

/** One tag's entries, one at a time. */
export function Stepped({ run: name, tag, kind, children }: SteppedProps) {
  const card = useRef<HTMLElement>(null);
  const run = idOf(name);
  const version = useWhileSeen(card, versionOf([name]));
  const [wanted, setWanted] = useAddressed(`at.${tag}`, WHOLE);
  const { data: steps, error } = useLoad(
    async (signal) => (version ? get<number[]>("runs/steps", { run, tag, kind }, signal) : undefined),
    [run, tag, version],
  );
  const position = Math.min(wanted ?? Number.POSITIVE_INFINITY, (steps?.length ?? 0) - 1);
  const step = steps?.[position];
  const repeats = steps?.flatMap((each, at) => (each === step ? [at] : [])) ?? [];
  return (
    <figure ref={card} class="run-card run-entry" aria-label={tag}>
      <header>
        <h3 title={tag}>{tag}</h3>
        {repeats.length > 1 && <span class="chip">{t().repeat(repeats.indexOf(position) + 1, repeats.length)}</span>}
      </header>
      {steps && <StepSlider steps={steps} position={wanted} onChange={setWanted} />}
      {error && <p class="run-hint">{error.message}</p>}
      {step !== undefined && children({ run, tag, position }, step)}
    </figure>
  );
}

export function Images(run: RunProps) {
  const card = (tag: string) => (
    <Stepped key={tag} run={run.name} tag={tag} kind="image">
      {(entry, step) => <Picture {...entry} step={step} />}
    </Stepped>
  );
  return <Gallery {...run} kind="image" card={card} />;
}

function Picture({ step, ...entry }: Entry & { step: number }) {
  const url = apiUrl("runs/image", { ...entry });
  const [loaded, setLoaded] = useState<{ naturalWidth: number; naturalHeight: number }>();
  const [broken, setBroken] = useState<string>();
  if (broken === url) return <p class="run-hint">{t().brokenImage}</p>;
  const note = ({ naturalWidth, naturalHeight }: HTMLImageElement) => setLoaded({ naturalWidth, naturalHeight });
  return (
    <>
      <a class="run-picture" href={url} target="_blank" rel="noreferrer">
        <img
          src={url}
          alt={`${entry.tag}, ${t().atStep(number(step))}`}
          class={loaded && loaded.naturalWidth < 400 ? "coarse" : undefined}
          onLoad={(event) => note(event.currentTarget)}
          onError={() => setBroken(url)}
        />
      </a>
      <figcaption class="chart-legend">{loaded && `${loaded.naturalWidth} × ${loaded.naturalHeight}`}</figcaption>
    </>
  );
}

export function Texts(run: RunProps) {
  const card = (tag: string) => (
    <Stepped key={tag} run={run.name} tag={tag} kind="text">
      {(entry) => <Text {...entry} />}
    </Stepped>
  );
  return <Gallery {...run} kind="text" card={card} />;
}

function Text(entry: Entry) {
  const { data, error } = useLoad(
    (signal) => get<{ text: string; cut: number }>("runs/text", { ...entry }, signal),
    [entry.position],
  );
  return (
    <>
      <pre class="run-text">{error?.message ?? data?.text}</pre>
      {!!data?.cut && <p class="run-hint">{t().cutText(number(data.cut))}</p>}
    </>
  );
}
