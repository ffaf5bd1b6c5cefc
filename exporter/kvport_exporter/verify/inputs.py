"""Chooses tokens and lengths from a model's graph, for what random ids at a few lengths would never reach."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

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
from kvport_exporter.ir.ops import (
    Constant,
    InputIds,
    Take,
    before_layouts,
    is_top_choice,
    kind_of,
    scalar_value,
)
from kvport_exporter.ir.packed import Packed
from kvport_exporter.ir.sizes import BATCH, LENGTH, product, resolve, unbacked_symbols
from kvport_exporter.ir.stateful import Scan

MAX_LENGTH = 1024
"""Every file is verified up to this length, and further if its model is small or its code gives cause."""
_USUAL_LENGTH = 4200
"""Another path of the code, or a loop, is verified up to this length even where less would do."""
_MAX_TOKENS = 24  # Of each kind in `Chosen`.


class Budget(NamedTuple):
    """What one forward pass of the original may cost."""

    multiplications: float
    largest_tensor: int
    loop_nodes: float
    """The nodes that loops run, over all their iterations."""


_PATH_BUDGET = Budget(6e11, 1 << 28, 2e6)  # A few seconds, and a few gigabytes.


@dataclass(frozen=True)
class Chosen:
    """The tokens and lengths that verification tries besides random ones."""

    special: tuple[int, ...] = ()
    """Start and end tokens."""
    compared: tuple[int, ...] = ()
    """Ids that the model's code compares with, and so may treat differently."""
    extreme: tuple[int, ...] = ()
    """Ids with the largest and the smallest embeddings."""
    lengths: tuple[tuple[int, OtherPath], ...] = ()
    """Each with the other path that the code takes there."""

    @property
    def tokens(self) -> list[int]:
        """All chosen ids, each once."""
        return list(dict.fromkeys(self.compared + self.special + self.extreme))

    def mixed_into(self, ids: np.ndarray) -> np.ndarray:
        """Replace every third id with a chosen one, using each of those twice if there is room."""
        mixed, tokens = ids.copy(), [*self.tokens, *self.tokens]
        places = np.arange(1, len(ids), 3)[: len(tokens)]
        mixed[places] = tokens[: len(places)]
        return mixed


def chosen_tokens(logits: Node, special: Iterable[int], vocabulary: int) -> Chosen:
    """Choose the tokens to verify a graph on, beside the tokenizer's `special` ones."""
    nodes = walk(logits)

    def usable(ids: Iterable[int]) -> tuple[int, ...]:
        return tuple(one for one in dict.fromkeys(ids) if 0 <= one < vocabulary)[:_MAX_TOKENS]

    return Chosen(usable(special), usable(_compared(nodes, vocabulary)), usable(_extreme(nodes, vocabulary)))


def _compared(nodes: list[Node], vocabulary: int) -> Iterator[int]:
    """Yield the numbers that ids are compared with, and for a test such as `ids % 8 == 0` an id on its rarer side."""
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
            offsets = (0,) if kind_of(node) == "eq" else (0, -1, 1)
            limits = [limit for limit in map(scalar_value, node.inputs) if limit is not None and math.isfinite(limit)]
            yield from (int(limit) + offset for limit in limits for offset in offsets)


def _rarer_side(test: Node, ids: Node, vocabulary: int) -> list[int]:
    """Run a test of single ids on the whole vocabulary, and return one id that gives its rarer answer."""
    if test.dtype != torch.bool or any(
        resolve(product(x.shape), {BATCH: 1}) not in (1, LENGTH) for x in walk(test) if not isinstance(x, Constant)
    ):
        return []
    passes = evaluate(test, {BATCH: 1, LENGTH: vocabulary}, {ids: torch.arange(vocabulary)[None]}).flatten()
    rare = passes if 2 * passes.sum() <= len(passes) else ~passes
    return rare.nonzero().flatten()[:1].tolist() if len(passes) == vocabulary else []


def _extreme(nodes: list[Node], vocabulary: int) -> Iterator[int]:
    """Yield, for each token embedding, the ids with the largest value, the largest norm and the smallest norm."""
    for node in nodes:
        if (
            isinstance(node, Take)
            and isinstance(node.x, Constant)
            and node.x.rank == 2
            and node.x.shape[0] >= vocabulary
        ):
            indices = before_layouts(node.indices)
            if isinstance(indices, InputIds) and node.dtype.is_floating_point and not isinstance(node.x.value, Packed):
                parts = node.x.value[:vocabulary].split(512)
                peaks = torch.cat([part.abs().amax(1) for part in parts])
                sizes = torch.cat([part.norm(dim=1) for part in parts])
                yield from (int(peaks.argmax()), int(sizes.argmax()), int(sizes.argmin()))


@dataclass(frozen=True)
class Coverage:
    """How far verification covers the paths of the model's code that the traced graph does not hold."""

    context: int
    cut_at: str | None
    """The line whose path ends the context, if one does."""
    lengths: tuple[tuple[int, OtherPath], ...]
    """The lengths to verify, each with its path."""
    proven: list[str]
    """Lines for the report."""


def coverage(trace: Trace, context: int) -> Coverage:
    """Choose the lengths at which each other path is verified. A path that needs too long a text ends the context."""
    affordable = affordable_length(trace.logits, context, _PATH_BUDGET)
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
                    f"The other path at {path.location} has no op that samples could miss, and agrees at {ends} tokens."
                )
    if trace.escapes:
        own = OtherPath(trace.lengths, trace.escapes[0], more_iterations=True)
        lengths.setdefault(min(affordable, _USUAL_LENGTH, context), own)
    if not proven and not trace.assumed:
        proven.append(f"The model's code runs the graph's ops at every length up to {context:,}.")
    return Coverage(context, cut_at, tuple(lengths.items()), proven)


def affordable_length(logits: Node, context: int, budget: Budget) -> int:
    """Find the longest text within the context that the budget allows. MAX_LENGTH is always allowed."""
    nodes = walk(logits)
    sizes = {product(node.shape) for node in nodes}
    growing = [size for size in sizes if not isinstance(size, int) and not unbacked_symbols(size)]
    weights = sum(product(node.weight.shape) for node in nodes if isinstance(node, Linear))
    loop_nodes = sum(len(node.body) for node in nodes if isinstance(node, Scan))

    def largest_tensor(length: int) -> int:
        return max((resolve(size, {BATCH: 1, LENGTH: length}) for size in growing), default=0)

    most = int(min(context, budget.multiplications / (weights + 1), budget.loop_nodes / (loop_nodes + 1)))
    longer = bisect_right(range(MAX_LENGTH + 1, most + 1), budget.largest_tensor, key=largest_tensor)
    return min(MAX_LENGTH + longer, context)
