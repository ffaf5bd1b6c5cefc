# Shared by the scripts in this folder. Each of them sets up one platform under $WORK, and then acts as its Python.
set -euo pipefail

PROJECT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
WORK=$(realpath --canonicalize-missing "${WORK:-$PROJECT/build/platforms}")
HOST_PYTHON=${HOST_PYTHON:-$PROJECT/.venv/bin/python}
mkdir -p "$WORK"
unset PYTHONPATH
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 ORT_DISABLE_TELEMETRY=1 XDG_CACHE_HOME=$WORK/cache

# require PROGRAM...: stop unless each program is installed.
require() {
    for program; do
        command -v "$program" > /dev/null || { echo "$program is needed: see docs/portability.md." >&2; exit 2; }
    done
}

# unpack_debian FOLDER PACKAGES [OPTION...]: make a Debian 13 tree with these packages, unless it is there already.
unpack_debian() {
    local folder=$1 packages=$2
    [[ -d $folder ]] && return
    require mmdebstrap
    rm -rf "$folder.partial"
    mmdebstrap --quiet --variant=extract --include="base-files,$packages" "${@:3}" trixie "$folder.partial"
    mv "$folder.partial" "$folder"
}

# in_debian FOLDER [BWRAP_OPTION...] COMMAND...: run a command in such a tree, with no network but loopback.
# It can write only to $WORK, and every process that it starts ends with it.
in_debian() {
    require bwrap
    bwrap --bind "$1" / --dev /dev --proc /proc --ro-bind /sys /sys --tmpfs /tmp \
        --ro-bind "$PROJECT" "$PROJECT" --bind "$WORK" "$WORK" --chdir "$PROJECT" \
        --unshare-pid --unshare-net --die-with-parent "${@:2}"
}

# conda_python FOLDER PLATFORM SPECIFICATION...: install a Python from conda-forge, unless it is there already.
conda_python() {
    [[ -d $1 ]] && return
    require micromamba
    micromamba create --quiet --yes --prefix "$1" --channel conda-forge --platform "$2" "${@:3}" > /dev/null
}

# install_kvport FOLDER EXTRAS [UV_OPTION...]: install this checkout for another platform, without the kernels.
install_kvport() {
    require uv
    CC=false uv pip install --quiet --python "$HOST_PYTHON" --target "$1" --reinstall-package kvport "${@:3}" "$PROJECT$2"
}

# add_kernels COMPILER LIBRARY: build the CPU kernels for another platform, unless they are up to date.
add_kernels() {
    local built=$WORK/kernels-$1.${2##*.} sources=("$PROJECT"/hatch_build.py "$PROJECT"/runtime/kvport/kernels/*.[ch])
    require "$1"
    if [[ ! -e $built || $(find "${sources[@]}" -newer "$built") ]]; then
        CC=$1 "$HOST_PYTHON" "$PROJECT/hatch_build.py" "$built"
    fi
    cp "$built" "$2"
}
