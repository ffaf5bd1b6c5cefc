"""Lists what each provider's kernels accept. Past a limit, lowering writes other operators."""

from dataclasses import dataclass, replace
from math import inf


@dataclass(frozen=True)
class KernelLimits:
    """The cases that one provider's kernels compute rightly and quickly. The defaults are the CPU's."""

    # GroupQueryAttention. Past these limits, attention is written in standard operators.
    widest_head: float = inf
    widest_head_with_sinks: float = inf
    takes_bias_with_sinks: bool = True

    # LinearAttention. Past these, it becomes a Scan.
    widest_linear_head: float = inf
    shared_memory: float = inf
    """The bytes in which the kernel keeps one head's state."""

    # MatMulNBits. `fitting.py` splits and pads matrices to meet these.
    rounds_activations: bool = True
    """Whether packed weights have a faster kernel that rounds activations to 8 bits. QMoE then has one too."""
    widest_4_bit_block: int = 256
    row_multiple: int = 1
    needs_whole_8_bit_blocks: bool = False

    # QMoE. `fitting.py` splits blocks to meet these, and dequantizes experts that cannot meet them.
    expert_blocks: tuple[int, ...] = (256, 128, 64, 32, 16)
    expert_width_multiple: int = 1
    needs_even_expert_blocks: bool = False
    """Whether each row of a matrix with 4-bit zero points needs an even number of blocks."""


CPU = KernelLimits()

# From the source of ONNX Runtime's CUDA provider, and from its release 1.32 over stand-in libraries.
CUDA = KernelLimits(
    widest_head=512,  # Wider is an error.
    widest_head_with_sinks=256,  # Only flash attention reads the sinks. The kernel for wider heads ignores them.
    takes_bias_with_sinks=False,  # An error.
    widest_linear_head=1024,  # Each channel is a thread of one block.
    shared_memory=99 << 10,  # What every card has from compute capability 8.0 on.
    rounds_activations=False,
    widest_4_bit_block=128,  # Wider is an error in every decode step.
    row_multiple=8,  # Otherwise every decode step dequantizes the whole matrix,
    needs_whole_8_bit_blocks=True,  # and so it does with a partial last block.
    expert_blocks=(128, 64, 32),
    expert_width_multiple=64,  # Otherwise an error.
    needs_even_expert_blocks=True,  # Otherwise later experts silently read the wrong zero points.
)
CUDA_FLOAT32 = replace(CUDA, widest_head=0, expert_blocks=())
"""CUDA has no float32 kernel for GroupQueryAttention or QMoE, and would hand them to the CPU."""

AMPERE = 80
"""The compute capability from which CUDA has flash attention, MoE and QMoE, and more than `TURING_SHARED_MEMORY`."""
TURING_SHARED_MEMORY = 64 << 10
