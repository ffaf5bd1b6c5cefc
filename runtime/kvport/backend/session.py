"""Loads an exported file into ONNX Runtime, on the device that was asked for."""

import ctypes
import importlib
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
from kvport.backend import nvidia
from kvport.backend.mapping import detached_afterwards, mapped_model
from kvport.backend.providers import (
    CUDA,
    FUSED_OPERATORS,
    PROVIDERS,
    Placement,
    known_provider,
    placements,
)
from kvport.format.model_file import ModelFile, read_model_file
from kvport.format.versions import release
from kvport_common.errors import DeviceError, KvportError, ModelFileError

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read once, on import.

import onnxruntime as ort

MAX_THREADS = 1024
_NO_TILING = "ORT_GQA_DISABLE_FLASH_ATTENTION"
_LAST_SLOW_TILING = (1, 32)  # After this release, the same switch would also turn off a faster kernel.
_LOADING = threading.Lock()  # Loading changes the environment, and compares the process's mappings.
_DEFAULT_FOLDING_LIMIT = 1 << 30
_FATAL_ONLY = 4  # Errors reach the caller as exceptions, and need no log line as well.
_SHORT_SPIN = "100"  # Microseconds: enough for the gap between two nodes, and little of the other session's pass.
_LOADED: "weakref.WeakSet[ort.InferenceSession]" = weakref.WeakSet()


class Session:
    """A loaded file. It holds no state of any sequence, so threads may share it.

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
        shares_cores: bool = False,
        bodies_only: bool = False,
        wait: bool = True,
    ) -> None:
        """Start loading. The first arguments are those of `kvport.load`.

        `guarded` verifies the weights' checksum, and keeps later writes to the file away from them. Without `prepack`
        they stay mapped, which is slower and takes no memory. `shares_cores` is for a model and its draft model, which
        alternate on the same cores. `bodies_only` runs the file without kvport's kernels.
        """
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
            raise KvportError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}.")
        self.file = read_model_file(path)
        self.notices: list[str] = []
        self._guarded = guarded
        self._bodies_only = bodies_only
        self._options = partial(_options, threads, prepack, shares_cores, bodies_only)
        self._choices = placements(device, provider, provider_options or {}, _installed_providers(provider))
        self._start()
        if wait:
            self.wait()

    def wait(self) -> None:
        """Finish loading. A fault of the file is raised first, as it explains whatever went wrong in ONNX Runtime."""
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
        self.left_to_cpu = set() if self.placement.is_cpu else _operators_on_cpu(self.graph) & FUSED_OPERATORS
        """The fused operators for which the provider has no kernel."""
        self.memory = self.placement.cache_memory(self.left_to_cpu)
        """The kind and number of the device that holds the cache."""
        ports = [*self.graph.get_inputs(), *self.graph.get_overridable_initializers()]
        self.input_names = {port.name for port in ports}
        self._require_states()
        self.read_in_place = self.input_names if self.placement.is_cpu else self._inputs_beside_the_cache()
        """The inputs that ONNX Runtime is known to read where the cache lies, and not from a copy."""
        self.logits_width: int = self.graph.get_outputs()[0].shape[-1]
        has_kernels = self.placement.is_cpu and not self._bodies_only and bool(kernels.instruction_set())
        self.batch_invariant = self.manifest.batch_invariant and has_kernels
        """Whether a token's logits are the same to the last bit here, whatever else is in its pass."""
        if not self.placement.is_cpu:
            if notice := self.placement.speed_notice(self.manifest, self.file.path, self.left_to_cpu):
                self.notices.append(notice)
        elif self.manifest.calls_own_kernels and not (kernels.instruction_set() or kernels.is_switched_off()):
            self.notices.append(f"This file runs more slowly without kvport's CPU kernels: {kernels.why_missing()}.")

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
        """Name the inputs whose readers run on the GPU that holds the cache. A cache on the host has none."""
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
        if placement.provider == CUDA:
            with redirect_stdout(sys.stderr):  # It prints what it misses.
                ort.preload_dlls()  # Finds the CUDA libraries that pip installed.
        with _LOADING, detached_afterwards(self.file) if self._guarded else nullcontext():
            try:
                graph = _create(self.file, self._options(), placement, self._bodies_only)
            except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
                placement.require_version(self.file.manifest, ort.__version__)
                if _is_out_of_memory(error):
                    raise OutOfMemoryError(f"Out of memory on {placement.label} loading {self.file.path}.") from error
                if placement.is_cpu:
                    raise ModelFileError(f"ONNX Runtime cannot load {self.file.path}: {error}") from error
                raise placement.unusable(str(error).strip().rstrip(".")) from error
        _LOADED.add(graph)
        placement.require_version(self.file.manifest, ort.__version__)
        if placement.provider.name not in graph.get_providers():
            raise placement.unusable("its libraries did not load")
        if not placement.is_cpu:
            placement.require_card(self.file.manifest)
        return graph

    def run(self, feed: Mapping[str, np.ndarray]) -> np.ndarray:
        """Run a pass of a file that has no cache, and return its logits."""
        try:
            logits: np.ndarray = self.graph.run(["logits"], feed)[0]
        except Exception as error:
            raise self._explain(error) from error
        return logits

    def run_bound(self, binding: ort.IOBinding) -> None:
        """Run a pass whose inputs and outputs are bound."""
        try:
            self.graph.run_with_iobinding(binding)
        except Exception as error:
            raise self._explain(error) from error

    def out_of_memory(self) -> KvportError:
        """Make the error for a pass or a cache that does not fit."""
        return OutOfMemoryError(f"Out of memory on {self.device}. Use fewer or shorter sequences.")

    def advice(self) -> str:
        """Say what to try when the provider fails on this file, or computes it wrongly."""
        if self.placement.is_cpu:
            return "Try another precision or ONNX Runtime version."
        if FUSED_OPERATORS.isdisjoint(self.manifest.operators):
            return "Try --device cpu, or another driver or ONNX Runtime version."
        if self.placement.provider == CUDA and self.manifest.activations != "float16":
            # Only an export for CUDA keeps within the limits of its kernels, such as the width of a block.
            command = self.placement.export_command(self.manifest, self.file.path)
            return f"Try --device cpu, or export it for CUDA: {command}"
        return "Export it with --standard-ops, or try --device cpu, or another driver or ONNX Runtime version."

    def _explain(self, error: Exception) -> KvportError:
        """Turn what ONNX Runtime raised in a pass into an error for the user."""
        if _is_out_of_memory(error):
            return self.out_of_memory()
        message = f"ONNX Runtime failed on {self.file.path}: {str(error).strip()}"
        return ModelFileError(message if self.placement.is_cpu else f"{message}\n{self.advice()}")


class OutOfMemoryError(KvportError, MemoryError):
    """A model, a cache or a pass needs more memory than there is."""


def has_cuda() -> bool:
    """Say whether the installed ONNX Runtime is the build for CUDA."""
    return CUDA.name in ort.get_available_providers()


def start_sessions(
    path: str | os.PathLike[str], draft: str | os.PathLike[str] | None = None, **placement: Any
) -> list[Session]:
    """Start loading a model and any draft model, and return their sessions without waiting."""
    paths = [path] if draft is None else [path, draft]
    sessions = [Session(each, shares_cores=draft is not None, wait=False, **placement) for each in paths]
    is_auto = placement.get("device", "auto") == "auto" and placement.get("provider") is None
    if is_auto and not has_cuda() and nvidia.has_gpu():
        sessions[0].notices.append(f"Running on cpu. To use this machine's NVIDIA GPU: {CUDA.install_command}")
    return sessions


def _installed_providers(wanted: str | None) -> list[str]:
    """List ONNX Runtime's providers, after registering the wanted one if it is an installed plugin."""
    provider = None if wanted is None else known_provider(wanted)
    if provider and provider.plugin:
        with _LOADING:
            if provider.name not in ort.get_available_providers():
                _register_plugin(provider.plugin)
    return list(ort.get_available_providers())


def _register_plugin(module: str) -> None:
    try:
        ort.register_execution_provider_library(module, importlib.import_module(module).get_library_path())
    except ModuleNotFoundError:
        pass  # `placements` says what to install.
    except Exception as error:
        raise DeviceError(f"The plugin {module} does not load into ONNX Runtime {ort.__version__}: {error}") from error


def _is_out_of_memory(error: Exception) -> bool:
    """ONNX Runtime has no class of exception for this, so its message has to tell."""
    signs = ("bad_alloc", "to allocate", "allocate memory", "out of memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def _operators_on_cpu(graph: ort.InferenceSession) -> set[str]:
    parts = (part for part in graph.get_provider_graph_assignment_info() if part.ep_name == PROVIDERS["cpu"].name)
    return {node.op_type for part in parts for node in part.get_nodes()}


def _create(
    file: ModelFile, options: ort.SessionOptions, placement: Placement, bodies_only: bool
) -> ort.InferenceSession:
    # ONNX Runtime reads weights from this folder alone. Data beside a model is beside its name, even if that is a link.
    path = file.path.absolute() if file.record.get("external_data") else file.path.resolve()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    if not placement.is_cpu:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    elif kernels.instruction_set() and not bodies_only:
        options.register_custom_ops_library(str(kernels.LIBRARY))
    else:  # By default a weight that widens to more than 1 GiB is not widened at load, but in every pass.
        limit = max(2 * file.weights_path.stat().st_size, _DEFAULT_FOLDING_LIMIT)
        options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", str(limit))
    with _untiled_attention() if release(ort.__version__) <= _LAST_SLOW_TILING else nullcontext():
        return ort.InferenceSession(
            mapped_model(file, path.name),
            options,
            [(placement.provider.name, dict(placement.options))],
            enable_fallback=False,
        )


def _options(threads: int | None, prepack: bool, shares_cores: bool, bodies_only: bool) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or 0
    options.enable_mem_pattern = False  # Plans are kept per input shape, and ours changes at every step.
    if not prepack:
        options.add_session_config_entry("session.disable_prepacking", "1")
    if bodies_only and not prepack:  # Widen each 16-bit weight just before its product, and not all at load.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    if shares_cores:  # Each session has its own threads, and by default idle ones spin for longer than a pass takes.
        options.add_session_config_entry("session.intra_op.spin_duration_us", _SHORT_SPIN)
    return options


@contextmanager
def _untiled_attention() -> Iterator[None]:
    """Switch off the CPU's flash attention. Prefill chunks already bound memory, and the plain kernel is faster.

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
    """Keep sessions alive in a forked child. It has none of their threads, and would wait for them for ever."""
    for graph in _LOADED:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_destroy)
