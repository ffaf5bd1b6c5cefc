"""An exported file, loaded into ONNX Runtime."""

import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout

from kvport.backend.mapping import mapped_model
from kvport.backend.providers import CPU, Placement, placements
from kvport.errors import KvportError, ModelFileError
from kvport.format.model_file import ModelFile, open_model_file

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read once, on import.

import onnxruntime as ort

MAX_THREADS = 1024
_NO_TILING = "ORT_GQA_DISABLE_FLASH_ATTENTION"
_ENVIRONMENT = threading.Lock()
_FATAL_ONLY = 4  # Errors reach the caller as exceptions, and need no log line as well.


class Session:
    """Holds no state of any sequence, so threads may share it."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str = "auto",
        threads: int | None = None,
        provider: str | None = None,
        provider_options: Mapping[str, str] | None = None,
    ) -> None:
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
            raise KvportError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}.")
        self.file = open_model_file(path)
        self.manifest = self.file.manifest
        self.notices: list[str] = []
        choices = placements(device, provider, provider_options or {}, ort.get_available_providers())
        self.placement, self.graph = self._load_first(choices, threads)
        self.device = self.placement.label
        self.logits_width: int = self.graph.get_outputs()[0].shape[-1]

    def _load_first(self, choices: list[Placement], threads: int | None) -> tuple[Placement, ort.InferenceSession]:
        *preferred, last = choices
        for placement in preferred:
            try:
                return placement, self._load(placement, threads)
            except KvportError as error:
                self.notices.append(f"Running on {last.label}. {error}")
        return last, self._load(last, threads)

    def _load(self, placement: Placement, threads: int | None) -> ort.InferenceSession:
        name = placement.provider.name
        if placement.provider.memory == "cuda":
            with redirect_stdout(sys.stderr):  # It prints what it misses.
                ort.preload_dlls()  # Finds the CUDA libraries that pip installed.
        try:
            graph = _create(self.file, threads, (name, dict(placement.options)))
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            if placement == CPU:
                raise ModelFileError(f"ONNX Runtime cannot load {self.file.path}: {error}") from error
            raise placement.unusable(str(error).strip().rstrip(".")) from error
        if name not in graph.get_providers():
            raise placement.unusable("its libraries did not load")
        if not placement.keeps_attention(self.manifest):
            self.notices.append(
                f"This file's attention has no {placement.label} kernel and runs on the CPU. To mend that: "
                f"kvport export {self.manifest.source} {self.file.path.name} {placement.provider.mend}"
            )
        return graph

    def explain(self, error: Exception) -> KvportError:
        """A pass's failure, as one of our errors."""
        if isinstance(error, MemoryError) or any(
            sign in str(error) for sign in ("bad_alloc", "to allocate", "allocate memory")
        ):
            return OutOfMemoryError(f"Out of memory on {self.device}. Use fewer or shorter sequences.")
        return ModelFileError(f"ONNX Runtime failed on {self.file.path}: {error}")


class OutOfMemoryError(KvportError, MemoryError):
    """A pass needs more memory than there is."""


def _create(file: ModelFile, threads: int | None, provider: tuple[str, dict[str, str]]) -> ort.InferenceSession:
    options = _options(threads)
    # ONNX Runtime reads weights from this folder alone. Data beside a model is beside its name, even if that is a link.
    path = file.path.absolute() if file.manifest.external_data else file.path.resolve()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    with _untiled_attention():
        return ort.InferenceSession(mapped_model(file, path.name), options, [provider], enable_fallback=False)


def _options(threads: int | None) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or 0
    options.enable_mem_pattern = False  # Plans are kept per input shape, and ours changes at every step.
    return options


@contextmanager
def _untiled_attention() -> Iterator[None]:
    """Chunks already bound attention's memory, and the CPU's plain kernel is the faster one on them.

    The only switch is this variable, which kernels read when they are made. Other sessions should not see it.
    """
    with _ENVIRONMENT:
        ours = _NO_TILING not in os.environ
        os.environ.setdefault(_NO_TILING, "1")
        try:
            yield
        finally:
            if ours:
                del os.environ[_NO_TILING]
