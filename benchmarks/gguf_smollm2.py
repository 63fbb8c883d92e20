"""SmolLM2-135M against its GGUF files, each sound and with no rotary base: the case of docs/guides/language-model.md.

    python benchmarks/gguf_smollm2.py [F16] [Q8_0] [Q4_K_M] [--build FOLDER] [--keep FOLDER]

The KL divergence is checked without layerglass: a C program on llama.cpp's own header gives the logits, and PyTorch
the divergence. That needs a C compiler.
"""

from __future__ import annotations

import argparse
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from gguf_files import builds, convert, quantize
from measuring import print_table

import layerglass

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Why is the sky blue? Sunlight is scattered by the air, and blue light is scattered more than red light."
KINDS = ("F16", "Q8_0", "Q4_K_M")
KEY = "llama.rope.freq_base"
_LOGITS = """
#include <stdio.h>
#include <stdlib.h>
#include "llama.h"

int main(int count, char **words) {
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(words[1], llama_model_default_params());
    struct llama_context *context = llama_init_from_model(model, llama_context_default_params());
    struct llama_batch batch = llama_batch_init(count - 2, 0, 1);
    for (int i = 0; i < count - 2; i++) {
        batch.token[i] = atoi(words[i + 2]), batch.pos[i] = i, batch.logits[i] = 1;
        batch.n_seq_id[i] = 1, batch.seq_id[i][0] = 0, batch.n_tokens++;
    }
    llama_set_n_threads(context, 1, 1);
    if (llama_decode(context, batch)) return 1;
    size_t size = (size_t) batch.n_tokens * llama_vocab_n_tokens(llama_model_get_vocab(model));
    return fwrite(llama_get_logits(context), sizeof(float), size, stdout) != size;
}
"""


def compiled(build: Path, folder: Path) -> Path:
    (source := folder / "logits.c").write_text(_LOGITS)
    libraries = f"-L{build / 'lib'}", f"-Wl,-rpath,{build / 'lib'}", "-Wl,--allow-shlib-undefined", "-lllama"
    subprocess.run(["cc", source, f"-I{build / 'include'}", *libraries, "-o", folder / "logits"], check=True)
    return folder / "logits"


def outside_kl(program: Path, file: Path, ids: np.ndarray, golden: torch.Tensor) -> float:
    done = subprocess.run([program, file, *map(str, ids[0])], check=True, capture_output=True)
    logits = torch.tensor(np.frombuffer(done.stdout, np.float32).reshape(golden.shape))
    pair = logits.double().log_softmax(-1), golden.double().log_softmax(-1)
    return float(torch.nn.functional.kl_div(*pair, reduction="batchmean", log_target=True))


def rows(kinds: list[str], build: Path, folder: Path) -> Iterator[tuple[str, str, str, bool]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    ids = np.array([transformers.AutoTokenizer.from_pretrained(NAME)(TEXT).input_ids])
    with torch.no_grad():
        golden = model(torch.tensor(ids)).logits[0]
    program = compiled(build, folder)

    def file_of(kind: str, is_sound: bool) -> Path:
        if (path := folder / f"{'sound' if is_sound else 'no-base'}-{kind}.gguf").exists():
            return path
        if kind == "F16":
            return convert(model, path, kind, {} if is_sound else {"rope.freq_base": None})
        return quantize(file_of("F16", is_sound), path, kind)

    for kind in kinds:
        for is_sound in (True, False):
            file = file_of(kind, is_sound)
            report = layerglass.diff(f"hf:{NAME}", file, {"input_ids": ids}, suspect_provider=str(build))
            kl, outside = report.outputs[0].kl, outside_kl(program, file, ids, golden)
            result = f"{report.verdict}; error {report.output_error:.2%}; KL {kl:.3g}, and {outside:.3g} outside"
            agrees = math.isclose(kl, outside, rel_tol=0.01)
            if is_sound:
                is_quiet = report.verdict in ("noise", "degraded") and report.coverage > 0.99
                yield kind, result, "no culprit; the same KL", is_quiet and agrees
            else:
                keys = [culprit.cause and culprit.cause.details.get("metadata") for culprit in report.culprits]
                right = sum(found == {KEY: 100_000} for found in keys)
                is_named = right == len(keys) == model.config.num_hidden_layers and report.proof.complete
                result += f"; {right} of {len(keys)} culprits name the key"
                yield f"{kind} with no `{KEY}`", result, "the key, in every layer", is_named and agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    parser.add_argument("--build", type=Path, default=next(iter(builds().values()), None), help="with lib and include")
    parser.add_argument("--keep", type=Path, help="keep the GGUF files in this folder, and use those that are there")
    options = parser.parse_args()
    if options.build is None:
        sys.exit("llama.cpp is not installed; tools/install_runtimes.sh does that")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        return print_table(rows(options.kinds, options.build.resolve(), folder))


if __name__ == "__main__":
    sys.exit(main())
