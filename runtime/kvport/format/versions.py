"""Finds the oldest ONNX Runtime that computes a graph correctly, on each provider."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

FLOOR = "1.24"
"""The oldest release that kvport itself runs on."""
EXPERTS = "1.32"
"""The first release on which each activation of the mixture-of-experts kernels was checked."""
CUDA_KERNELS = "1.32"
"""The first release on which CUDA's kernels for recurrences, attention biases and sinks were checked."""


class Need(NamedTuple):
    """An operator, or one way of using it, that is missing or wrong before `version`."""

    version: str
    operator: str
    provider: str | None = None
    """None stands for every provider."""
    attribute: str | None = None
    given: int | None = None
    omitted: int | None = None
    """`given` and `omitted` are the indices of optional inputs that the node has, and that it lacks."""
    activations: str | None = None
    """It holds only for graphs with activations of this type."""

    def applies_to(self, node: Any) -> bool:
        """Return whether an `onnx.NodeProto` uses the operator in this way."""
        inputs = {number for number, name in enumerate(node.input) if name}
        return (
            node.op_type == self.operator
            and self.attribute in {None, *(attribute.name for attribute in node.attribute)}
            and self.given in {None, *inputs}
            and self.omitted not in inputs
        )


NEEDS = (
    # From the operator schemas and the CPU's kernel lists of the releases 1.24 to 1.32.
    Need("1.26", "LinearAttention"),
    Need("1.30", "CausalConvWithState"),  # The exporter always sets `channels_last`, which came with this release.
    Need("1.27", "GroupQueryAttention", attribute="k_quant_type"),
    Need("1.29", "GroupQueryAttention", attribute="sliding_window_cache"),
    Need(EXPERTS, "MoE"),
    Need(EXPERTS, "QMoE"),
    Need(CUDA_KERNELS, "LinearAttention", "cuda"),
    Need(CUDA_KERNELS, "CausalConvWithState", "cuda"),
    Need(CUDA_KERNELS, "GroupQueryAttention", "cuda", given=10, activations="float16"),  # A bias.
    Need(CUDA_KERNELS, "GroupQueryAttention", "cuda", given=11, activations="float16"),  # Sinks.
    # From ONNX Runtime's source and issue tracker. Before these versions:
    # the variance was summed in float16, and overflowed;
    Need("1.27", "SkipSimplifiedLayerNormalization", "cuda", activations="float16"),
    Need("1.27", "SkipLayerNormalization", "cuda", activations="float16"),
    # a bias was an error;
    Need("1.28", "MatMulNBits", "cuda", given=5),
    # and the zero point was 0 by default, where the CPU's is the middle code. 1.29 is not known to be right.
    Need("1.30", "GatherBlockQuantized", "cuda", omitted=3),
)


def oldest_runtime(nodes: Sequence[Any], activations: str) -> dict[str, str]:
    """Work out the manifest's `oldest_runtime` from all of a file's `onnx.NodeProto`s."""
    return _newest([need for need in NEEDS if any(map(need.applies_to, nodes))], activations)


def oldest_runtime_by_name(operators: Iterable[str], activations: str) -> dict[str, str]:
    """Work it out from the operators' names, for a file of format 1, which does not state it.

    Such files use no later feature, but may meet any fault that a provider has in one of their operators.
    """
    faults = [need for need in NEEDS if need.provider and need.version != CUDA_KERNELS]
    return _newest([need for need in faults if need.operator in operators], activations)


def is_available(version: str, operator: str, *attributes: str) -> bool:
    """Return whether this release of ONNX Runtime computes the operator on a CPU, with these attributes."""
    needs = [need for need in NEEDS if need.operator == operator and need.provider is None]
    return all(release(version) >= release(need.version) for need in needs if need.attribute in (None, *attributes))


def release(version: str) -> tuple[int, int]:
    """Parse a version into numbers that compare: (1, 32) for 1.32.1."""
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def _newest(needs: list[Need], activations: str) -> dict[str, str]:
    met = [need for need in needs if need.activations in (None, activations)]
    return {
        provider: max([FLOOR, *(need.version for need in met if need.provider in (None, provider))], key=release)
        for provider in ("cpu", "cuda")
    }
