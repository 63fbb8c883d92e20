"""Times `diff --generate 32` on healthy builds of SmolLM2, beside the time that both sides take to generate alone.

    python benchmarks/generation.py [--model NAME] [--repeats N] [--only WORD]

The PyTorch models are loaded before the clock starts. The exit status is 1 if the target is missed.
"""

from __future__ import annotations

import argparse
import functools
import sys
import time
from collections.abc import Callable, Iterator

import torch
import transformers
from measuring import print_table

import layerglass

TARGET, TOKENS, PROMPT = 3, 32, "Why is the sky blue?"


def best(function: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def cases(name: str, repeats: int, only: str) -> Iterator[tuple[str, str, str, bool]]:
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt"))
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, name)
    golden = load(dtype=torch.float32)

    def generate(model: transformers.PreTrainedModel, count: int = TOKENS) -> object:
        return model.generate(**inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count)

    for dtype, verdict in (("float32", "match"), ("bfloat16", "noise")):
        if only not in dtype:
            continue
        suspect = load(dtype=getattr(torch, dtype))
        generate(golden, 2), generate(suspect, 2)
        own = sum(best(functools.partial(generate, model), repeats) for model in (golden, suspect))
        compare = functools.partial(layerglass.diff, golden, suspect, inputs, generate=TOKENS)
        verdicts = []
        seconds = best(lambda compare=compare, verdicts=verdicts: verdicts.append(compare().verdict), repeats)
        result = f"`{verdicts[0]}` in {seconds:.1f} s, {seconds / own:.1f} times the {own:.1f} s of their own"
        is_met = seconds <= TARGET * own and set(verdicts) == {verdict}
        yield f"{TOKENS} tokens, float32 against {dtype}", result, f"{TARGET} times", is_met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose dtype holds this word")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sys.exit(print_table(cases(options.model, options.repeats, options.only)))
