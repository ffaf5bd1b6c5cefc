"""Guesses at the next tokens, from where the last few occurred before."""

from collections.abc import Iterator

_KEY_LENGTHS = (6, 3, 2)
_LONG_MATCH = 16
# Before any evidence: the chance that a match goes on, by the bit length of its length (2-3, 4-7, 8-15, 16 or more).
_PRIOR = (0.0, 0.0, 0.2, 0.5, 0.75, 0.93)
_PRIOR_WEIGHT = 6.0
_MEMORY = 0.97


class HitRate:
    """The share of recent guesses that were right."""

    def __init__(self, prior: float, weight: float) -> None:
        self._hits = prior * weight
        self._trials = weight

    @property
    def chance(self) -> float:
        return self._hits / self._trials

    def record(self, hit: bool) -> None:
        self._hits = self._hits * _MEMORY + hit
        self._trials = self._trials * _MEMORY + 1


class Lookup:
    """Follows an earlier occurrence of a sequence's last tokens, and learns how far such matches tend to go on.

    Every new token shows whether the match went on, guessed or not, so learning costs no pass.
    """

    def __init__(self, prompt: list[int]) -> None:
        self._tokens = list(prompt)
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = 0
        self._source = 0  # Where the match continues.
        self._matched = 0
        self._rates = [HitRate(chance, _PRIOR_WEIGHT) for chance in _PRIOR]

    def push(self, token: int) -> None:
        hit = self._matched > 0 and self._tokens[self._source] == token
        if self._matched:
            self._rate(self._matched).record(hit)
        self._tokens.append(token)
        if hit:
            self._source += 1
            self._matched += 1
        else:
            self._find_match()

    def chances(self, limit: int) -> Iterator[float]:
        """For each guess, the chance that it is right if those before it are."""
        return (self._rate(self._matched + ahead).chance for ahead in range(limit if self._matched else 0))

    def guess(self, count: int) -> list[int]:
        period = len(self._tokens) - self._source  # A match that runs into the end repeats itself.
        return [self._tokens[self._source + ahead % period] for ahead in range(count)]

    def _rate(self, matched: int) -> HitRate:
        return self._rates[min(matched, _LONG_MATCH).bit_length()]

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
