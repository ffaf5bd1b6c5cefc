"""Chooses one of ONNX Runtime's execution providers, and says what a file needs in order to run well on it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from kvport.backend import nvidia
from kvport.format.versions import FLOOR, oldest_runtime_by_name, release
from kvport_common.errors import DeviceError

if TYPE_CHECKING:
    from kvport.format.manifest import Manifest

FUSED_OPERATORS = frozenset(
    {
        "GroupQueryAttention",
        "LinearAttention",
        "CausalConvWithState",
        "MatMulNBits",
        "GatherBlockQuantized",
        "MoE",
        "QMoE",
    }
)
"""The operators beyond standard ONNX that do most of a model's work. Those that a provider lacks go to the CPU."""


@dataclass(frozen=True)
class Provider:
    """How to install and start a provider. Which kernels it has is not listed: each session reports that."""

    name: str
    package: str
    """The PyPI distribution that brings it. All but plugins install as `onnxruntime`, so only one can be present."""
    plugin: str | None = None
    """The module of a provider that is loaded into the plain `onnxruntime` package."""
    memory: str = "cpu"
    """Where the cache can be kept between passes."""
    options: Mapping[str, str] = field(default_factory=dict)
    """Defaults that differ from the provider's own."""

    @property
    def install_command(self) -> str:
        """The shell command that installs this provider."""
        install = f'pip install "{self.package}"'
        return install if self.plugin or self.package == "onnxruntime" else f"pip uninstall -y onnxruntime && {install}"


PROVIDERS = {
    "cpu": Provider("CPUExecutionProvider", "onnxruntime"),
    # With TF32, float32 products would keep only 10 bits of each operand.
    "cuda": Provider("CUDAExecutionProvider", "onnxruntime-gpu[cuda,cudnn]", memory="cuda", options={"use_tf32": "0"}),
    "webgpu": Provider("WebGpuExecutionProvider", "onnxruntime-ep-webgpu", plugin="onnxruntime_ep_webgpu"),
    "openvino": Provider("OpenVINOExecutionProvider", "onnxruntime-openvino"),
    "directml": Provider("DmlExecutionProvider", "onnxruntime-directml"),
}
CUDA = PROVIDERS["cuda"]


@dataclass(frozen=True)
class Placement:
    """A provider with its options, under the label that messages use."""

    label: str
    provider: Provider
    options: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_cpu(self) -> bool:
        """Whether the provider is ONNX Runtime's own for the CPU."""
        return self.provider == PROVIDERS["cpu"]

    @property
    def device_index(self) -> int:
        """The number of the card, from 0."""
        return int(self.options.get("device_id", 0))

    def cache_memory(self, left_to_cpu: Collection[str]) -> tuple[str, int]:
        """Choose the device for the cache. Where attention runs on the CPU, every pass would copy it there and back."""
        if self.provider.memory == "cpu" or "GroupQueryAttention" in left_to_cpu:
            return "cpu", 0
        return self.provider.memory, self.device_index

    def unusable(self, why: str) -> DeviceError:
        """Make the error for a provider that does not start."""
        return DeviceError(
            f"{self.label} cannot be used: {why}. It needs its hardware and driver, and "
            f"`{self.provider.install_command}`. Or run with --device cpu."
        )

    def require_version(self, manifest: Manifest, installed: str) -> None:
        """Refuse an ONNX Runtime that is too old for the file on this provider."""
        stated = manifest.oldest_runtime or oldest_runtime_by_name(manifest.operators, manifest.activations)
        oldest = stated.get("cuda" if self.provider == CUDA else "cpu", FLOOR)
        if release(installed) >= release(oldest):
            return
        package = "onnxruntime" if self.provider.plugin else self.provider.package
        advice = f'Run: pip install -U "{package}>={oldest}"'
        if not self.is_cpu and self.provider != CUDA:  # Their packages lag behind.
            advice = f"Upgrade {package} if it has such a release, or export with --standard-ops."
        raise DeviceError(
            f"This file needs ONNX Runtime {oldest} or later on {self.label}: {installed} lacks one of its "
            f"operators, or computes it wrongly. {advice}"
        )

    def require_card(self, manifest: Manifest) -> None:
        """Refuse a GPU that is too old for one of the file's kernels."""
        if self.provider != CUDA or not manifest.cuda_capability:
            return
        if (found := nvidia.compute_capability(self.device_index)) < manifest.cuda_capability:
            raise DeviceError(
                f"This file needs a GPU of compute capability {manifest.cuda_capability / 10} or more, and "
                f"{self.label} has {found / 10}. Export it with --device cuda --standard-ops."
            )

    def speed_notice(self, manifest: Manifest, path: Path, left_to_cpu: Collection[str]) -> str | None:
        """Say why the file is slow on this provider, if it is, and which export would be faster."""
        is_cpu_file = manifest.activations == "float32" and (manifest.calls_own_kernels or manifest.precision != "fp32")
        if left_to_cpu:
            reason = (
                f"{self.label} has no kernel for this file's {', '.join(sorted(left_to_cpu))}, so the CPU does that."
            )
        elif self.provider == CUDA and is_cpu_file:
            reason = "This file was exported for a CPU, and computes in float32."
        else:
            return None
        if self.provider == CUDA and manifest.activations == "float16":
            return reason
        return f"{reason} For more speed there: {self.export_command(manifest, path)}"

    def export_command(self, manifest: Manifest, path: Path) -> str:
        """Return the command that exports the file's source for this provider."""
        flags = ["--device", "cuda"] if self.provider == CUDA else ["--standard-ops"]
        output = f"{path.stem}-{flags[-1].lstrip('-')}.onnx"
        if manifest.precision in ("int8", "int4"):
            flags += ["--precision", manifest.precision]
        return shlex.join(["kvport", "export", manifest.source, output, *flags])


CPU = Placement("cpu", PROVIDERS["cpu"])


def placements(
    device: str, provider: str | None, options: Mapping[str, str], installed: Sequence[str]
) -> list[Placement]:
    """List where to try to run, best first. There is more than one place only for `auto`."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", str(device)):
        raise DeviceError(f"Unknown device {device!r}. Use auto, cpu, cuda or cuda:N.")
    if provider is not None and device != "auto":
        raise DeviceError("Give a device or a provider, not both.")
    if provider is None and device == "auto":
        if options:
            raise DeviceError("Provider options need a provider or a device.")
        return [_on_device("cuda", {}), CPU] if CUDA.name in installed else [CPU]
    chosen = _on_device(device, options) if provider is None else _on_provider(provider, options, installed)
    if chosen.provider.name not in installed:
        raise chosen.unusable(f"this ONNX Runtime has no {chosen.provider.name}")
    return [chosen]


def is_cuda(device: str, provider: str | None) -> bool:
    """Say whether these arguments of `kvport.load` ask for CUDA by name."""
    return device.startswith("cuda") if provider is None else known_provider(provider) == CUDA


def known_provider(name: str) -> Provider | None:
    """Look a provider up by its key in the table or by ONNX Runtime's name for it, in any case."""
    return next((one for key, one in PROVIDERS.items() if _short(name) in (key, _short(one.name))), None)


def _on_device(device: str, options: Mapping[str, str]) -> Placement:
    kind, _, index = device.partition(":")
    if kind == "cpu":
        return Placement("cpu", PROVIDERS["cpu"], options)
    index = index or str(options.get("device_id", 0))
    if not index.isdecimal():
        raise DeviceError(f"The provider option device_id must be a whole number, not {index!r}.")
    chosen = {**CUDA.options, **options, "device_id": index}
    if not int(index):  # It is the default, and naming it can make ONNX Runtime log a warning.
        del chosen["device_id"]
    return Placement(f"cuda:{int(index)}", CUDA, chosen)


def _on_provider(name: str, options: Mapping[str, str], installed: Sequence[str]) -> Placement:
    others = (Provider(full, "onnxruntime") for full in installed if _short(full) == _short(name))
    provider = known_provider(name) or next(others, None)
    if provider is None:
        raise DeviceError(f"Unknown provider {name!r}. Installed: {', '.join(installed)}.")
    return _on_device("cuda", options) if provider == CUDA else Placement(_short(name), provider, options)


def _short(name: str) -> str:
    return name.lower().removesuffix("executionprovider")
