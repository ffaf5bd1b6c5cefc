"""Asks the machine about its NVIDIA GPUs."""

import ctypes
import os
import shutil

_MAJOR, _MINOR = 75, 76  # The driver's numbers for the two parts of a compute capability.


def has_gpu() -> bool:
    """Say whether NVIDIA's driver is installed and its GPUs are not hidden, without the time that starting it takes."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return os.path.exists("/dev/nvidiactl") or shutil.which("nvidia-smi") is not None


def compute_capability(index: int) -> int:
    """Return a GPU's compute capability, such as 86 for 8.6, or 0 if the driver does not tell it."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return 0
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), index)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
    )
    return 0 if failed else 10 * major.value + minor.value
