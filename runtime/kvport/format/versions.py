"""The oldest ONNX Runtime that computes a graph rightly, on each provider."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

FLOOR = "1.24"
"""What kvport itself needs."""
EXPERTS = "1.32"
"""The first release on which each activation of the kernels for mixtures was checked."""


class Need(NamedTuple):
    """An operator, or one way of using it, that is missing or wrong before `version`."""

    version: str
    operator: str
    provider: str | None = None
    """None stands for every provider."""
    attribute: str | None = None
    given: int | None = None
    omitted: int | None = None
    """`given` and `omitted` are the numbers of optional inputs."""
    activations: str | None = None

    def applies_to(self, node: Any) -> bool:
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
    Need("1.26", "CausalConvWithState"),
    Need("1.30", "CausalConvWithState", attribute="dilation"),
    Need("1.30", "CausalConvWithState", attribute="channels_last"),
    Need("1.32", "CausalConvWithState", attribute="state_channels_last"),
    Need("1.27", "GroupQueryAttention", attribute="k_quant_type"),
    Need("1.28", "GroupQueryAttention", given=14),  # Norms of the queries and keys.
    Need("1.29", "GroupQueryAttention", attribute="sliding_window_cache"),
    Need("1.32", "GroupQueryAttention", given=16),  # query_seqlens
    Need("1.25", "QMoE", given=14),  # Weights for mixing, apart from those for choosing.
    Need(EXPERTS, "MoE"),
    Need(EXPERTS, "QMoE"),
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
    """The manifest's `oldest_runtime`, for all of a file's `onnx.NodeProto`s."""
    return _newest([need for need in NEEDS if any(map(need.applies_to, nodes))], activations)


def oldest_runtime_by_name(operators: Iterable[str], activations: str) -> dict[str, str]:
    """For a file that does not state it. Such files use no later feature, but may meet any fault of a provider."""
    return _newest([need for need in NEEDS if need.provider and need.operator in operators], activations)


def is_available(version: str, operator: str, *attributes: str) -> bool:
    """Whether this release of ONNX Runtime computes the operator on a CPU, with these attributes."""
    needs = [need for need in NEEDS if need.operator == operator and need.provider is None and need.given is None]
    return all(release(version) >= release(need.version) for need in needs if need.attribute in (None, *attributes))


def release(version: str) -> tuple[int, int]:
    """(1, 32) for 1.32.1."""
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


def _newest(needs: list[Need], activations: str) -> dict[str, str]:
    met = [need for need in needs if need.activations in (None, activations)]
    return {
        provider: max([FLOOR, *(need.version for need in met if need.provider in (None, provider))], key=release)
        for provider in ("cpu", "cuda")
    }
