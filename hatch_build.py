"""Compile the CPU kernels when a wheel is built. Without a C compiler the wheel is made without them.

`python hatch_build.py [LIBRARY]` compiles them alone, by default in place. CC names the compiler; CFLAGS adds flags.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path(__file__).parent / "runtime" / "kvport" / "kernels"
LIBRARY = "kernels.dll" if os.name == "nt" else "kernels.so"
# No contraction, so that a loop's vectorized part and its remainder round alike.
_FLAGS = ["-std=gnu11", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-Wall"]
# GCC for Windows spills AVX registers to a stack that it has not aligned for them, and links to DLLs of its own.
_MINGW_FLAGS = ["-Wa,-muse-unaligned-vector-move", "-static"]
_X86_INSTRUCTION_SETS = [["-mavx2", "-mfma", "-mf16c"], ["-mavx512f", "-mfma", "-mf16c"]]


def compile_kernels(library: Path) -> None:
    """Build the library, with the kernels once for each instruction set of the compiler's target."""
    found = next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
    compiler = [*shlex.split(os.environ.get("CC") or found), *_FLAGS, *shlex.split(os.environ.get("CFLAGS", ""))]
    target = subprocess.check_output([*compiler, "-dumpmachine"], text=True)
    if "mingw" in target:
        compiler += _MINGW_FLAGS
    with tempfile.TemporaryDirectory() as folder:
        objects = []
        for flags in _X86_INSTRUCTION_SETS if target.startswith("x86_64") else [[]]:
            objects.append(Path(folder, f"compute{len(objects)}.o"))
            subprocess.check_call([*compiler, *flags, "-c", SOURCES / "compute.c", "-o", objects[-1]])
        library.unlink(missing_ok=True)  # A running process may have it mapped.
        subprocess.check_call([*compiler, "-shared", SOURCES / "operators.c", *objects, "-lm", "-o", library])


class KernelsHook(BuildHookInterface):
    """Adds the library to a wheel, or builds it in place for an editable install."""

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
    compile_kernels(Path(sys.argv[1]) if sys.argv[1:] else SOURCES / LIBRARY)
