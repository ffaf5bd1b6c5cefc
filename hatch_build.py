"""Compiles the CPU kernels when a wheel is built. Without a C compiler the wheel is made without them.

`python hatch_build.py` compiles them in place, for a checkout. CC names the compiler, and CFLAGS adds flags.
"""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path(__file__).parent / "runtime" / "kvport" / "kernels"
LIBRARY = "kernels.dll" if os.name == "nt" else "kernels.so"
# No contraction, so that a loop's vectorized part and its remainder round alike.
_FLAGS = ["-std=gnu11", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-Wall"]
_INSTRUCTION_SETS = {
    "x86_64": [["-mavx2", "-mfma", "-mf16c"], ["-mavx512f", "-mfma", "-mf16c"]],
    "aarch64": [[]],
    "arm64": [[]],
}


def compile_kernels(library: Path) -> None:
    """Build the library, with the kernels once for each instruction set of the compiler's target."""
    found = next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
    compiler = [*shlex.split(os.environ.get("CC", found)), *_FLAGS, *shlex.split(os.environ.get("CFLAGS", ""))]
    machine = subprocess.check_output([*compiler, "-dumpmachine"], text=True).partition("-")[0]
    with tempfile.TemporaryDirectory() as folder:
        objects = []
        for flags in _INSTRUCTION_SETS.get(machine, [[]]):
            objects.append(Path(folder, f"compute{len(objects)}.o"))
            subprocess.check_call([*compiler, *flags, "-c", SOURCES / "compute.c", "-o", objects[-1]])
        library.unlink(missing_ok=True)  # A running process may have it mapped.
        subprocess.check_call([*compiler, "-shared", SOURCES / "operators.c", *objects, "-lm", "-o", library])


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        library = (SOURCES if version == "editable" else Path(self._folder.name)) / LIBRARY
        try:
            compile_kernels(library)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"kvport's CPU kernels were not built, so files will run more slowly: {error}")
            return
        if version != "editable":  # The library uses nothing of Python, so one wheel serves every version.
            build_data["force_include"][str(library)] = f"kvport/kernels/{LIBRARY}"
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_').replace('.', '_')}"
            build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()


if __name__ == "__main__":
    compile_kernels(SOURCES / LIBRARY)
