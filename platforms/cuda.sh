#!/usr/bin/env bash
# Run the project's Python with ONNX Runtime's real CUDA provider, over stand-ins for NVIDIA's libraries.
# It needs no GPU, and its kernels compute nothing: see cuda_stand_in.c.
# Usage: cuda.sh PYTHON_ARGUMENT...
source "$(dirname "$0")/common.sh"

home=$WORK/cuda
stand_in=$PROJECT/platforms/cuda_stand_in.c
provider=$home/site/onnxruntime/capi/libonnxruntime_providers_cuda.so

if [[ ! -e $provider ]]; then
    require uv
    # NVIDIA's two packages are only for their headers. They are kept apart, or ONNX Runtime would load their libraries.
    uv pip install --quiet --python "$HOST_PYTHON" --no-deps --target "$home/headers" 'nvidia-cuda-runtime~=13.0' 'nvidia-cuda-crt~=13.0'
    uv pip install --quiet --python "$HOST_PYTHON" --no-deps --target "$home/site" 'onnxruntime-gpu~=1.32.0'
fi

if [[ $stand_in -nt $home/lib/libcudnn.so.9 ]]; then
    require gcc nm
    mkdir -p "$home/lib"
    # Whatever the provider imports, or looks up in cuDNN, succeeds and does nothing, unless the stand-in defines it.
    {
        nm --dynamic --undefined-only "$provider" | grep -oE '\b(__)?cu\w+'
        LC_ALL=C grep -zxE 'cudnn[A-Z]\w+' "$provider" | tr '\0' '\n'
    } | sort -u | sed 's/.*/__attribute__((weak)) long &(void) { return 0; }/' > "$home/others.c"
    gcc -O1 -fPIC -r -I"$home/headers/nvidia/cu13/include" "$stand_in" "$home/others.c" -o "$home/stand_in.o"
    for library in libcudart.so.13 libcuda.so.1 libcublas.so.13 libcublasLt.so.13 libcurand.so.10 libcudnn.so.9; do
        gcc -shared -Wl,-Bsymbolic,--default-symver,-soname,$library "$home/stand_in.o" -o "$home/lib/$library"
    done
fi

PYTHONPATH=$home/site LD_LIBRARY_PATH=$home/lib exec "$HOST_PYTHON" "$@"
