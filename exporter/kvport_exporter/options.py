"""Defines the options of an export, and checks that they go together."""

import shlex
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvport.format.manifest import Precision
from kvport.text_input import read_text
from kvport_exporter.errors import ExportError
from kvport_models import LoadOptions

MAX_KL: dict[Precision, float] = {"fp32": 0.01, "fp16": 0.01, "int8": 0.05, "int4": 0.5}
"""The default of `--max-kl` for each precision."""


class ExportOptions(BaseModel):
    """The flags of `kvport export` that are not about loading."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    precision: Precision | None = None
    """By default fp32, or fp16 for CUDA."""
    device: Literal["cpu", "cuda"] = "cpu"
    standard_ops: bool = False
    cache: Literal["auto", "none"] = "auto"
    """`none` writes the plain forward pass, with no attempt at a cache."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """For torch and for ONNX Runtime, while exporting."""
    layout: Literal["file", "folder"] = "file"
    calibration: Literal["auto", "none"] = "auto"
    calibration_text: Path | None = None
    quantization_data_file: Path | None = None
    max_kl: float | None = Field(default=None, ge=0)
    target_kl: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    kv_cache: Literal["int8"] | None = None

    @property
    def chosen_precision(self) -> Precision:
        """The precision that was given, or else the device's default."""
        return self.precision or ("fp16" if self.device == "cuda" else "fp32")

    @property
    def is_exact(self) -> bool:
        """Whether the float32 file that is verified is also the one that ships."""
        return self.chosen_precision == "fp32" and not self.kv_cache

    @property
    def phases(self) -> int:
        """How many phases progress counts: loading, the float file, samples, and for a smaller file two more."""
        return 3 if self.is_exact else 5

    @property
    def packs(self) -> bool:
        """Whether weights are quantized to integer codes."""
        return self.chosen_precision in ("int8", "int4")

    @property
    def calibrates(self) -> bool:
        """Whether the quantization of weights is calibrated on samples."""
        return self.packs and self.calibration != "none"

    @property
    def half_activations(self) -> bool:
        """Whether activations are float16. For a CPU only weights are, but a portable file may run on a GPU."""
        if self.device == "cuda":
            return self.chosen_precision != "fp32"
        return self.chosen_precision == "fp16" and (self.standard_ops or self.layout == "folder")

    @property
    def float_on_cuda(self) -> bool:
        """Whether the file is float32 for CUDA, whose fused attention has no such kernel and would run on the CPU."""
        return self.device == "cuda" and self.chosen_precision == "fp32"

    @property
    def kl_limit(self) -> float:
        """The largest KL at which the file is still written."""
        limits = [limit for limit in (self.max_kl, self.target_kl) if limit is not None]
        return min(limits, default=self.default_kl_limit)

    @property
    def default_kl_limit(self) -> float:
        """The limit for the coarser of the weights' and the KV cache's precisions."""
        return max(MAX_KL[self.chosen_precision], MAX_KL[self.kv_cache or "fp32"])


def split_options(options: dict[str, Any]) -> tuple[LoadOptions, ExportOptions]:
    """Check the keywords of `export`, and sort them into those for loading and those for the file. None is unset."""
    loading = {field.name for field in fields(LoadOptions)}
    given = {name: value for name, value in options.items() if value is not None}
    for name in ("allow_missing", "ignore_key", "ignore_setting", "eos_token_id"):
        if isinstance(given.get(name), str | int):
            given[name] = (given[name],)
    if "chat_template" in given:
        given["chat_template"] = read_text(Path(given["chat_template"]))
    if "script_args" in given:
        given["script_args"] = _arguments(given["script_args"])
    try:
        wanted = ExportOptions(**{name: value for name, value in given.items() if name not in loading})
    except ValidationError as error:
        first = error.errors()[0]
        problem = "There is no such option" if first["type"] == "extra_forbidden" else first["msg"]
        raise ExportError(f"{first['loc'][0]}={first['input']!r}: {problem}.") from None
    _require_compatible(wanted)
    # A missing or empty file should not take minutes to show.
    if wanted.calibration_text and not read_text(wanted.calibration_text):
        raise ExportError(f"{wanted.calibration_text} holds fewer than two tokens. Give a longer text.")
    return LoadOptions(**{name: value for name, value in given.items() if name in loading}), wanted


def _arguments(given: str | Iterable[object]) -> tuple[str, ...]:
    """Read a script's arguments from a list, or from one string as a shell would."""
    try:
        return tuple(shlex.split(given) if isinstance(given, str) else map(str, given))
    except ValueError as error:
        raise ExportError(f"The script's arguments {given!r} cannot be split: {error}.") from None


def _require_compatible(options: ExportOptions) -> None:
    if options.calibration_text and not (options.calibrates or options.kv_cache):
        raise ExportError("--calibration-text needs --precision int4 or int8, and does not go with --calibration none.")
    is_portable = options.standard_ops or options.layout == "folder"
    if options.kv_cache and (is_portable or options.cache == "none" or options.device == "cuda"):
        raise ExportError(
            "--kv-cache int8 does not go with --standard-ops, --layout folder, --cache none or --device cuda."
        )
    if options.target_kl and not (options.calibrates and options.precision == "int4"):
        raise ExportError("--target-kl needs --precision int4, and does not go with --calibration none.")
