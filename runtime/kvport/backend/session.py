"""An exported file, loaded into ONNX Runtime."""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import partial
from typing import Any

import numpy as np

from kvport import kernels
from kvport.backend.mapping import detached_afterwards, mapped_model
from kvport.backend.providers import CPU, PROVIDERS, Placement, placements
from kvport.format.model_file import ModelFile, read_model_file
from kvport_common.errors import KvportError, ModelFileError

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read once, on import.

import onnxruntime as ort

MAX_THREADS = 1024
_NO_TILING = "ORT_GQA_DISABLE_FLASH_ATTENTION"
_LOADING = threading.Lock()  # Loading changes the environment, and compares the process's mappings.
_FATAL_ONLY = 4  # Errors reach the caller as exceptions, and need no log line as well.
_TURN_SPIN = "1000"  # Microseconds: longer than the gap between two passes.
_LOADED: "weakref.WeakSet[ort.InferenceSession]" = weakref.WeakSet()


class Session:
    """Holds no state of any sequence, so threads may share it.

    ONNX Runtime loads the graph in another thread. With `wait=False` the caller can do its own preparing meanwhile,
    and may use only `file` until it has called `wait`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str = "auto",
        threads: int | None = None,
        provider: str | None = None,
        provider_options: Mapping[str, str] | None = None,
        *,
        guarded: bool = True,
        prepack: bool = True,
        takes_turns: bool = False,
        bodies_only: bool = False,
        wait: bool = True,
    ) -> None:
        """`guarded` checks the weights, and keeps later writes to the file away from them. Without `prepack` they stay
        mapped, which is slower and takes no memory. `takes_turns` is for sessions that alternate on the same cores.
        `bodies_only` is for checking a file without kvport's kernels: its 16-bit weights are widened in each pass.
        """
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
            raise KvportError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}.")
        self.file = read_model_file(path)
        self.notices: list[str] = []
        self._guarded = guarded
        self._bodies_only = bodies_only
        self._options = partial(_options, threads, prepack, takes_turns)
        self._choices = placements(device, provider, provider_options or {}, ort.get_available_providers())
        self._start()
        if wait:
            self.wait()

    def wait(self) -> None:
        """What is wrong with the file comes first, as it explains whatever went wrong in ONNX Runtime."""
        self.manifest = self.file.manifest
        try:
            if self._guarded:
                self.file.verify_weights()
            self._loading.exception()
        finally:
            self.file.require_unchanged()
        self.placement = self._choices[0]
        try:
            self.graph = self._loading.result()
        except KvportError as error:
            self.fall_back(error)
            return
        self.device = self.placement.label
        self.memory = self.placement.cache_memory(self.manifest)
        """The kind and number of the device that holds the cache."""
        ports = [*self.graph.get_inputs(), *self.graph.get_overridable_initializers()]
        self.input_names = {port.name for port in ports}
        self._require_states()
        self.read_in_place = self.input_names if self.device == "cpu" else self._inputs_beside_the_cache()
        """The inputs that ONNX Runtime is known to read where the cache lies, and not from a copy."""
        self.logits_width: int = self.graph.get_outputs()[0].shape[-1]
        is_missing_kernels = self.device == "cpu" and not (kernels.instruction_set() or kernels.is_switched_off())
        if is_missing_kernels and self.manifest.calls_own_kernels:
            self.notices.append(f"This file runs more slowly without kvport's CPU kernels: {kernels.why_missing()}.")
        if not self.placement.keeps_attention(self.manifest):
            self.notices.append(
                f"This file's attention has no {self.device} kernel and runs on the CPU. To mend that: "
                f"kvport export {self.manifest.source} {self.file.path.name} {self.placement.provider.mend}"
            )

    def _require_states(self) -> None:
        """Refuse a manifest whose states are not the graph's, before any memory is taken for them."""
        shapes = {port.name: port.shape for port in self.graph.get_inputs()}
        outputs = {port.name for port in self.graph.get_outputs()}
        for state in self.manifest.states:
            listed = [None, state.heads, None, state.width] if state.grows else [None, *state.shape]
            declared = shapes.get(state.input, [])
            fits = len(declared) == len(listed) and all(
                ours in (None, theirs) for ours, theirs in zip(listed, declared, strict=True)
            )
            if not fits or state.output not in outputs:
                raise ModelFileError(
                    f"The manifest of {self.file.path} lists a state that its graph lacks. Export it again."
                )

    def _inputs_beside_the_cache(self) -> set[str]:
        """Name the inputs whose readers run on the device that holds the cache. None counts if that is the host."""
        kind, _ = self.memory
        places = zip(self.graph.get_inputs(), self.graph.get_input_memory_infos(), strict=True)
        kinds = {port.name: place.name.lower().partition("_")[0] for port, place in places}  # "Cuda", "WebGPU_Buf"
        return {name for name, its_kind in kinds.items() if its_kind == kind != "cpu"}

    def fall_back(self, error: KvportError) -> None:
        """Move to the next place that `auto` allows and say why, or else raise the error."""
        if len(self._choices) == 1:
            raise error
        del self._choices[0]
        self.notices[:] = [f"Running on {self._choices[0].label}. {error}"]
        self._start()
        self.wait()

    def _start(self) -> None:
        pool = ThreadPoolExecutor(1, "kvport-load")
        self._loading = pool.submit(self._load, self._choices[0])
        pool.shutdown(wait=False)

    def _load(self, placement: Placement) -> ort.InferenceSession:
        name = placement.provider.name
        if placement.provider.memory == "cuda":
            with redirect_stdout(sys.stderr):  # It prints what it misses.
                ort.preload_dlls()  # Finds the CUDA libraries that pip installed.
        with _LOADING, detached_afterwards(self.file) if self._guarded else nullcontext():
            try:
                graph = _create(self.file, self._options(), placement, self._bodies_only)
            except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
                placement.require_version(self.file.manifest, ort.__version__)
                if placement == CPU:
                    raise ModelFileError(f"ONNX Runtime cannot load {self.file.path}: {error}") from error
                raise placement.unusable(str(error).strip().rstrip(".")) from error
        _LOADED.add(graph)
        placement.require_version(self.file.manifest, ort.__version__)
        if name not in graph.get_providers():
            raise placement.unusable("its libraries did not load")
        return graph

    def run(self, feed: Mapping[str, np.ndarray]) -> np.ndarray:
        try:
            logits: np.ndarray = self.graph.run(["logits"], feed)[0]
        except Exception as error:
            raise self._explain(error) from error
        return logits

    def run_bound(self, binding: ort.IOBinding) -> None:
        try:
            self.graph.run_with_iobinding(binding)
        except Exception as error:
            raise self._explain(error) from error

    def out_of_memory(self) -> KvportError:
        return OutOfMemoryError(f"Out of memory on {self.device}. Use fewer or shorter sequences.")

    def _explain(self, error: Exception) -> KvportError:
        """Only for what ONNX Runtime raised. An error in our own code stays what it is."""
        signs = ("bad_alloc", "to allocate", "allocate memory", "out of memory")
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            return self.out_of_memory()
        return ModelFileError(f"ONNX Runtime failed on {self.file.path}: {error}")


class OutOfMemoryError(KvportError, MemoryError):
    """A pass needs more memory than there is."""


def has_cuda() -> bool:
    """Whether the installed ONNX Runtime is the build for CUDA."""
    return PROVIDERS["cuda"].name in ort.get_available_providers()


def start_sessions(
    path: str | os.PathLike[str], draft: str | os.PathLike[str] | None = None, **placement: Any
) -> list[Session]:
    """The model's and any draft's, which are still loading."""
    paths = [path] if draft is None else [path, draft]
    return [Session(each, takes_turns=draft is not None, wait=False, **placement) for each in paths]


def _create(
    file: ModelFile, options: ort.SessionOptions, placement: Placement, bodies_only: bool
) -> ort.InferenceSession:
    # ONNX Runtime reads weights from this folder alone. Data beside a model is beside its name, even if that is a link.
    path = file.path.absolute() if file.record.get("external_data") else file.path.resolve()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    if placement.label == "cpu" and kernels.instruction_set() and not bodies_only:
        options.register_custom_ops_library(str(kernels.LIBRARY))
    with _untiled_attention():
        return ort.InferenceSession(
            mapped_model(file, path.name),
            options,
            [(placement.provider.name, dict(placement.options))],
            enable_fallback=False,
            disabled_optimizers=["ConstantFolding"] if bodies_only else None,
        )


def _options(threads: int | None, prepack: bool, takes_turns: bool) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or 0
    options.enable_mem_pattern = False  # Plans are kept per input shape, and ours changes at every step.
    if not prepack:
        options.add_session_config_entry("session.disable_prepacking", "1")
    if takes_turns:  # Each session has its own threads, and by default idle ones spin for longer than a pass takes.
        options.add_session_config_entry("session.intra_op.spin_duration_us", _TURN_SPIN)
    return options


@contextmanager
def _untiled_attention() -> Iterator[None]:
    """Chunks already bound attention's memory, and the CPU's plain kernel is the faster one on them.

    The only switch is this variable, which kernels read when they are made. Other sessions should not see it.
    """
    ours = _NO_TILING not in os.environ
    os.environ.setdefault(_NO_TILING, "1")
    try:
        yield
    finally:
        if ours:
            del os.environ[_NO_TILING]


def _never_destroy() -> None:
    """A forked child has none of a session's threads, and destroying the session would wait for them for ever."""
    for graph in _LOADED:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_destroy)
