"""Proving a file against the original, through the real runtime, in every way that the runtime will use it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvport.format.manifest import Parity
from kvport.harness import Harness, Slot
from kvport_exporter.capture.agreement import ROUNDED_TOLERANCE, errors_by_position
from kvport_exporter.capture.original import Original, OriginalFails
from kvport_exporter.capture.trace import OtherPath
from kvport_exporter.errors import ParityError
from kvport_exporter.progress import Counted, Progress, silent
from kvport_exporter.verify.inputs import MAX_LENGTH, Chosen

_SHORT = 21
_SHORT_WORK = 1200  # For the progress bar: the short comparisons take about as long as a prompt of so many tokens.
_REPEATS = 160
_FIRST_TOKENS = 4

Ids = tuple[int, ...]


class Comparison(NamedTuple):
    how: str
    found: np.ndarray
    expected: np.ndarray
    first_position: int = 0
    path: OtherPath | None = None
    """What this length was chosen for."""


class PathDiffers(ParityError):
    """The file is wrong only at a length where the model's code takes another path."""


class Verifier:
    """Keeps the original's logits, since an export that steps down verifies more than one file."""

    def __init__(self, original: Original) -> None:
        self._original = original
        self._expected = cache(lambda ids: original.logits([list(ids)])[0])

    def verify(self, harness: Harness, tolerance: float, chosen: Chosen, progress: Progress = silent) -> Parity:
        worst, longest, done = 0.0, 0, 0
        work = _SHORT_WORK + sum({min(harness.manifest.context_length, MAX_LENGTH), *dict(chosen.lengths)})
        for how, found, expected, first, path in self.comparisons(harness, chosen):
            done += max(len(found), 2 * _SHORT)
            progress(Counted("Verifying against the original", min(done, work), work))
            if found.shape != expected.shape:
                raise ParityError(f"{how} gives logits of shape {found.shape}, and the original {expected.shape}")
            errors, limit = (
                errors_by_position(found, expected),
                ROUNDED_TOLERANCE if path and path.rounds else tolerance,
            )
            if errors.max() > limit:
                raise (PathDiffers if path else ParityError)(
                    f"{how} differs from the original from position {first + np.argmax(errors > limit)} on, "
                    f"by up to {errors.max():.1e} of the largest logit (the limit is {limit:.0e})"
                    + (f"; {path.place} acts on that length" if path else "")
                )
            if limit == tolerance:
                worst, longest = max(worst, float(errors.max())), max(longest, len(found))
        return Parity(error=worst, tolerance=tolerance, verified_length=longest)

    def comparisons(self, harness: Harness, chosen: Chosen | None = None) -> Iterator[Comparison]:
        """Short ones first. Where the original itself fails on a rare input, there is nothing to agree with."""
        manifest, chosen = harness.manifest, chosen or Chosen()
        longest = min(manifest.context_length, MAX_LENGTH)
        short = min(_SHORT, longest)
        others = (path for _, path in chosen.lengths if path.lengths[short] and not (path.more_turns or path.in_table))
        first = self._in_pieces(harness, f"a prompt of {short} tokens", self._random(short))
        yield first._replace(path=next(others, None))
        for length in sorted({1, 2, 3} & set(range(short))):
            with suppress(OriginalFails):
                yield self._in_pieces(harness, f"a prompt of {length} tokens", self._random(length))
        if manifest.cached:
            yield self._in_pieces(harness, "decoding token by token", self._random(short), range(short))
            yield self._in_pieces(harness, "a prompt in chunks", self._random(short), [2, 7, 8, 11, 19])
            yield from self._going_back(harness, short)
        elif longest > 4 * short:
            yield self._in_pieces(harness, f"a prompt of {longest // 3} tokens", self._random(longest // 3))
        if manifest.batched:
            yield from (self._ragged(harness, short) if manifest.cached else self._together(harness, short))
        for how, ids in self._rare_texts(chosen, longest):
            with suppress(OriginalFails):
                yield self._in_pieces(harness, how, ids, [1, 2, 5, 6, len(ids) - 1])
        paths = dict(chosen.lengths)
        for length in sorted({longest, *paths}):
            ids = (
                self._random(length)
                if length == longest
                else tuple(chosen.mixed_into(np.array(self._random(length))).tolist())
            )
            with suppress(*[OriginalFails] * (length != longest)):
                case = self._in_pieces(harness, f"a prompt of {length} tokens", ids, [length - 2, length - 1])
                yield case._replace(path=paths.get(length))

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
        return tuple(self._original.random_ids(1, length, seed)[0].tolist())

    def _in_pieces(self, harness: Harness, how: str, ids: Ids, cuts: Iterable[int] = ()) -> Comparison:
        expected, cache = self._expected(ids), harness.open_cache()
        slot = cache.add()
        found = np.empty((len(ids), harness.manifest.vocab_size), np.float32)
        inside = sorted({cut for cut in cuts if 0 < cut < len(ids) and harness.manifest.cached})
        for start, stop in pairwise([0, *inside, len(ids)]):
            found[start:stop] = cache.extend([slot], [list(ids[start:stop])], 0)[0]
        return Comparison(how, found, expected)

    def _going_back(self, harness: Harness, length: int) -> Iterator[Comparison]:
        ids, other, half = self._random(length), list(self._random(length, seed=2)), length // 2
        cache = harness.open_cache()
        slot, neighbour = cache.add(), cache.add()

        def rest(how: str, slot: Slot) -> Comparison:
            start = len(slot.tokens)
            return Comparison(how, cache.extend([slot], [list(ids[start:])], 0)[0], self._expected(ids)[start:], start)

        if half:
            cache.extend([slot, neighbour], [list(ids[:half]), other])
            saved = cache.save(slot)
            cache.mark(slot)
            cache.extend([slot], [other[half:]])
            cache.rewind(slot, half)
            yield rest("going back", slot)
            cache.restore(neighbour, saved, half)
            yield rest("a restored prefix", neighbour)
            cache.remove(slot)
            yield rest("a reused slot", cache.add())

    def _ragged(self, harness: Harness, length: int) -> Iterator[Comparison]:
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
                position = len(slot.tokens) - 1
                yield Comparison("a ragged batch", logits, self._expected(ids)[position : position + 1], position)

    def _together(self, harness: Harness, length: int) -> Iterator[Comparison]:
        texts = [self._random(length, seed) for seed in (1, 2, 3)]
        cache = harness.open_cache()
        found = cache.extend([cache.add() for _ in texts], list(map(list, texts)), 0)
        for ids, logits in zip(texts, found, strict=True):
            yield Comparison("a batch", logits, self._expected(ids))
