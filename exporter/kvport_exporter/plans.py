"""The ways to export a model, fastest first. Slower is allowed, and wrong is not."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch

from kvport.format.manifest import Findings
from kvport_exporter.capture import Trace, Tracer
from kvport_exporter.capture.original import Original
from kvport_exporter.capture.probe import Changes
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import ops
from kvport_exporter.ir.node import Node, walk
from kvport_exporter.ir.packed import Packed
from kvport_exporter.ir.simplify import simplify
from kvport_exporter.onnx.model import can_lower
from kvport_exporter.passes.cache.rewrite import add_cache
from kvport_exporter.passes.cache.roles import find_roles
from kvport_exporter.passes.cache.states import as_states
from kvport_exporter.passes.cache.uncached import with_tables
from kvport_exporter.passes.fuse.activations import KNOWN, fuse_activations
from kvport_exporter.passes.fuse.attention import fuse_attention
from kvport_exporter.passes.fuse.head import keep_last_positions
from kvport_exporter.passes.fuse.norms import fuse_norms
from kvport_exporter.passes.fuse.single_heads import join_single_heads
from kvport_exporter.verify.parity import MAX_LENGTH, ROUNDED_TOLERANCE, TOLERANCE

MAX_WINDOW = 4096


@dataclass(frozen=True)
class Candidate:
    """A fused graph that has yet to be verified."""

    logits: Node
    context: int
    cached: bool
    batched: bool
    fixed_window: bool
    findings: Findings
    tolerance: float
    notes: list[str] = field(default_factory=list)
    unfused_attention: int = 0

    @property
    def fused(self) -> dict[str, int]:
        nodes = walk(self.logits)
        counts = Counter(node.op for node in nodes)
        attention = [node for node in nodes if node.op is ops.attention]
        return {
            "attention": len(attention),
            "attention_unfused": self.unfused_attention,
            "packed_qkv": sum(len(node.args[0]) == 1 for node in attention),
            "rotary": sum(bool(node.args[2]) for node in attention),
            "norms": counts[ops.norm],
            "activations": sum(counts[activation] for activation in KNOWN),
        }


@dataclass(frozen=True)
class Plan:
    name: str
    build: Callable[[], Candidate]


class Planner:
    def __init__(self, original: Original, changes: Changes) -> None:
        self._context = original.context
        self._changes = changes
        kinds = (True, False) if changes.row_alone is not None else (False,)
        self._tracers = {batched: Tracer(original.module, original.context, batched) for batched in kinds}

    def plans(self) -> Iterator[Plan]:
        for cached, name in ((True, "with a cache"), (False, "without a cache")):
            for batched, tracer in self._tracers.items():
                rows = "" if batched else ", one row at a time"
                for trace in self._whole_context(tracer):
                    yield Plan(name + rows, partial(self._candidate, trace, batched, cached))
        if self._context <= MAX_WINDOW:
            yield Plan(
                "as a fixed window", partial(self._candidate, self._tracers[False].fixed_window, False, False, True)
            )
        batched, tracer = next(iter(self._tracers.items()))
        if tracer.changes_path:
            for cached in (True, False):
                yield Plan("with a shorter context", partial(self._candidate, tracer.any_length, batched, cached))

    def _whole_context(self, tracer: Tracer) -> list[Callable[[], Trace]]:
        if not tracer.changes_path:
            return [tracer.any_length]
        # Either path may serve every length. The short one is trusted only as far as verification goes.
        if self._context > MAX_LENGTH:
            return [tracer.long_path]
        return [tracer.long_path, lambda: Trace(tracer.any_length().logits, self._context)]

    def _candidate(self, traced: Callable[[], Trace], batched: bool, cached: bool, window: bool = False) -> Candidate:
        trace = traced()
        tolerance = ROUNDED_TOLERANCE if _rounds(trace.logits) else TOLERANCE
        findings = self._changes.findings(tolerance)
        if (cached or window) and not findings.incremental:
            raise Unsupported(_not_incremental(findings, trace.logits))
        notes = self._notes(trace, batched)
        logits = simplify(fuse_activations(fuse_norms(trace.logits)))
        declined: list[str] = []
        if cached:
            logits, positions = add_cache(logits, trace.context)
            logits, declined = fuse_attention(logits, positions, trace.context)
            logits = simplify(join_single_heads(as_states(logits, positions.shape[0])))
            notes += [f"Attention keeps standard operators, as {why}." for why in dict.fromkeys(declined)]
        else:
            logits = with_tables(logits, trace.context, can_lower)
        shared = batched and findings.row_independent
        return Candidate(
            keep_last_positions(logits),
            trace.context,
            cached,
            shared,
            window,
            findings,
            tolerance,
            notes,
            len(declined),
        )

    def _notes(self, trace: Trace, batched: bool) -> list[str]:
        notes = []
        if trace.context < self._context:
            notes.append(
                f"The model computes differently past {trace.context:,} tokens, so that is this file's context."
            )
        if lines := self._tracers[batched].assumptions:
            notes.append(
                f"The code at {', '.join(lines)} looks at values that depend on the tokens. The file always takes "
                "the path that does more work, which verification found to agree."
            )
        return notes


def _rounds(logits: Node) -> bool:
    def rounds(node: Node) -> bool:
        if node.is_constant:
            return isinstance(node.value, Packed)
        stepped = node.op in (torch.round, torch.floor, torch.ceil) and node.dtype.is_floating_point
        return node.dependent and (stepped or node.dtype in (torch.float16, torch.bfloat16))

    return any(map(rounds, walk(logits)))


def _not_incremental(findings: Findings, logits: Node) -> str:
    reason = (
        "its logits depend on the length" if findings.causal else "it is not causal: later tokens change earlier logits"
    )
    try:
        find_roles(logits)
    except Unsupported as where:
        return f"{reason}; {where}"
    return reason
