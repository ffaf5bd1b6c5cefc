"""Lists the passes that turn a traced graph into one that is ready to be written, and runs them in order."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from kvport.format.manifest import Findings
from kvport_exporter.capture.trace import Trace
from kvport_exporter.errors import InternalError, Unsupported, reporting_internal_errors
from kvport_exporter.ir.analysis.masks import masks_outweigh_scores
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.layers import Experts, Norm
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import ACTIVATIONS, Take, kind_of
from kvport_exporter.ir.printing import dump_graph
from kvport_exporter.ir.simplify import simplify
from kvport_exporter.ir.stateful import AppendToCache, Attention, has_fixed_state
from kvport_exporter.onnx.registry import can_lower
from kvport_exporter.passes.cache.kv_cache import add_kv_cache, lay_out_states, weak_masks
from kvport_exporter.passes.cache.states import add_states
from kvport_exporter.passes.cache.tables import store_tables
from kvport_exporter.passes.fuse.activations import fuse_activations
from kvport_exporter.passes.fuse.attention import fuse_attention, join_single_heads
from kvport_exporter.passes.fuse.experts import fuse_experts
from kvport_exporter.passes.fuse.last_positions import keep_last_in_experts, keep_last_positions
from kvport_exporter.passes.fuse.norms import fuse_norms
from kvport_exporter.passes.fuse.recurrences import simplify_recurrences
from kvport_exporter.verify.inputs import Chosen

Method = Literal["with a cache", "with a partial cache", "without a cache", "as a fixed window"]
CACHED: tuple[Method, ...] = ("with a cache", "with a partial cache")


@dataclass(frozen=True)
class Candidate:
    """A graph that has yet to be verified, and what is known about it."""

    logits: Node
    trace: Trace
    method: Method
    findings: Findings
    chosen: Chosen
    batched: bool
    fuses_experts: bool = False
    """Whether the file's target has a kernel for mixtures of experts."""
    positions: Node | None = None
    """The `position_ids` input, once the cache has been added."""
    unbounded: bool = False
    unfused_attention: int = 0
    fusions: tuple[str, ...] = ()
    """The optional passes that changed the graph."""
    switched_off: Mapping[str, str] = field(default_factory=dict)
    """The optional passes that are left out, each with the reason."""
    before_quantization: Node | None = None
    """The graph whose weights are to be quantized, which the last passes have not changed."""
    notes: list[str] = field(default_factory=list)
    proven: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)

    @property
    def context(self) -> int:
        """The longest text that the file takes."""
        return self.trace.context

    @property
    def cached(self) -> bool:
        """Whether the graph computes only the new positions."""
        return self.method in CACHED

    @property
    def cache(self) -> Literal["kv", "state", "none"]:
        """The kind of cache, as the manifest names it."""
        return "none" if not self.cached else "state" if any(map(_is_state, walk(self.logits))) else "kv"

    @property
    def fused(self) -> dict[str, int]:
        """The counts of the fused operators, for the report."""
        nodes = walk(self.logits)
        kinds = Counter(map(kind_of, nodes))
        attention = [node for node in nodes if isinstance(node, Attention)]
        mixtures = sum(isinstance(node, Experts) for node in nodes)
        return {
            "attention": len(attention),
            "attention_unfused": self.unfused_attention,
            "packed_qkv": sum(len(node.projections) == 1 for node in attention),
            "rotary": sum(bool(node.rotary) for node in attention),
            "norms": sum(isinstance(node, Norm) for node in nodes),
            "activations": sum(kinds[kind] for kind in ACTIVATIONS),
            **({"experts": mixtures} if mixtures else {}),
        }


@dataclass(frozen=True)
class Pass:
    """One rewrite of a candidate, which runs if `when` holds."""

    name: str
    run: Callable[[Candidate], Candidate]
    when: Callable[[Candidate], bool] = lambda candidate: True
    optional: bool = False
    """It only makes the file faster. If it fails, or makes verification fail, it is switched off alone."""
    after_quantization: bool = False
    """Quantization needs the graph from before this pass, which then runs on the quantized graph."""


def _on_graph(*rewrites: Callable[[Node], Node]) -> Callable[[Candidate], Candidate]:
    """Make a pass of functions from graph to graph."""

    def run(candidate: Candidate) -> Candidate:
        logits = candidate.logits
        for rewrite in rewrites:
            logits = rewrite(logits)
        return replace(candidate, logits=logits)

    return run


def _add_states(candidate: Candidate) -> Candidate:
    logits, run_again = add_states(candidate.logits, candidate.trace, candidate.method == "with a partial cache")
    notes = [f"The ops from {place} run again on the whole text for each token." for place in dict.fromkeys(run_again)]
    return replace(candidate, logits=logits, notes=candidate.notes + notes)


def _add_kv_cache(candidate: Candidate) -> Candidate:
    logits, positions = add_kv_cache(candidate.logits, candidate.context)
    proven, assumed, masks = list(candidate.proven), list(candidate.assumed), weak_masks(logits)
    if masks and masks_outweigh_scores(logits, positions, candidate.context):
        proven.append(f"By the weights, no attention score can overcome the finite mask ({next(iter(masks))}).")
    elif masks:
        assumed.append(
            f"One query's attention scores differ by well under {min(masks.values()):,.0f}, the size of the mask "
            f"({next(iter(masks))}). Past that, the original reads later tokens. A mask of -inf has no such limit."
        )
    return replace(candidate, logits=logits, positions=positions, proven=proven, assumed=assumed)


def _fuse_attention(candidate: Candidate) -> Candidate:
    assert candidate.positions
    logits, declined = fuse_attention(candidate.logits, candidate.positions, candidate.context)
    notes = [f"Attention keeps standard operators, as {why}." for why in dict.fromkeys(declined)]
    return replace(candidate, logits=logits, unfused_attention=len(declined), notes=candidate.notes + notes)


def _lay_out_states(candidate: Candidate) -> Candidate:
    assert candidate.positions
    logits = lay_out_states(candidate.logits, candidate.positions.shape[0])
    nodes = walk(logits)
    has_limit = any(isinstance(node, Attention | AppendToCache) or _reads_table(node) for node in nodes)
    return replace(
        candidate, logits=logits, unbounded=candidate.unbounded and any(map(_is_state, nodes)) and not has_limit
    )


def _store_tables(candidate: Candidate) -> Candidate:
    return replace(candidate, logits=store_tables(candidate.logits, candidate.context, can_lower))


PASSES = (
    Pass("norms", _on_graph(fuse_norms, simplify), optional=True),
    Pass("activations", _on_graph(fuse_activations, simplify), optional=True),
    Pass("tables", _store_tables, when=lambda candidate: not candidate.cached),
    Pass("state", _add_states, when=lambda candidate: candidate.cached),
    Pass("cache", _add_kv_cache, when=lambda candidate: candidate.cached),
    Pass("attention", _fuse_attention, when=lambda candidate: candidate.cached, optional=True),
    Pass("state-layout", _lay_out_states, when=lambda candidate: candidate.cached),
    Pass("single-heads", _on_graph(join_single_heads, simplify), lambda candidate: candidate.cached, optional=True),
    Pass(
        "recurrences",
        _on_graph(simplify_recurrences),
        when=lambda candidate: candidate.cache == "state",
        optional=True,
    ),
    Pass("last-positions", _on_graph(keep_last_positions)),
    Pass(
        "experts",
        _on_graph(fuse_experts, keep_last_in_experts),
        when=lambda candidate: candidate.fuses_experts,
        optional=True,
        after_quantization=True,
    ),
)


def run_passes(candidate: Candidate) -> Candidate:
    """Run all passes on a traced graph, except those that the candidate has switched off."""
    for graph_pass in PASSES:
        if not graph_pass.after_quantization:
            candidate = _run(graph_pass, candidate)
    return with_weights_of(candidate.logits, candidate)


def with_weights_of(logits: Node, candidate: Candidate) -> Candidate:
    """Run the last passes on `logits`, which is the candidate's `before_quantization` graph or a quantized copy."""
    candidate = replace(candidate, logits=logits, before_quantization=logits)
    for graph_pass in PASSES:
        if graph_pass.after_quantization:
            candidate = _run(graph_pass, candidate)
    return candidate


def _run(graph_pass: Pass, candidate: Candidate) -> Candidate:
    if graph_pass.name in candidate.switched_off or not graph_pass.when(candidate):
        return candidate
    try:
        with reporting_internal_errors():
            result = graph_pass.run(candidate)
    except (Unsupported, InternalError) as error:
        if not graph_pass.optional:
            raise
        return replace(candidate, switched_off={**candidate.switched_off, graph_pass.name: str(error)})
    if result.logits is candidate.logits:
        return result
    dump_graph(graph_pass.name, result.logits)
    return replace(result, fusions=(*result.fusions, graph_pass.name)) if graph_pass.optional else result


def _is_state(node: Node) -> bool:
    """Whether the node carries anything from pass to pass but attention's keys and values."""
    return has_fixed_state(node) or (isinstance(node, AppendToCache) and node.role == "input")


def _reads_table(node: Node) -> bool:
    """Whether the node reads a table of positions, which ends at the context."""
    return isinstance(node, Take) and not node.data_dependent
