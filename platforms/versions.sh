#!/usr/bin/env bash
# Run a Python that has this checkout and the oldest or the newest versions of its dependencies.
# Usage: versions.sh oldest|newest PYTHON_ARGUMENT...
source "$(dirname "$0")/common.sh"

home=$WORK/${1:?Say oldest or newest.}
case $1 in
oldest)
    # The floors of pyproject.toml go in front of the usual environment, which supplies pytest.
    # transformers asks for newer libraries than kvport does, so it does not work here.
    floors=$("$HOST_PYTHON" - "$PROJECT/pyproject.toml" <<'PYTHON'
import re, sys, tomllib

with open(sys.argv[1], "rb") as file:
    project = tomllib.load(file)["project"]
extras = [project["optional-dependencies"][name] for name in ("export-core", "serve", "charts")]
for requirement in sum(extras, project["dependencies"]):
    if found := re.match(r"([\w-]+)>=([\d.]+)", requirement):
        print(f"{found[1]}=={found[2]}.*")
PYTHON
    )
    mkdir -p "$home"
    echo "$floors" > "$home/floors.txt"
    # torch comes from conda-forge, which has small CPU builds of old releases.
    torch=$(sed -n 's/^torch==//p' "$home/floors.txt")
    version=$("$HOST_PYTHON" -c 'import sysconfig; print(sysconfig.get_python_version())')
    prefix=$home/python-$version-torch-${torch%.*}
    conda_python "$prefix" linux-64 "python=$version" "pytorch=$torch=cpu_generic*"
    "$HOST_PYTHON" -c 'import sysconfig; print(sysconfig.get_path("purelib"))' > "$prefix/lib/python$version/site-packages/usual.pth"
    # PyPI's wheels would load the system's C++ library first, which may be too old for conda-forge's.
    python=(env "LD_PRELOAD=$prefix/lib/libstdc++.so.6" "$prefix/bin/python")
    echo torch > "$home/excluded.txt"
    install_kvport "$home/site" "" --resolution lowest-direct --requirements "$home/floors.txt" \
        --excludes "$home/excluded.txt"
    ;;
newest)
    python=("$home/python/bin/python")
    conda_python "$home/python" linux-64 'python=3.14.*=*_cp314'
    install_kvport "$home/site" "[serve]" --python-version 3.14 --upgrade
    ;;
*)
    echo "Say oldest or newest." >&2
    exit 2
    ;;
esac
add_kernels cc "$home/site/kvport/kernels/kernels.so"
PYTHONPATH=$home/site exec "${python[@]}" "${@:2}"
