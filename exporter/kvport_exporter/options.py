"""What a caller may say about the file to be made."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from kvport.manifest import Precision

MAX_KL: dict[Precision, float] = {"fp32": 0.01, "fp16": 0.01, "int8": 0.05, "int4": 0.5}


class ExportOptions(BaseModel):
    """The flags of `kvport export` that are not about loading."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    precision: Precision | None = None
    """fp32, or fp16 for CUDA."""
    device: Literal["cpu", "cuda"] = "cpu"
    standard_ops: bool = False
    layout: Literal["file", "folder"] = "file"
    calibration: Literal["auto", "none"] = "auto"
    calibration_text: Path | None = None
    max_kl: float | None = Field(default=None, ge=0)

    @property
    def chosen_precision(self) -> Precision:
        return self.precision or ("fp16" if self.device == "cuda" else "fp32")

    @property
    def half_activations(self) -> bool:
        return self.chosen_precision == "fp16" or (self.device == "cuda" and self.chosen_precision != "fp32")

    @property
    def kl_limit(self) -> float:
        return MAX_KL[self.chosen_precision] if self.max_kl is None else self.max_kl
