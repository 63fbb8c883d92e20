import { preference } from "../shell/preferences";
import { t } from "./strings";

export type Direction = "min" | "max" | "unknown";

const wordsIn = (text: string) => new Set(text.split(" "));
const LOWER = wordsIn(
  "loss losses nll error err mse rmse mae mape smape msle rmsle perplexity ppl wer cer eer fid lpips ece brier",
);
const HIGHER = wordsIn("acc accuracy auc auroc auprc f1 bleu rouge iou miou dice recall reward psnr ssim ndcg mrr r2");
/** These are metrics only on their own, unlike an attention map or mixed precision. */
const HIGHER_ALONE = wordsIn("map precision");
const NEUTRAL = wordsIn(
  "train training val valid validation eval test dev metric metrics hparam auto epoch step batch best final total " +
    "mean avg average macro micro score rate top at",
);
/** With these, the figure is not the metric itself, or it is one player's of a game. */
const DOUBTFUL = wordsIn(
  "neg negative minus inverse delta diff change gap drop std var variance grad to g d gen generator disc discriminator " +
    "adv adversarial policy actor critic",
);

/** By the column: what the user has said. */
const choices = preference<Record<string, Direction>>("directions", {});

export function directionOf(tag: string): Direction {
  const chosen = choices.value[`metric.${tag}`];
  return chosen === "min" || chosen === "max" || chosen === "unknown" ? chosen : directionByName(tag);
}

/** The last word that is more than a qualifier says what is measured, as in "dice_loss" and "loss_scale". */
function directionByName(tag: string): Direction {
  const words = (tag.toLowerCase().match(/(?:f1|r2)(?!\d)|\p{L}+/gu) ?? []).filter((word) => !NEUTRAL.has(word));
  const last = words.at(-1) ?? "";
  if (words.some((word) => DOUBTFUL.has(word))) return "unknown";
  if (LOWER.has(last)) return "min";
  const isHigher = HIGHER.has(last) || (HIGHER_ALONE.has(last) && words.length === 1);
  return isHigher && !words.some((word) => LOWER.has(word)) ? "max" : "unknown";
}

/** Undefined unless the values differ and it is known which way is better. */
export function bestOf(tag: string, values: unknown[]): number | undefined {
  const [numbers, direction] = [values.filter((value) => typeof value === "number"), directionOf(tag)];
  return direction === "unknown" || new Set(numbers).size < 2 ? undefined : Math[direction](...numbers);
}

const FACES = { unknown: "?", min: "↓", max: "↑" };
const NEXT = { unknown: "min", min: "max", max: "unknown" } as const;

export function DirectionButton({ tag }: { tag: string }) {
  const direction = directionOf(tag);
  const meaning = t().directions[direction];
  return (
    <button
      type="button"
      class={`chip run-direction ${direction}`}
      title={`${meaning}${t().clickToChange}`}
      aria-label={`${tag}: ${meaning}`}
      onClick={() => (choices.value = { ...choices.value, [`metric.${tag}`]: NEXT[direction] })}
    >
      {FACES[direction]}
    </button>
  );
}
