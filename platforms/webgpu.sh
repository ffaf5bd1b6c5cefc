#!/usr/bin/env bash
# Run a Python that has this checkout's runtime and ONNX Runtime's WebGPU plugin, on Mesa's software Vulkan driver.
# The driver compiles each shader once, which can take 20 seconds.
# Usage: webgpu.sh PYTHON_ARGUMENT...
source "$(dirname "$0")/common.sh"

home=$WORK/webgpu
mkdir -p "$home"
unpack_debian "$home/debian" dash,python3,libstdc++6,mesa-vulkan-drivers
install_kvport "$home/site" "" --python-version 3.13 onnxruntime-ep-webgpu
PYTHONPATH=$home/site VK_ICD_FILENAMES=/usr/share/vulkan/icd.d/lvp_icd.json ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 \
    XDG_RUNTIME_DIR=/tmp in_debian "$home/debian" /usr/bin/python3.13 "$@"
