"""What differs between ONNX Runtime's execution providers."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvport.format.versions import FLOOR, oldest_runtime_by_name, release
from kvport_common.errors import DeviceError

if TYPE_CHECKING:
    from kvport.format.manifest import Manifest


@dataclass(frozen=True)
class Provider:
    name: str
    package: str
    """The PyPI distribution that brings it. They all install as `onnxruntime`, so only one can be present."""
    memory: str = "cpu"
    """Where the cache is kept between steps."""
    attention_types: tuple[str, ...] = ()
    """The activation types for which it has a GroupQueryAttention kernel."""
    mend: str = "--standard-ops"
    """The export flags that keep attention on this provider."""


# Attention types are from ONNX Runtime: the CPU's from its kernel registry, CUDA's from the kernels that are compiled
# into onnxruntime-gpu 1.32. The others have not been checked.
PROVIDERS = {
    "cpu": Provider("CPUExecutionProvider", "onnxruntime", attention_types=("float32", "float16")),
    "cuda": Provider("CUDAExecutionProvider", "onnxruntime-gpu[cuda,cudnn]", "cuda", ("float16",), "--device cuda"),
    "directml": Provider("DmlExecutionProvider", "onnxruntime-directml", attention_types=("float32", "float16")),
    "openvino": Provider("OpenVINOExecutionProvider", "onnxruntime-openvino"),
    "coreml": Provider("CoreMLExecutionProvider", "onnxruntime"),
}


@dataclass(frozen=True)
class Placement:
    """A provider with its options."""

    label: str
    provider: Provider
    options: Mapping[str, str] = field(default_factory=dict)

    def cache_memory(self, manifest: Manifest) -> tuple[str, int]:
        """Choose the device for the cache. Where attention runs on the CPU, every pass would copy it there and back."""
        if self.provider.memory == "cpu" or not self.keeps_attention(manifest):
            return "cpu", 0
        return self.provider.memory, int(self.options.get("device_id", 0))

    def unusable(self, why: str) -> DeviceError:
        return DeviceError(
            f"{self.label} cannot be used: {why}. It needs its hardware and driver, and "
            f'`pip uninstall -y onnxruntime && pip install "{self.provider.package}"`. Or run with --device cpu.'
        )

    def require_version(self, manifest: Manifest, installed: str) -> None:
        stated = manifest.oldest_runtime or oldest_runtime_by_name(manifest.operators, manifest.activations)
        oldest = stated.get(self.provider.memory, FLOOR)
        if release(installed) < release(oldest):
            raise DeviceError(
                f"This file needs ONNX Runtime {oldest} or later on {self.label}: {installed} lacks one of its "
                f'operators, or computes it wrongly. Run: pip install -U "{self.provider.package}>={oldest}"'
            )

    def keeps_attention(self, manifest: Manifest) -> bool:
        fused = "GroupQueryAttention" in manifest.operators
        return not fused or manifest.activations in self.provider.attention_types


CPU = Placement("cpu", PROVIDERS["cpu"])


def placements(
    device: str, provider: str | None, options: Mapping[str, str], installed: Sequence[str]
) -> list[Placement]:
    """Where to try to run, best first. There is more than one only for `auto`."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", str(device)):
        raise DeviceError(f"Unknown device {device!r}. Use auto, cpu, cuda or cuda:N.")
    if provider is not None and device != "auto":
        raise DeviceError("Give a device or a provider, not both.")
    if provider is None and device == "auto":
        if options:
            raise DeviceError("Provider options need a provider or a device.")
        return [Placement("cuda:0", PROVIDERS["cuda"]), CPU] if PROVIDERS["cuda"].name in installed else [CPU]
    chosen = _named(provider, options, installed) if provider is not None else _device(device, options)
    if chosen.provider.name not in installed:
        raise chosen.unusable(f"this ONNX Runtime has no {chosen.provider.name}")
    return [chosen]


def is_cuda(device: str, provider: str | None) -> bool:
    return device.startswith("cuda") if provider is None else _short(provider) == "cuda"


def _device(device: str, options: Mapping[str, str]) -> Placement:
    kind, _, index = device.partition(":")
    if kind == "cpu":
        return Placement("cpu", PROVIDERS["cpu"], options)
    return Placement(f"cuda:{int(index or 0)}", PROVIDERS["cuda"], {**options, "device_id": index or "0"})


def _named(name: str, options: Mapping[str, str], installed: Sequence[str]) -> Placement:
    known = {_short(full): Provider(full, "onnxruntime") for full in installed}
    known |= {_short(provider.name): provider for provider in PROVIDERS.values()} | PROVIDERS
    if _short(name) not in known:
        raise DeviceError(f"Unknown provider {name!r}. Installed: {', '.join(installed)}.")
    return Placement(_short(name), known[_short(name)], options)


def _short(name: str) -> str:
    return name.lower().removesuffix("executionprovider")
