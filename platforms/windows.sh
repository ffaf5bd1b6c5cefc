#!/usr/bin/env bash
# Run Windows' Python 3.12 under Wine, with this checkout's runtime, exporter and kernels.
# Usage: windows.sh PYTHON_ARGUMENT...
source "$(dirname "$0")/common.sh"

home=$WORK/windows
python=$home/python
site=$python/Lib/site-packages

wine() {
    # Python's own C library is used, because Wine's lacks complex functions that NumPy calls.
    # Wine's Python cannot write to a Unix file, so its output goes through a pipe.
    in_debian "$home/debian" --clearenv env HOME="$home" LANG=C.UTF-8 XDG_RUNTIME_DIR=/tmp \
        WINEPREFIX="$home/prefix" WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winedbg.exe=" \
        OMP_NUM_THREADS=1 KMP_AFFINITY=disabled ORT_DISABLE_TELEMETRY=1 HF_HUB_OFFLINE=1 \
        sh -c 'wine "$@"; status=$?; wineserver --kill; wineserver --wait; exit $status' sh "$@" 2>&1 | cat
}

mkdir -p "$home"
unpack_debian "$home/debian" wine,wine64 --variant=essential
[[ -d $home/prefix ]] || wine reg add 'HKCU\Software\Wine\Drivers' /v Graphics /d null /f > /dev/null
conda_python "$python" win-64 python=3.12
# PyPI's torch for Windows is the CPU build.
install_kvport "$site" "[export-core,serve]" --python-platform windows --python-version 3.12
add_kernels x86_64-w64-mingw32-gcc "$site/kvport/kernels/kernels.dll"
wine "$python/python.exe" "$@"
