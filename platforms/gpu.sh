#!/usr/bin/env bash
# Run the project's Python with a GPU build of ONNX Runtime, which is installed apart from the project's own environment.
# Usage: gpu.sh cuda|webgpu|openvino PYTHON_ARGUMENT...
source "$(dirname "$0")/common.sh"
unset OMP_NUM_THREADS OPENBLAS_NUM_THREADS  # Exports and speeds may use every core,
export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}  # and models that are downloaded already.

provider=${1:-}
site=$WORK/gpu-$provider/site
case $provider in
    cuda)  # torch's default build is the one for CUDA.
        torch=$("$HOST_PYTHON" -c 'from importlib.metadata import version; print(version("torch").partition("+")[0])')
        packages=('onnxruntime-gpu[cuda,cudnn]' onnxruntime-genai-cuda "torch===$torch") ;;
    webgpu)  # A plugin for the ONNX Runtime that is there.
        packages=(--no-deps onnxruntime-ep-webgpu) ;;
    openvino)
        packages=(--no-deps onnxruntime-openvino) ;;
    *) echo "The provider is cuda, webgpu or openvino." >&2; exit 2 ;;
esac

if [[ ! -d $site ]]; then
    rm -rf "$site.partial"
    "$HOST_PYTHON" -m pip install --quiet --no-compile --no-warn-conflicts --target "$site.partial" "${packages[@]}"
    mv "$site.partial" "$site"
fi
PYTHONPATH=$site exec "$HOST_PYTHON" "${@:2}"
