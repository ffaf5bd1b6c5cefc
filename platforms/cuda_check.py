"""Check where ONNX Runtime's real CUDA provider places each kind of file, and what a pass copies. NO VALUE IS CHECKED.

    platforms/cuda.sh platforms/cuda_check.py FILE_OR_FOLDER...

`files.py` makes the files. The libraries beneath the provider are stand-ins whose kernels compute nothing. So this
shows placement, copies, the choice of kernels and refusals. Logits and speeds need a card: see `gpu.py`.
"""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from kvport import KvportError
from kvport.backend.session import Session
from kvport.cache import open_cache
from kvport.cache.base import Cache, Slot
from kvport.format.model_file import read_model_file

CARD = "STAND_IN_CAPABILITY"
CARDS = ("75", "86", "90", "120")
"""Compute capabilities, for each of which the provider chooses other kernels."""
KERNELS = {
    "llama-cuda-fp16": {"GroupQueryAttention"},
    "llama-cuda-int8": {"GroupQueryAttention", "MatMulNBits", "GatherBlockQuantized"},
    "llama-cuda-int4": {"GroupQueryAttention", "MatMulNBits", "GatherBlockQuantized"},
    "mixture-cuda-fp16": {"MoE"},
    "mixture-cuda-int4": {"QMoE"},
    "sinks-cuda": {"GroupQueryAttention", "MoE"},
    "alibi-cuda": {"GroupQueryAttention"},
    "mamba2-cuda": {"CausalConvWithState", "LinearAttention"},
    "gated-delta-cuda": {"CausalConvWithState", "LinearAttention", "GroupQueryAttention"},
    "convolution-cuda": {"CausalConvWithState"},
    "lstm-cuda": {"LSTM"},
}
"""The operators that must be on the GPU."""
UPLOAD = 1024
"""The bytes that a decode step of these short sequences may upload: ids, positions, a mask and a few sizes."""


class Activity(ctypes.Structure):
    """What the stand-in has counted. Copies are in bytes."""

    _fields_ = (
        ("to_device", ctypes.c_size_t),
        ("to_host", ctypes.c_size_t),
        ("within_device", ctypes.c_size_t),
        ("launches", ctypes.c_size_t),
        ("launched", ctypes.c_char_p * (1 << 12)),
    )


def measured(cache: Cache, slots: list[Slot], length: int) -> Activity:
    """Give each slot `length` more tokens, and return what that did."""
    counters = Activity.in_dll(ctypes.CDLL("libcudart.so.13"), "stand_in_activity")
    ctypes.memset(ctypes.addressof(counters), 0, ctypes.sizeof(counters))
    cache.extend(slots, [[5] * length for _ in slots])
    return Activity.from_buffer_copy(counters)


def run_passes(session: Session) -> dict[str, Activity]:
    """Run every kind of pass and every move of the cache, and return the activity of the passes that are judged."""
    cache = open_cache(session)
    first, second = cache.add(), cache.add()
    cache.extend([second], [[5] * 3])
    cache.extend([first], [[5] * 20], keep=0)
    cache.restore(first, cache.save(first), 20)
    for slots in ([first], [first, second], [first, second]):  # Some kernels time their variants in a first pass.
        measured(cache, slots, 1)
    found = {"a decode step of two": measured(cache, [first, second], 1), "a decode step": measured(cache, [first], 1)}
    found["a prefill"] = measured(cache, [first], 40)
    cache.remove(second)
    cache.extend([first], [[5] * 230])  # The KV cache grows.
    return found


def faults_of_cuda_file(session: Session, passes: dict[str, Activity]) -> Iterator[str]:
    """A file that was exported for CUDA keeps its work and its cache on the GPU."""
    yield from session.notices
    parts = session.graph.get_provider_graph_assignment_info()
    on_gpu = {node.op_type for part in parts if part.ep_name.startswith("CUDA") for node in part.get_nodes()}
    if missing := KERNELS.get(session.file.path.stem, set()) - on_gpu:
        yield f"Not on the GPU: {sorted(missing)}."
    states = session.manifest.states
    if elsewhere := {state.input for state in states} - session.read_in_place:
        yield f"Not read in place on the GPU: {sorted(elsewhere)}."
    for name, activity in passes.items():
        batch = 2 if name.endswith("two") else 1
        if extra := activity.to_host - batch * 4 * session.logits_width:
            yield f"In {name}, {extra} bytes go to the host beside the logits."
        if "decode" not in name:
            continue
        if activity.to_device > UPLOAD:
            yield f"In {name}, {activity.to_device} bytes go to the GPU."
        if any(activity.within_device >= state.nbytes(256) for state in states if state.grows):
            yield f"In {name}, {activity.within_device} bytes are copied on the GPU, which is as much as a cache."
        if any(b"dequantize" in kernel.lower() for kernel in activity.launched[: activity.launches]):
            yield f"In {name}, a whole matrix is dequantized."


def faults_of_cpu_file(session: Session) -> Iterator[str]:
    """Any other file runs too. If it is slow on a GPU, it names the export that is not."""
    manifest = session.manifest
    has_attention = "GroupQueryAttention" in manifest.operators
    if has_attention and session.memory[0] != "cpu":
        yield "Attention runs on the CPU, and its cache is on the GPU."
    is_slow = has_attention or manifest.calls_own_kernels or manifest.precision != "fp32"
    if is_slow != any("kvport export" in notice and "--device cuda" in notice for notice in session.notices):
        yield f"The notices are {session.notices}."


def check(path: Path) -> tuple[list[str], str]:
    """Return the faults of one file on this process's card, and a summary of its decode step."""
    is_too_old = read_model_file(path).manifest.cuda_capability > int(os.environ[CARD])
    try:
        session = Session(path, device="cuda", threads=1)
        passes = run_passes(session)
    except KvportError as error:
        return (
            ([], "refused, as the card is too old") if is_too_old and "capability" in str(error) else ([str(error)], "")
        )
    faults = list(faults_of_cuda_file(session, passes) if "cuda" in path.stem else faults_of_cpu_file(session))
    if is_too_old:
        faults.append("The card is too old, and the file was not refused.")
    step = passes["a decode step"]
    return faults, (
        f"{step.launches} launches beside cuBLAS and cuDNN; {step.to_device} bytes to the GPU, "
        f"{step.to_host} to the host, {step.within_device} within"
    )


def main() -> int:
    paths = [Path(argument) for argument in sys.argv[1:]]
    files = [file for path in paths for file in (sorted(path.glob("*.onnx")) if path.is_dir() else [path])]
    if not files:
        sys.exit(__doc__)
    if CARD not in os.environ:  # The provider remembers the card, so each gets a process.
        runs = [subprocess.run([sys.executable, *sys.argv], env=os.environ | {CARD: card}) for card in CARDS]
        print("No value was checked: the kernels of the stand-in compute nothing.")
        return int(any(run.returncode for run in runs))
    print(f"A decode step on a stand-in for compute capability {int(os.environ[CARD]) / 10}")
    failed = False
    for file in files:
        faults, summary = check(file)
        print(f"  {file.stem:28}{'FAILS' if faults else 'ok':7}{summary}", *faults, sep="\n    ", flush=True)
        failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
