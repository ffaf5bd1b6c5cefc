"""Samples one token from one position's logits, and seeds the random generators that do so."""

import copy
import hashlib
import math
import secrets
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from kvport.decode.processors import Processor
from kvport.settings import Settings
from kvport_common.errors import KvportError

_GREEDY_BELOW = 1e-6  # A lower temperature would overflow float32.
_BLOCK = 256
_SEED_BITS = 53  # What survives a trip through any JSON parser.


class LogitsError(KvportError):
    """The model's output is not usable as scores."""

    def __init__(self) -> None:
        super().__init__(
            "The model's logits are NaN or infinite. If the file is fp16 or quantized, export it again with "
            "--precision fp32; `kvport check MODEL` tells whether the file is damaged."
        )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # So that it can leave a worker of a process pool.


class TokenCandidate(NamedTuple):
    """One of the most likely tokens at a position."""

    token_id: int
    logprob: float


class Scores(NamedTuple):
    """The model's own log-probabilities at one position, before temperature, penalties and filters."""

    chosen: float
    top: tuple[TokenCandidate, ...]


class Sampler:
    """Chooses one sequence's tokens, with its own random generator."""

    def __init__(
        self,
        settings: Settings,
        generator: np.random.Generator,
        processors: Iterable[Processor] = (),
        constraint: Processor | None = None,
    ) -> None:
        self._settings = settings
        self._generator = generator
        self._processors = list(processors)
        self._constraint = constraint
        if constraint is not None:
            self._processors.append(constraint)

    def choose(self, logits: np.ndarray) -> int:
        """Sample the next token, and tell the processors of it."""
        token = self._pick(logits)
        for processor in self._processors:
            processor.accept(token)
        return token

    def preview(self) -> Callable[[np.ndarray], int]:
        """Return a function that samples with the random numbers that `choose` will use next, and changes nothing here.

        So a draft model with nearly the same logits nearly always proposes the tokens that will be accepted. Processors
        are not told of draft tokens, so a constraint applies to the first alone.
        """
        twin = copy.copy(self)
        twin._generator = copy.deepcopy(self._generator)

        def choose(logits: np.ndarray) -> int:
            token = twin._pick(logits)
            twin._processors = [processor for processor in self._processors if processor is not self._constraint]
            return token

        return choose

    def _pick(self, logits: np.ndarray) -> int:
        token = _best(logits)
        if self._processors:
            logits = self._processed(logits)
            token = _best(logits)
        if self._settings.temperature >= _GREEDY_BELOW:
            token = draw(weigh(logits, float(logits[token]), self._settings), self._generator)
        return token

    def _processed(self, logits: np.ndarray) -> np.ndarray:
        logits = logits.copy()
        for processor in self._processors:
            processor.mask(logits)
        if logits.max() == -np.inf:
            raise KvportError(
                "The settings leave no token to choose. Loosen suppress_tokens, bad_words_ids, no_repeat_ngram_size, "
                "min_new_tokens or the constraint on the output."
            )
        return logits


def _best(logits: np.ndarray) -> int:
    token = int(logits.argmax())  # The first NaN, if there is one.
    if not math.isfinite(logits[token]):
        raise LogitsError
    return token


def weigh(logits: np.ndarray, peak: float, settings: Settings) -> np.ndarray:
    """Return each token's probability over the best one's, after temperature, top-k, top-p and min-p in that order."""
    if not 0 < settings.top_k < len(logits):
        return _weigh_candidates(logits, peak, settings)
    ids = top_ids(logits, settings.top_k)
    weights = np.zeros(len(logits), np.float32)
    weights[ids] = _weigh_candidates(logits[ids], peak, settings)
    return weights


def _weigh_candidates(logits: np.ndarray, peak: float, settings: Settings) -> np.ndarray:
    weights = logits - peak
    if settings.temperature != 1:
        with np.errstate(over="ignore"):  # A banned token's logit may be the lowest float.
            weights *= 1 / settings.temperature
    np.exp(weights, out=weights)
    floor = max(settings.min_p, _nucleus_floor(weights, settings.top_p) if settings.top_p < 1 else 0)
    if floor:
        weights *= weights >= floor
    return weights


def top_ids(logits: np.ndarray, k: int) -> np.ndarray:
    """Return the ids of the `k` largest logits and of any that tie with the last, in order of id."""
    # The k-th largest of a subset is a floor, which leaves few values to partition.
    subset = logits[:: max(1, math.isqrt(len(logits) // k))]
    ids = np.flatnonzero(logits >= np.partition(subset, -k)[-k])
    values = logits[ids]
    return ids[values >= np.partition(values, -k)[-k]]


def _nucleus_floor(weights: np.ndarray, top_p: float) -> float:
    """Return the smallest weight among the fewest tokens that hold `top_p` of the total."""
    total = float(weights.sum())
    # Tokens lighter than this cannot hold the remaining share even together, so they need no sorting.
    negligible = min(1.0, (1 - top_p) * total / len(weights))
    heavy = np.sort(weights.compress(weights >= negligible))[::-1]
    needed = int(heavy.cumsum(dtype=np.float64).searchsorted(top_p * total))
    return float(heavy[min(needed, len(heavy) - 1)])


def draw(weights: np.ndarray, generator: np.random.Generator) -> int:
    """Draw an index in proportion to its weight: first a block of ids, then an id within it.

    Each is a race of exponential clocks. Unlike a search in cumulative sums, a race rarely gets another winner when
    the weights move by rounding, as they do between a pass over one token and a pass over several.
    """
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    clocks = generator.standard_exponential(len(blocks) + _BLOCK)
    start = int((blocks / clocks[_BLOCK:]).argmax()) * _BLOCK
    block = weights[start : start + _BLOCK]
    return start + int((block / clocks[: len(block)]).argmax())


def score(logits: np.ndarray, token: int, top: int) -> Scores:
    """Return the log-probability of `token`, and the `top` most likely tokens with theirs."""
    peak = float(logits.max())
    norm = peak + math.log(np.exp(logits - peak).sum())
    ids = top_ids(logits, min(top, len(logits))) if top else np.empty(0, np.intp)
    best = ids[np.argsort(-logits[ids], kind="stable")[:top]]
    return Scores(float(logits[token]) - norm, tuple(TokenCandidate(int(i), float(logits[i]) - norm) for i in best))


def fresh_seed() -> int:
    """Draw a seed for a request that names none."""
    return secrets.randbits(_SEED_BITS)


def nth_seed(seed: int, n: int) -> int:
    """Derive the seed of sample `n` in a series. Sample 0 has `seed` itself."""
    if n == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed}/{n}".encode()).digest()) % (1 << _SEED_BITS)


def generator_for(seed: int, prompt: list[int]) -> np.random.Generator:
    """Make a sequence's random generator. The prompt is mixed in, so prompts under one seed draw independently."""
    return np.random.default_rng([zlib.crc32(np.array(prompt, "<u4").tobytes()), seed])
