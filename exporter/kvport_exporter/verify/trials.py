"""Running a file through the real runtime, in every way that the runtime will use it, beside the original."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import torch

from kvport.harness import Harness, Slot
from kvport_common.mapped import on_disk
from kvport_exporter.capture.reference.original import Original, OriginalFails
from kvport_exporter.capture.trace import OtherPath
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.sizes import BATCH, LENGTH, product, resolve, unbacked_symbols
from kvport_exporter.ir.stateful import Scan
from kvport_exporter.progress import Counted, Progress, silent
from kvport_exporter.verify.inputs import MAX_LENGTH, Chosen

_SHORT = 21
_SHORT_WORK = 1200  # For the progress bar: the short trials take about as long as a prompt of so many tokens.
_REPEATS = 160
_FIRST_TOKENS = 4
_PIECE = 256  # Of a long text, only so many positions' logits are in memory at once.
# What the original may spend on the long text: about a second.
_MAX_PRODUCTS, _MAX_ELEMENTS, _MAX_LOOP_STEPS = 2e10, 1 << 25, 5e4
_LONGEST = 1 << 15

Ids = tuple[int, ...]
Kind = Literal["prompt", "cache", "rare", "long"]


class Trial(NamedTuple):
    """The file's logits and the original's, for some consecutive positions of the text `ids`."""

    how: str
    kind: Kind
    ids: Ids
    found: np.ndarray
    expected: np.ndarray
    first_position: int = 0
    path: OtherPath | None = None
    """The path of the model's code that this length was chosen for."""


def long_length(logits: Node, context: int) -> int:
    """How long the longest trial of this traced graph is: the context, or what a small budget of work allows."""
    nodes = walk(logits)
    sizes = {size for node in nodes if not unbacked_symbols(size := product(node.shape)) and not isinstance(size, int)}
    weights = sum(product(node.weight.shape) for node in nodes if isinstance(node, Linear))
    steps = sum(len(node.body) for node in nodes if isinstance(node, Scan))

    def largest(length: int) -> int:
        return max((resolve(size, {BATCH: 1, LENGTH: length}) for size in sizes), default=0)

    most = int(min(context, _LONGEST, _MAX_PRODUCTS / (weights + 1), _MAX_LOOP_STEPS / (steps + 1)))
    lengths = range(MAX_LENGTH, most + 1)
    return min(MAX_LENGTH + max(bisect_right(lengths, _MAX_ELEMENTS, key=largest) - 1, 0), context)


class Trials:
    """Keeps the original's logits, since an export judges more than one file."""

    def __init__(self, original: Original) -> None:
        self.original = original
        self._expected = cache(lambda ids: on_disk(torch.from_numpy(original.judged_logits(ids))).numpy())

    def run(self, harness: Harness, chosen: Chosen, longest: int, progress: Progress = silent) -> Iterator[Trial]:
        """Run all trials, short ones first. The last is a text of `longest` tokens."""
        done, work = 0, _SHORT_WORK + sum({longest, *dict(chosen.lengths)})
        for trial in self._trials(harness, chosen, longest):
            done += max(len(trial.found), 2 * _SHORT)
            progress(Counted("Verifying against the original", min(done, work), work))
            yield trial

    def short(self, harness: Harness, how: str) -> Iterator[Trial]:
        """Run one short prompt and one decode step."""
        ids = self._random(min(_SHORT, harness.manifest.context_length))
        return self._in_pieces(harness, how, "cache", ids, [len(ids) - 1])

    def _trials(self, harness: Harness, chosen: Chosen, longest: int) -> Iterator[Trial]:
        """Where the original itself fails on a rare input, there is nothing to agree with."""
        manifest, usual = harness.manifest, min(longest, MAX_LENGTH)
        short = min(_SHORT, longest)
        others = (path for _, path in chosen.lengths if path.lengths[short] and not path.more_iterations)
        yield from self._prompt(harness, "prompt", self._random(short), next(others, None))
        for length in sorted({1, 2, 3} & set(range(short))):
            with suppress(OriginalFails):
                yield from self._prompt(harness, "prompt", self._random(length))
        if manifest.cached:
            yield from self._in_pieces(harness, "decoding token by token", "cache", self._random(short), range(short))
            yield from self._in_pieces(harness, "a prompt in chunks", "cache", self._random(short), [2, 7, 8, 11, 19])
            yield from self._going_back(harness, short)
        elif usual > 4 * short:
            yield from self._prompt(harness, "long", self._random(usual // 3))
        if manifest.batched:
            yield from (self._ragged(harness, short) if manifest.cached else self._together(harness, short))
        for how, ids in self._rare_texts(chosen, usual):
            with suppress(OriginalFails):
                yield from self._in_pieces(harness, how, "rare", ids, [1, 2, 5, 6, len(ids) - 1])
        paths = dict(chosen.lengths)
        for length in sorted(paths.keys() - {longest}):
            with suppress(OriginalFails):
                ids = tuple(chosen.mixed_into(np.array(self._random(length))).tolist())
                yield from self._prompt(harness, "rare", ids, paths[length])
        try:
            yield from self._prompt(harness, "long", self._random(longest), paths.get(longest))
        except OriginalFails:
            yield from self._prompt(harness, "long", self._random(usual))

    def _rare_texts(self, chosen: Chosen, longest: int) -> Iterator[tuple[str, Ids]]:
        length = min(max(6 * len(chosen.tokens), _SHORT), longest)
        mixed = tuple(chosen.mixed_into(np.array(self._random(length, seed=2))).tolist())
        if chosen.tokens:
            yield "a text with the model's special and loudest tokens", mixed
        for token in chosen.tokens if 1 in dict(chosen.lengths) else ():
            yield f"token {token} alone", (token,)
        for first in dict.fromkeys(chosen.compared[:_FIRST_TOKENS] + chosen.special[:1]):
            yield f"a text that starts with token {first}", (first, *mixed[1:_SHORT])
        for token in chosen.compared[:_FIRST_TOKENS] or mixed[:1]:
            yield f"token {token} repeated", (mixed[0], *[token] * (min(_REPEATS, longest) - 1))

    def _random(self, length: int, seed: int = 1) -> Ids:
        return tuple(self.original.random_ids(1, length, seed)[0].tolist())

    def _prompt(self, harness: Harness, kind: Kind, ids: Ids, path: OtherPath | None = None) -> Iterator[Trial]:
        """All but the shortest prompts end with two single tokens, as one row takes other kernels than many."""
        cuts = [] if kind == "prompt" else [len(ids) - 2, len(ids) - 1]
        for trial in self._in_pieces(harness, f"a prompt of {len(ids)} tokens", kind, ids, cuts):
            yield trial._replace(path=path)

    def _in_pieces(self, harness: Harness, how: str, kind: Kind, ids: Ids, cuts: Iterable[int]) -> Iterator[Trial]:
        expected, cache = self._expected(ids), harness.open_cache()
        slot = cache.add()
        inside = {cut for cut in (*cuts, *range(0, len(ids), _PIECE)) if 0 < cut < len(ids) and harness.manifest.cached}
        for start, stop in pairwise([0, *sorted(inside), len(ids)]):
            found = cache.extend([slot], [list(ids[start:stop])], 0)[0]
            yield Trial(how, kind, ids, found, expected[start:stop], start)

    def _going_back(self, harness: Harness, length: int) -> Iterator[Trial]:
        ids, other, half = self._random(length), list(self._random(length, seed=2)), length // 2
        cache = harness.open_cache()
        slot, neighbour = cache.add(), cache.add()

        def rest(how: str, slot: Slot) -> Trial:
            start = len(slot.tokens)
            found = cache.extend([slot], [list(ids[start:])], 0)[0]
            return Trial(how, "cache", ids, found, self._expected(ids)[start:], start)

        if half:
            cache.extend([slot, neighbour], [list(ids[:half]), other])
            saved = cache.save(slot)
            cache.checkpoint_state(slot)
            cache.extend([slot], [other[half:]])
            cache.trim(slot, half)
            yield rest("going back", slot)
            cache.restore(neighbour, saved, half)
            yield rest("a restored prefix", neighbour)
            cache.remove(slot)
            yield rest("a reused slot", cache.add())

    def _ragged(self, harness: Harness, length: int) -> Iterator[Trial]:
        texts = [self._random(length, seed) for seed in (1, 2, 3)]
        steps = min(3, length - 1)
        starts = [length - steps, 1, (length - steps + 1) // 2]
        cache = harness.open_cache()
        slots = [cache.add() for _ in texts]
        for step in range(steps + 1):  # First the prompts, with logits for their last tokens only.
            new = [
                list(ids[len(slot.tokens) : end + step]) for ids, slot, end in zip(texts, slots, starts, strict=True)
            ]
            found = cache.extend(slots, new)
            for ids, slot, logits in zip(texts, slots, found, strict=True):
                last = len(slot.tokens) - 1
                yield Trial("a ragged batch", "cache", ids, logits, self._expected(ids)[last : last + 1], last)

    def _together(self, harness: Harness, length: int) -> Iterator[Trial]:
        texts = [self._random(length, seed) for seed in (1, 2, 3)]
        cache = harness.open_cache()
        found = cache.extend([cache.add() for _ in texts], list(map(list, texts)), 0)
        for ids, logits in zip(texts, found, strict=True):
            yield Trial("a batch", "cache", ids, logits, self._expected(ids))
