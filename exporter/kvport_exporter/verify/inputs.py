"""Inputs chosen from the model, for what random ids at a few lengths would never reach."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from kvport_exporter.capture.control_flow.paths import FEW_LENGTHS
from kvport_exporter.capture.trace import OtherPath, Trace
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir.analysis.thresholds import is_threshold
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, InputIds, Layout, Take, is_top_choice, kind_of, scalar_value
from kvport_exporter.ir.packed import Packed
from kvport_exporter.ir.sizes import BATCH, LENGTH, product, resolve, unbacked_symbols
from kvport_exporter.ir.stateful import Scan

MAX_LENGTH = 1024
"""Every file is verified up to here, and further only where its model's code gives cause."""
_USUAL_LENGTH = 4200
"""Another path, or a loop, is verified up to here even where less would do."""
_MAX_TOKENS = 24
_MAX_ELEMENTS, _MAX_PRODUCTS, _MAX_STEPS = 1 << 28, 6e11, 2e6


@dataclass(frozen=True)
class Chosen:
    special: tuple[int, ...] = ()
    """Start and end tokens."""
    compared: tuple[int, ...] = ()
    """Ids that the model's code treats apart."""
    loud: tuple[int, ...] = ()
    """Those with the largest and the smallest embeddings."""
    lengths: tuple[tuple[int, OtherPath], ...] = ()
    """Each with the other path that the code takes there."""

    @property
    def tokens(self) -> list[int]:
        return list(dict.fromkeys(self.compared + self.special + self.loud))

    def mixed_into(self, ids: np.ndarray) -> np.ndarray:
        """Every third of the ids gives way to a chosen one, each of them twice if there is room."""
        mixed, tokens = ids.copy(), self.tokens * 2
        places = np.arange(1, len(ids), 3)[: len(tokens)]
        mixed[places] = tokens[: len(places)]
        return mixed


def chosen_tokens(logits: Node, special: Iterable[int], vocabulary: int) -> Chosen:
    nodes = walk(logits)

    def usable(ids: Iterable[int]) -> tuple[int, ...]:
        return tuple(one for one in dict.fromkeys(ids) if 0 <= one < vocabulary)[:_MAX_TOKENS]

    return Chosen(usable(special), usable(_compared(nodes, vocabulary)), usable(_loud(nodes, vocabulary)))


def _compared(nodes: list[Node], vocabulary: int) -> Iterator[int]:
    """The numbers in tests on the ids, and for a test such as `ids % 8 == 0` an id on its rarer side."""
    from_ids: dict[Node, Node] = {}
    for node in nodes:
        sources = [x for x in node.inputs if x.data_dependent]
        if isinstance(node, InputIds):
            from_ids[node] = node
        elif (
            sources
            and all(x in from_ids for x in sources)
            and not (node.dtype.is_floating_point or is_top_choice(node))
        ):
            from_ids[node] = from_ids[sources[0]]
        if node in from_ids and is_threshold(node):
            with suppress(RuntimeError, IndexError, Unsupported):
                yield from _rarer_side(node, from_ids[node], vocabulary)
            steps = (0,) if kind_of(node) == "eq" else (0, -1, 1)
            yield from (
                int(limit) + step for x in node.inputs if (limit := scalar_value(x)) is not None for step in steps
            )


def _rarer_side(test: Node, ids: Node, vocabulary: int) -> list[int]:
    if test.dtype != torch.bool or any(
        resolve(product(x.shape), {BATCH: 1}) not in (1, LENGTH) for x in walk(test) if not isinstance(x, Constant)
    ):
        return []
    passes = evaluate(test, {BATCH: 1, LENGTH: vocabulary}, {ids: torch.arange(vocabulary)[None]}).flatten()
    rare = passes if 2 * passes.sum() <= len(passes) else ~passes
    return rare.nonzero().flatten()[:1].tolist() if len(passes) == vocabulary else []


def _loud(nodes: list[Node], vocabulary: int) -> Iterator[int]:
    for node in nodes:
        if (
            isinstance(node, Take)
            and isinstance(node.x, Constant)
            and node.x.rank == 2
            and node.x.shape[0] >= vocabulary
        ):
            indices = node.indices
            while isinstance(indices, Layout):
                indices = indices.x
            if isinstance(indices, InputIds) and node.dtype.is_floating_point and not isinstance(node.x.value, Packed):
                parts = node.x.value[:vocabulary].split(4096)
                peaks, sizes = (torch.cat([part.norm(order, 1) for part in parts]) for order in (torch.inf, 2))
                yield from (int(peaks.argmax()), int(sizes.argmax()), int(sizes.argmin()))


@dataclass(frozen=True)
class Coverage:
    """How far verification can stand in for the paths that a graph does not hold."""

    context: int
    cut_at: str | None
    """The line whose path ends the context, if one does."""
    lengths: tuple[tuple[int, OtherPath], ...]
    proven: list[str]


def coverage(trace: Trace, context: int) -> Coverage:
    """Choose the lengths at which each other path is verified. A path that needs too long a text ends the context."""
    affordable = _affordable(trace.logits, context)
    limits: list[tuple[int, str | None]] = [(context, None)]
    for path in trace.others:
        if len(members := np.flatnonzero(path.lengths[: context + 1])):
            if path.differs or members[0] > affordable:
                limits.append((int(members[0]) - 1, path.location))
            elif min(path.verified_to, members[-1]) > affordable:
                limits.append((affordable, path.location))
    context, cut_at = min(limits, key=lambda limit: limit[0])
    lengths: dict[int, OtherPath] = {}
    proven = []
    for path in trace.others:
        if len(members := np.flatnonzero(path.lengths[: context + 1])):
            reach = max(min(affordable, _USUAL_LENGTH), path.verified_to, members[0])
            chosen = members if members[-1] <= FEW_LENGTHS else members[members <= reach][[0, -1]]
            lengths |= dict.fromkeys(chosen.tolist(), path)
            if not path.more_iterations:
                ends = " and ".join(f"{length:,}" for length in dict.fromkeys(chosen[[0, -1]]))
                proven.append(
                    f"The other path at {path.location} has no step that samples could miss, and agrees at {ends}."
                )
    if trace.escapes:
        own = OtherPath(trace.lengths, trace.escapes[0], more_iterations=True)
        lengths.setdefault(min(affordable, _USUAL_LENGTH, context), own)
    if not proven and not trace.assumed:
        proven.append(f"The model's code takes the graph's steps at every length up to {context:,}.")
    return Coverage(context, cut_at, tuple(lengths.items()), proven)


def _affordable(logits: Node, context: int) -> int:
    """The longest text that the original can be run on in a few seconds and a few gigabytes."""
    nodes = walk(logits)
    sizes = {size for node in nodes if node.data_dependent and not unbacked_symbols(size := product(node.shape))}
    weights = sum(product(node.weight.shape) for node in nodes if isinstance(node, Linear))
    steps = sum(len(node.body) for node in nodes if isinstance(node, Scan))
    length = int(min(context, _MAX_PRODUCTS / (weights + 1), _MAX_STEPS / (steps + 1)))
    while length > MAX_LENGTH and any(resolve(size, {BATCH: 1, LENGTH: length}) > _MAX_ELEMENTS for size in sizes):
        length = length * 7 // 8
    return max(length, min(context, MAX_LENGTH))
