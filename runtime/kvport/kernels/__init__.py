"""Finds kvport's own CPU kernels: matrix products with 16-bit weights, attention with a KV cache, and SwiGLU.

They are ONNX Runtime custom operators, in a small C library that is built when kvport is installed. A file calls each
as a local function whose body is stock operators, so it also runs without the library.
"""

import ctypes
import os
from functools import cache
from pathlib import Path

DOMAIN = "kvport"
OPERATORS = ("MatMul16", "Gather16", "SwiGLU", "CachedAttention", "CachedAttentionInt8")
PANEL = 32
"""A 16-bit weight [out, in] is stored as [out / PANEL, in, PANEL]."""
MAX_HEAD_WIDTH = 4096
SWITCH = "KVPORT_KERNELS"
LIBRARY = Path(__file__).with_name("kernels.dll" if os.name == "nt" else "kernels.so")


def instruction_set() -> str | None:
    """Name the instruction set that the kernels use here, or return None if they are not used."""
    library = None if is_switched_off() else _library()
    name = library and library.kvport_instruction_set()
    return name.decode() if name else None


def is_switched_off() -> bool:
    """Say whether the user asked for the functions' bodies in place of the kernels."""
    return os.environ.get(SWITCH) == "off"


def why_missing() -> str:
    """Say why the kernels cannot be used on this machine."""
    if _library():
        return "this processor has neither AVX2 nor NEON"
    return "they were not built for this machine. Install GCC or Clang, and then kvport again"


@cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(str(LIBRARY))
    except OSError:
        return None
    library.kvport_instruction_set.restype = ctypes.c_char_p
    return library
