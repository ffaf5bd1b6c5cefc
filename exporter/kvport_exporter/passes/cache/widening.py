"""Steps before a region that have to be in it, because they tie its inputs together.

A region is tried on independent inputs. Given `rate * key` and `rate * value` apart, it would be no delta rule.
"""

from collections import Counter

from kvport_exporter.ir.graph import region as reached_from
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Elementwise, Expand, Ids, Layout, kind_of
from kvport_exporter.passes.cache.mixing import has_one_length
from kvport_exporter.passes.cache.region import Region


def laid_out_from(node: Node) -> list[Node]:
    """The node, and back through its reshapes and permutations to the one that they rearrange."""
    chain = [node]
    while isinstance(last := chain[-1], Layout) and not isinstance(last, Expand) and has_one_length(last.x):
        chain.append(last.x)
    return chain


def shared_gates(region: Region) -> set[Node]:
    """Products that spread one gate over several inputs."""
    gated = [(chain, gate) for chain in map(laid_out_from, region.sources) if (gate := _gate_of(chain[-1]))]
    products = Counter(gate for _, gate in {(chain[-1], gate) for chain, gate in gated})
    return {step for chain, gate in gated if products[gate] > 1 for step in chain}


def _gate_of(node: Node) -> Node | None:
    narrower = [x for x in node.inputs if x.shape != node.shape]
    is_gated = kind_of(node) == "mul" and len(narrower) == 1 and all(x.dependent for x in node.inputs)
    return laid_out_from(narrower[0])[-1] if is_gated else None


def first_turn(region: Region) -> set[Node]:
    """What a loop computes for each token before it first shifts them."""

    def is_looped(node: Node) -> bool:
        return node.dependent and isinstance(node, Elementwise) and node.loop is not None

    return {step for source in region.sources for step in reached_from(source, is_looped)[0]}


def shared_layouts(region: Region) -> set[Node]:
    """What makes two inputs of one tensor, such as keys and their transpose."""
    chains = [laid_out_from(source) for source in region.sources]
    ends = Counter(chain[-1] for chain in chains)
    meeting = Counter(step for chain in chains for step in chain)
    return {step for chain in chains for step in chain if meeting[step] < ends[chain[-1]]}


def counting_steps(region: Region) -> set[Node]:
    """What computes its whole numbers. An index looks back only because of how it was made."""

    def counts(node: Node) -> bool:
        return node.dependent and not node.dtype.is_floating_point and not isinstance(node, Ids)

    return {step for source in region.sources for step in reached_from(source, counts)[0]}
