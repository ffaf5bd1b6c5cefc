"""Guesses at the next tokens, from where the last few occurred before."""

from kvport.format.manifest import Precision

MAX_GUESSES = 24

# What one more token adds to a pass, as a share of a pass over one. Measured on CPUs; only the trade-off rests on it.
TOKEN_COST: dict[Precision, float] = {"fp32": 0.08, "fp16": 0.08, "int8": 0.17, "int4": 0.22}

_KEY_LENGTHS = (6, 3, 2)
_LONG_MATCH = 16
# Before any evidence: the chance that a match goes on, by the bit length of its length (2-3, 4-7, 8-15, 16 or more).
_PRIOR = (0.0, 0.0, 0.2, 0.5, 0.75, 0.93)
_PRIOR_WEIGHT = 6.0
_MEMORY = 0.97


class Lookup:
    """Follows an earlier occurrence of a sequence's last tokens, and learns how far such matches tend to go on.

    Every new token shows whether the match went on, guessed or not, so learning costs no pass. Nothing here reads a
    clock: a run makes the same passes every time.
    """

    def __init__(self, prompt: list[int], token_cost: float) -> None:
        self._tokens = list(prompt)
        self._token_cost = token_cost
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = 0
        self._source = 0  # Where the match continues.
        self._matched = 0
        self._hits = [chance * _PRIOR_WEIGHT for chance in _PRIOR]
        self._trials = [_PRIOR_WEIGHT] * len(_PRIOR)

    def push(self, token: int) -> None:
        hit = self._matched > 0 and self._tokens[self._source] == token
        if self._matched:
            bucket = _bucket(self._matched)
            self._hits[bucket] = self._hits[bucket] * _MEMORY + hit
            self._trials[bucket] = self._trials[bucket] * _MEMORY + 1
        self._tokens.append(token)
        if hit:
            self._source += 1
            self._matched += 1
        else:
            self._find_match()

    def guess(self, limit: int) -> list[int]:
        """As many tokens as raise the expected number of tokens per unit of time."""
        guesses: list[int] = []
        chance = expected = cost = 1.0
        period = len(self._tokens) - self._source  # A match that runs into the end repeats itself.
        for ahead in range(min(limit, MAX_GUESSES) if self._matched else 0):
            bucket = _bucket(self._matched + ahead)
            chance *= self._hits[bucket] / self._trials[bucket]
            if chance / self._token_cost <= expected / cost:
                break
            expected += chance
            cost += self._token_cost
            guesses.append(self._tokens[self._source + ahead % period])
        return guesses

    def _find_match(self) -> None:
        tokens = self._tokens
        for end in range(self._indexed, len(tokens)):
            for length in _KEY_LENGTHS:
                if length <= end:
                    self._followers[tuple(tokens[end - length : end])] = end
        self._indexed = len(tokens)
        self._matched = 0
        for length in _KEY_LENGTHS:
            if source := self._followers.get(tuple(tokens[-length:])):
                self._source = source
                while self._matched < min(source, _LONG_MATCH) and (
                    tokens[source - 1 - self._matched] == tokens[-1 - self._matched]
                ):
                    self._matched += 1
                return


def _bucket(matched: int) -> int:
    return min(matched, _LONG_MATCH).bit_length()
