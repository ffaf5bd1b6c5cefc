"""From a trace to a graph that is ready to be written and verified: the passes, in their order."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

from kvport.format.manifest import Findings
from kvport_exporter.capture.trace import Trace
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.layers import Norm
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import ACTIVATIONS, Take, kind_of
from kvport_exporter.ir.printing import after_pass
from kvport_exporter.ir.simplify import simplify
from kvport_exporter.ir.stateful import Attention, Remember, has_fixed_state
from kvport_exporter.onnx.registry import can_lower
from kvport_exporter.passes.cache.later_keys import require_causal_throughout
from kvport_exporter.passes.cache.regions import give_state
from kvport_exporter.passes.cache.rewrite import add_cache
from kvport_exporter.passes.cache.states import as_states
from kvport_exporter.passes.cache.uncached import with_tables
from kvport_exporter.passes.fuse.activations import fuse_activations
from kvport_exporter.passes.fuse.attention import fuse_attention
from kvport_exporter.passes.fuse.head import keep_last_positions
from kvport_exporter.passes.fuse.norms import fuse_norms
from kvport_exporter.passes.fuse.single_heads import join_single_heads
from kvport_exporter.passes.fuse.tidy import tidy
from kvport_exporter.verify.inputs import MAX_LENGTH, Chosen


@dataclass(frozen=True)
class Candidate:
    """A graph that has yet to be verified."""

    logits: Node
    context: int
    findings: Findings
    tolerance: float
    chosen: Chosen
    batched: bool
    cache: Literal["kv", "state", "none"] = "none"
    unbounded: bool = False
    fixed_window: bool = False
    is_fused: bool = True
    unfused_attention: int = 0
    notes: list[str] = field(default_factory=list)
    proven: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)

    @property
    def fused(self) -> dict[str, int]:
        nodes = walk(self.logits)
        kinds = Counter(map(kind_of, nodes))
        attention = [node for node in nodes if isinstance(node, Attention)]
        return {
            "attention": len(attention),
            "attention_unfused": self.unfused_attention,
            "packed_qkv": sum(len(node.projections) == 1 for node in attention),
            "rotary": sum(bool(node.rotary) for node in attention),
            "norms": sum(isinstance(node, Norm) for node in nodes),
            "activations": sum(kinds[kind] for kind in ACTIVATIONS),
        }


def with_cache(plain: Candidate, trace: Trace, rerun: bool, fuse: bool) -> Candidate:
    logits, run_again = give_state(_fused_layers(plain.logits) if fuse else plain.logits, trace, rerun)
    logits, positions = add_cache(after_pass("state", logits), plain.context)
    after_pass("cache", logits)
    if plain.context > MAX_LENGTH:
        require_causal_throughout(logits, positions, plain.context)
    declined: list[str] = []
    if fuse:
        logits, declined = fuse_attention(logits, positions, plain.context)
    logits = simplify(join_single_heads(as_states(logits, positions.shape[0])))
    nodes = walk(logits)
    has_state = any(has_fixed_state(node) or (isinstance(node, Remember) and node.role == "input") for node in nodes)
    logits = tidy(logits) if has_state and fuse else logits
    has_limit = any(isinstance(node, Attention | Remember) or _reads_table(node) for node in nodes)
    notes = [
        *(f"Attention keeps standard operators, as {why}." for why in dict.fromkeys(declined)),
        *(f"The steps from {place} run again on the whole text for each token." for place in dict.fromkeys(run_again)),
    ]
    return replace(
        plain,
        logits=after_pass("fused", keep_last_positions(logits)),
        cache="state" if has_state else "kv",
        unbounded=has_state and not has_limit,
        is_fused=fuse,
        unfused_attention=len(declined),
        notes=plain.notes + notes,
    )


def without_cache(plain: Candidate, fuse: bool) -> Candidate:
    logits = with_tables(_fused_layers(plain.logits) if fuse else plain.logits, plain.context, can_lower)
    return replace(plain, logits=after_pass("fused", keep_last_positions(logits)), is_fused=fuse)


def _fused_layers(logits: Node) -> Node:
    return after_pass("layers", simplify(fuse_activations(fuse_norms(logits))))


def _reads_table(node: Node) -> bool:
    """A table of positions ends at the context."""
    return isinstance(node, Take) and not node.dependent
