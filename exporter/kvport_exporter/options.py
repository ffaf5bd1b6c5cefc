"""What a caller may say about the file to be made."""

import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvport.format.manifest import Precision
from kvport.text_input import read_text
from kvport_exporter.errors import ExportError
from kvport_models import LoadOptions

MAX_KL: dict[Precision, float] = {"fp32": 0.01, "fp16": 0.01, "int8": 0.05, "int4": 0.5}


class ExportOptions(BaseModel):
    """The flags of `kvport export` that are not about loading."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    precision: Precision | None = None
    """fp32, or fp16 for CUDA."""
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
        return self.precision or ("fp16" if self.device == "cuda" else "fp32")

    @property
    def is_exact(self) -> bool:
        """Whether the float32 file that is verified is also the one that ships."""
        return self.chosen_precision == "fp32" and not self.kv_cache

    @property
    def phases(self) -> int:
        """Loading, the float file, and samples. Then, unless that file ships, a smaller one and its trials."""
        return 3 if self.is_exact else 5

    @property
    def packs(self) -> bool:
        return self.chosen_precision in ("int8", "int4")

    @property
    def calibrates(self) -> bool:
        return self.packs and self.calibration != "none"

    @property
    def half_activations(self) -> bool:
        """A CPU computes in float32, so there fp16 is for the weights alone. Portable files may be for a GPU."""
        is_portable = self.standard_ops or self.layout == "folder"
        return (
            self.chosen_precision != "fp32"
            if self.device == "cuda"
            else self.chosen_precision == "fp16" and is_portable
        )

    @property
    def float_on_cuda(self) -> bool:
        """CUDA has no float32 kernel for fused attention, and would hand it to the CPU."""
        return self.device == "cuda" and self.chosen_precision == "fp32"

    @property
    def kl_limit(self) -> float:
        limits = [limit for limit in (self.max_kl, self.target_kl) if limit is not None]
        return min(limits, default=self.default_kl_limit)

    @property
    def default_kl_limit(self) -> float:
        return max(MAX_KL[self.chosen_precision], MAX_KL[self.kv_cache or "fp32"])


def split_options(options: dict[str, Any]) -> tuple[LoadOptions, ExportOptions]:
    loading = {field.name for field in fields(LoadOptions)}
    given = {name: value for name, value in options.items() if value is not None}
    for name in ("allow_missing", "ignore_key", "ignore_setting", "eos_token_id"):
        if isinstance(given.get(name), str | int):
            given[name] = (given[name],)
    if "chat_template" in given:
        given["chat_template"] = read_text(Path(given["chat_template"]))
    if "script_args" in given:
        args = given["script_args"]
        given["script_args"] = tuple(shlex.split(args) if isinstance(args, str) else map(str, args))
    try:
        wanted = ExportOptions(**{name: value for name, value in given.items() if name not in loading})
    except ValidationError as error:
        first = error.errors()[0]
        problem = "There is no such option" if first["type"] == "extra_forbidden" else first["msg"]
        raise ExportError(f"{first['loc'][0]}={first['input']!r}: {problem}.") from None
    if wanted.calibration_text and not (wanted.calibrates or wanted.kv_cache):
        raise ExportError("--calibration-text needs --precision int4 or int8, and does not go with --calibration none.")
    plain = wanted.standard_ops or wanted.layout == "folder" or wanted.cache == "none" or wanted.device == "cuda"
    if wanted.kv_cache and plain:
        raise ExportError(
            "--kv-cache int8 does not go with --standard-ops, --layout folder, --cache none or --device cuda."
        )
    if wanted.target_kl and not (wanted.calibrates and wanted.precision == "int4"):
        raise ExportError("--target-kl needs --precision int4, and does not go with --calibration none.")
    if wanted.calibration_text:
        read_text(wanted.calibration_text)  # A missing file should not take minutes to show.
    return LoadOptions(**{name: value for name, value in given.items() if name in loading}), wanted
