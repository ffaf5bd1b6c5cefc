"""Proving a file against the original, through the real runtime, in every way that the runtime will use it."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvport.format.manifest import Parity
from kvport.harness import Harness
from kvport_exporter.capture.original import Original, OriginalFails
from kvport_exporter.errors import ParityError

TOLERANCE = 1e-4
ROUNDED_TOLERANCE = 1e-2
"""For a source that rounds its own activations or holds packed weights, where a last bit can flip a code."""
MAX_LENGTH = 1024
_SHORT = 21
_RULED_OUT = np.float32(-1e4)  # How models mask a token.


class Comparison(NamedTuple):
    how: str
    found: np.ndarray
    expected: np.ndarray
    first_position: int = 0


def errors_by_position(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For logits [positions, vocabulary], as a share of the largest expected. Tokens that both rule out agree."""
    errors, largest = np.empty(len(found)), 1e-30
    for position, rows in enumerate(zip(found, expected, strict=True)):
        row, wanted = (np.maximum(one, _RULED_OUT) for one in rows)
        errors[position] = np.abs(row - wanted).max()
        largest = max(largest, float(np.abs(wanted).max(where=wanted > _RULED_OUT, initial=0)))
    return np.nan_to_num(errors / largest, nan=np.inf, posinf=np.inf)


class Verifier:
    """Keeps the original's logits, since an export that steps down verifies more than one file."""

    def __init__(self, original: Original) -> None:
        self._original = original
        self._case = cache(self._new_case)

    def verify(self, harness: Harness, tolerance: float) -> Parity:
        worst = 0.0
        for how, found, expected, first in self.comparisons(harness):
            if found.shape != expected.shape:
                raise ParityError(f"{how} gives logits of shape {found.shape}, and the original {expected.shape}")
            errors = errors_by_position(found, expected)
            worst = max(worst, float(errors.max()))
            if worst > tolerance:
                raise ParityError(
                    f"{how} differs from the original from position {first + np.argmax(errors > tolerance)} on, "
                    f"by up to {worst:.1e} of the largest logit (the limit is {tolerance:.0e})"
                )
        return Parity(error=worst, tolerance=tolerance, verified_length=_longest(harness))

    def comparisons(self, harness: Harness) -> Iterator[Comparison]:
        longest = _longest(harness)
        short = min(_SHORT, longest)
        for length in sorted({1, 2, 3} & set(range(short))):
            with suppress(OriginalFails):  # Some models need a few tokens. Then there is nothing to agree with.
                yield self._in_pieces(harness, f"a prompt of {length} tokens", length, [])
        yield self._in_pieces(harness, f"a prompt of {short} tokens", short, [])
        if harness.manifest.cached:
            yield self._in_pieces(harness, "decoding token by token", short, list(range(1, short)))
            yield self._in_pieces(harness, "a prompt in chunks", short, [2, 7, 8, 11, 19])
        elif longest > 4 * short:
            yield self._in_pieces(harness, f"a prompt of {longest // 3} tokens", longest // 3, [])
        if harness.manifest.batched:
            yield from (self._ragged(harness, short) if harness.manifest.cached else self._together(harness, short))
        steps = [longest - 2, longest - 1] if harness.manifest.cached else []
        yield self._in_pieces(harness, f"a prompt of {longest} tokens", longest, steps)

    def _new_case(self, length: int, seed: int) -> tuple[list[int], np.ndarray]:
        ids = self._original.random_ids(1, length, seed)
        return ids[0].tolist(), self._original.logits(ids)[0]

    def _in_pieces(self, harness: Harness, how: str, length: int, cuts: list[int]) -> Comparison:
        ids, expected = self._case(length, 1)
        sequences = harness.open_cache()
        row = sequences.add()
        found = np.empty((length, harness.manifest.vocab_size), np.float32)
        for start, stop in pairwise([0, *(cut for cut in cuts if 0 < cut < length), length]):
            found[start:stop] = sequences.extend([row], [ids[start:stop]], 0)[0]
        return Comparison(how, found, expected)

    def _ragged(self, harness: Harness, length: int) -> Iterator[Comparison]:
        cases = [self._case(length, seed) for seed in (1, 2, 3)]
        steps = min(3, length - 1)
        starts = [length - steps, 1, (length - steps + 1) // 2]
        sequences = harness.open_cache()
        rows = [sequences.add() for _ in cases]
        sequences.extend(rows, [ids[:start] for (ids, _), start in zip(cases, starts, strict=True)])
        for _ in range(steps):
            found = sequences.extend(rows, [[ids[len(row.tokens)]] for (ids, _), row in zip(cases, rows, strict=True)])
            for (_, expected), row, logits in zip(cases, rows, found, strict=True):
                position = len(row.tokens) - 1
                yield Comparison("a ragged batch", logits, expected[position : position + 1], position)

    def _together(self, harness: Harness, length: int) -> Iterator[Comparison]:
        cases = [self._case(length, seed) for seed in (1, 2, 3)]
        sequences = harness.open_cache()
        found = sequences.extend([sequences.add() for _ in cases], [ids for ids, _ in cases], 0)
        for (_, expected), logits in zip(cases, found, strict=True):
            yield Comparison("a batch", logits, expected)


def _longest(harness: Harness) -> int:
    return min(harness.manifest.context_length, MAX_LENGTH)
