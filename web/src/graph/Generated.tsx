import "./generated.css";
import { useEffect, useRef, useState } from "preact/hooks";
import { percent, short, toNumber } from "./numbers";
import { t } from "./strings";
import type { Generation } from "./types";
import type { View } from "./view";

const LOWEST_POWER = -8;

/** The two texts, and the divergence of each token. A click on a token leads to the step that computes it. */
export function Generated({ view, generation }: { view: View; generation: Generation }) {
  const { tokens, texts, parting, first_different_token: first } = generation;
  const words = t().generation;
  const [hovered, setHovered] = useState<number>();
  const [picked, setPicked] = useState<number>();
  const root = useRef<HTMLDetailsElement>(null);
  useEffect(() => {
    for (const token of root.current?.querySelectorAll<HTMLElement>("dd .first") ?? []) {
      token.parentElement?.scrollTo(0, token.offsetTop - token.parentElement.clientHeight / 3);
    }
  }, [generation]);

  const show = (index: number) => {
    setPicked(index);
    const { call } = tokens[index];
    if (call == null) return;
    const step = call && index;
    const culprit = view.culprits.value.findIndex(({ culprit }) => culprit.decoding_step === step);
    const entry = view.trees[0].find(step ? `step ${step}` : "prompt");
    if (culprit >= 0) view.showCulprit(culprit);
    else if (entry) view.reveal({ side: 0, entry });
  };
  const told = (index: number) => {
    const { kl, same } = tokens[index];
    return `${words.token(index + 1, short(kl, 2))}${same ? "" : `, ${words.otherChoice(texts?.choices[index])}`}`;
  };
  const pointing = (index: number, marks: (string | false)[]) => ({
    class: [...marks, index === first && "first", index === (hovered ?? picked) && "current"].filter(Boolean).join(" "),
    onClick: () => show(index),
    onPointerEnter: () => setHovered(index),
    onPointerLeave: () => setHovered(undefined),
    onFocus: () => setHovered(index),
    onBlur: () => setHovered(undefined),
  });
  // Once the suspect has left the golden's text, its tokens belong to no step that was compared.
  const row = (label: string, pieces: string[], compared: number) => (
    <>
      <dt>{label}</dt>
      <dd>
        {pieces.slice(0, compared).map((piece, index) => (
          <button key={index} type="button" tabIndex={-1} {...pointing(index, [!tokens[index].same && "changed"])}>
            {piece.replaceAll("\n", "↵")}
          </button>
        ))}
        {pieces.slice(compared).join("").replaceAll("\n", "↵")}
      </dd>
    </>
  );

  const powers = tokens.map(({ kl }) => Math.log10(Math.max(toNumber(kl), 10 ** LOWEST_POWER)));
  const finite = powers.filter(Number.isFinite);
  const high = Math.ceil(Math.max(...finite, -3));
  const low = Math.max(Math.min(Math.floor(Math.min(...finite)) - 1, high - 2), LOWEST_POWER);
  const height = (power: number) => `${Number.isFinite(power) ? (100 * (power - low)) / (high - low) : 100}%`;
  const current = hovered ?? picked;
  const sentences = [
    generation.prompts.length > 1 && words.which(generation.prompt + 1, generation.prompts.length),
    first === null || !parting
      ? words.same(tokens.length)
      : words.part(first, percent(parting.golden_chance), percent(parting.suspect_chance)),
    parting && words.reasons[parting.reason],
  ];
  return (
    <details class="generated" open ref={root} aria-label={words.title}>
      <summary>
        <b>{words.title}</b> {sentences.filter(Boolean).join(" ")}
      </summary>
      <div class="generated-body">
        {texts ? (
          <dl>
            <dt>{words.prompt}</dt>
            <dd class="muted">{texts.prompt.replaceAll("\n", "↵")}</dd>
            {row(first === null ? words.both : words.golden, texts.golden, tokens.length)}
            {first !== null && row(words.suspect, texts.suspect, first + 1)}
          </dl>
        ) : (
          <p class="muted">{words.textsLeftOut}</p>
        )}
        <figure>
          <figcaption>
            {current === undefined ? words.chart : told(current)}
            {current !== undefined && tokens[current].call == null && <span class="muted"> {words.untraced}</span>}
          </figcaption>
          <div class="token-scale muted">
            <span>{short(10 ** high, 1)}</span>
            <span>{short(10 ** low, 1)}</span>
          </div>
          <div class="token-bars">
            {tokens.map(({ same }, index) => (
              <button key={index} type="button" aria-label={told(index)} {...pointing(index, [!same && "changed"])}>
                <i style={{ height: height(powers[index]) }} />
              </button>
            ))}
          </div>
        </figure>
      </div>
    </details>
  );
}
