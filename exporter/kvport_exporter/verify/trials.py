"""Runs a file through the real runtime, in every way that the runtime will use it, beside the original."""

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
from kvport_exporter.ir.node import Node
from kvport_exporter.progress import Counted, Progress, silent
from kvport_exporter.verify.inputs import MAX_LENGTH, Budget, Chosen, affordable_length

_SHORT = 21  # The length of most trials.
_SHORT_WORK = 1200  # For the progress bar: the short trials take about as long as a prompt of so many tokens.
_REPEATED_LENGTH = 160  # Of a text that is one token again and again.
_COMPARED_TOKENS = 4  # So many of the ids that the code compares with get texts of their own.
_PIECE = 256  # Of a long text, only so many positions' logits are in memory at once.
_LONG_TEXT_BUDGET = Budget(2e10, 1 << 25, 5e4)  # About a second.
_LONGEST = 1 << 15

Ids = tuple[int, ...]
Kind = Literal["prompt", "cache", "rare", "long"]
"""A short prefill of random ids, another use of the cache, a text with chosen tokens, or a long random text."""


class Trial(NamedTuple):
    """The file's logits and the original's, for some consecutive positions of the text `ids`."""

    how: str
    """What was run, as the subject of an error message."""
    kind: Kind
    ids: Ids
    found: np.ndarray
    expected: np.ndarray
    first_position: int = 0
    path: OtherPath | None = None
    """The path of the model's code that this length was chosen for."""


def long_length(logits: Node, context: int) -> int:
    """Choose the length of a traced graph's longest trial: the context, or what a small budget of work allows."""
    return affordable_length(logits, min(context, _LONGEST), _LONG_TEXT_BUDGET)


class Trials:
    """Runs files beside one original. Its logits are kept, since an export judges more than one file."""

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
        """Yield every trial. One whose rare input makes the original itself fail is left out."""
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
            yield from self._trimmed_and_restored(harness, short)
        elif usual > 4 * short:
            yield from self._prompt(harness, "long", self._random(usual // 3))
        if manifest.batched:
            yield from (self._ragged(harness, short) if manifest.cached else self._uncached_batch(harness, short))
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
        """Yield texts that put the chosen tokens among others, alone, first, and in a long run."""
        length = min(max(6 * len(chosen.tokens), _SHORT), longest)
        mixed = tuple(chosen.mixed_into(np.array(self._random(length, seed=2))).tolist())
        if chosen.tokens:
            yield "a text with the model's special tokens and extreme embeddings", mixed
        for token in chosen.tokens if 1 in dict(chosen.lengths) else ():
            yield f"token {token} alone", (token,)
        for first in dict.fromkeys(chosen.compared[:_COMPARED_TOKENS] + chosen.special[:1]):
            yield f"a text that starts with token {first}", (first, *mixed[1:_SHORT])
        for token in chosen.compared[:_COMPARED_TOKENS] or mixed[:1]:
            yield f"token {token} repeated", (mixed[0], *[token] * (min(_REPEATED_LENGTH, longest) - 1))

    def _random(self, length: int, seed: int = 1) -> Ids:
        return tuple(self.original.random_ids(1, length, seed)[0].tolist())

    def _prompt(self, harness: Harness, kind: Kind, ids: Ids, path: OtherPath | None = None) -> Iterator[Trial]:
        """Prefill a prompt. All but the short ones end with two decode steps, which take other kernels."""
        cuts = [] if kind == "prompt" else [len(ids) - 2, len(ids) - 1]
        for trial in self._in_pieces(harness, f"a prompt of {len(ids)} tokens", kind, ids, cuts):
            yield trial._replace(path=path)

    def _in_pieces(self, harness: Harness, how: str, kind: Kind, ids: Ids, cuts: Iterable[int]) -> Iterator[Trial]:
        """Feed a text to a new cache, with a new pass at each of `cuts`. A file without a cache gets it whole."""
        expected, cache = self._expected(ids), harness.open_cache()
        slot = cache.add()
        inside = {cut for cut in (*cuts, *range(0, len(ids), _PIECE)) if 0 < cut < len(ids) and harness.manifest.cached}
        for start, stop in pairwise([0, *sorted(inside), len(ids)]):
            found = cache.extend([slot], [list(ids[start:stop])], 0)[0]
            yield Trial(how, kind, ids, found, expected[start:stop], start)

    def _trimmed_and_restored(self, harness: Harness, length: int) -> Iterator[Trial]:
        """Continue a text after trimming wrong tokens, after restoring a saved prefix, and in a freed slot."""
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
            yield rest("a trimmed cache", slot)
            cache.restore(neighbour, saved, half)
            yield rest("a restored prefix", neighbour)
            cache.remove(slot)
            yield rest("a reused slot", cache.add())

    def _ragged(self, harness: Harness, length: int) -> Iterator[Trial]:
        """Prefill three prompts of different lengths, and decode them in one batch."""
        texts = [self._random(length, seed) for seed in (1, 2, 3)]
        steps = min(3, length - 1)
        starts = [length - steps, 1, (length - steps + 1) // 2]
        cache = harness.open_cache()
        slots = [cache.add() for _ in texts]
        for step in range(steps + 1):  # Step 0 is the prefill, with logits for its last tokens only.
            new = [
                list(ids[len(slot.tokens) : end + step]) for ids, slot, end in zip(texts, slots, starts, strict=True)
            ]
            found = cache.extend(slots, new)
            for ids, slot, logits in zip(texts, slots, found, strict=True):
                last = len(slot.tokens) - 1
                yield Trial("a ragged batch", "cache", ids, logits, self._expected(ids)[last : last + 1], last)

    def _uncached_batch(self, harness: Harness, length: int) -> Iterator[Trial]:
        """Run three texts of one length in one pass."""
        texts = [self._random(length, seed) for seed in (1, 2, 3)]
        cache = harness.open_cache()
        found = cache.extend([cache.add() for _ in texts], list(map(list, texts)), 0)
        for ids, logits in zip(texts, found, strict=True):
            yield Trial("a batch", "cache", ids, logits, self._expected(ids))
