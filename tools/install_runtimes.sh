#!/usr/bin/env bash
# Installs the runtimes that `make test` skips if they are not there.
set -euo pipefail
cd "$(dirname "$0")/.."

.venv/bin/python -m pip install --quiet --no-compile --editable ".[jax,mindspore,litert,openvino]" flax keras nncf

exporter() {  # Optimum needs an older transformers, so each exporter lies apart, and only its own test imports it.
    [ -d "build/exporters/$1" ] && return
    .venv/bin/python -m pip install -q --no-deps --target "build/exporters/$1.partial" --upgrade "${@:2}"
    mv "build/exporters/$1.partial" "build/exporters/$1"
}
exporter optimum optimum-onnx==0.1.0 'optimum==2.1.*' transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2
exporter genai onnxruntime-genai==0.18.0

if ! command -v micromamba >/dev/null; then
    echo "micromamba is not on PATH, so llama.cpp is not installed. A build of your own on PATH works too." >&2
    exit
fi
for build in 9222 6191; do  # GGUF is tested on two builds of llama.cpp, whose interfaces differ.
    [ -x "build/llama-$build/bin/llama-quantize" ] ||
        micromamba create -q -y -p "$PWD/build/llama-$build" -c conda-forge "llama.cpp=$build=cpu*"
done
