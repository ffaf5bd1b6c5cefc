#!/usr/bin/env bash
# Run an ARM64 Linux Python under QEMU, with this checkout's runtime and its kernels for NEON.
# Usage: [CPU=cortex-a53] arm64.sh PYTHON_ARGUMENT...
source "$(dirname "$0")/common.sh"

home=$WORK/arm64
mkdir -p "$home"
unpack_debian "$home/qemu" qemu-user
unpack_debian "$home/debian" python3,libstdc++6 --architectures=arm64 --skip=check/qemu
install_kvport "$home/site" "" --python-platform aarch64-manylinux_2_34 --python-version 3.13
add_kernels aarch64-linux-gnu-gcc "$home/site/kvport/kernels/kernels.so"
ulimit -c 0
PYTHONPATH=$home/site exec "$home/qemu/usr/bin/qemu-aarch64" -cpu "${CPU:-neoverse-n1}" -L "$home/debian" \
    "$home/debian/usr/bin/python3.13" "$@"
