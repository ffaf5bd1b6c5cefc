"""Drafts tokens by prompt lookup, which copies them from where the last few tokens occurred before."""

from collections.abc import Iterator

_NGRAM_SIZES = (6, 3, 2)
_LONG_MATCH = 16
# Before any evidence: the chance that a match goes on, by the bit length of its length (2-3, 4-7, 8-15, 16 or more).
_PRIOR = (0.0, 0.0, 0.2, 0.5, 0.75, 0.93)
_PRIOR_WEIGHT = 6.0
_DECAY = 0.97


class AcceptanceRate:
    """A moving average of how many draft tokens are accepted. It starts at `prior`, worth `weight` trials."""

    def __init__(self, prior: float, weight: float) -> None:
        self._hits = prior * weight
        self._trials = weight

    @property
    def chance(self) -> float:
        """The estimated probability that a draft token is accepted."""
        return self._hits / self._trials

    def record(self, hit: bool) -> None:
        """Count one draft token as accepted or rejected."""
        self._hits = self._hits * _DECAY + hit
        self._trials = self._trials * _DECAY + 1


class PromptLookup:
    """Follows an earlier occurrence of a sequence's last tokens, and learns how far such matches tend to go on.

    Every new token shows whether the match went on, drafted or not, so learning costs no pass.
    """

    def __init__(self, prompt: list[int]) -> None:
        self._tokens = list(prompt)
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = 0
        self._source = 0  # Where the match continues.
        self._matched = 0
        self._rates = [AcceptanceRate(chance, _PRIOR_WEIGHT) for chance in _PRIOR]

    @property
    def has_match(self) -> bool:
        """Whether the last tokens occurred before, so that there is something to propose."""
        return self._matched > 0

    def push(self, token: int) -> None:
        """Add the sequence's next token."""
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
        """Yield, for up to `limit` draft tokens, the chance that each is accepted if those before it are."""
        return (self._rate(self._matched + ahead).chance for ahead in range(limit if self._matched else 0))

    def propose(self, count: int) -> list[int]:
        """Return the `count` tokens that would continue the present match."""
        period = len(self._tokens) - self._source  # A match that runs into the end repeats itself.
        return [self._tokens[self._source + ahead % period] for ahead in range(count)]

    def _rate(self, matched: int) -> AcceptanceRate:
        return self._rates[min(matched, _LONG_MATCH).bit_length()]

    def _find_match(self) -> None:
        """Index the n-grams that are new, and find the latest earlier occurrence of the longest last one."""
        tokens = self._tokens
        for end in range(self._indexed, len(tokens)):
            for length in _NGRAM_SIZES:
                if length <= end:
                    self._followers[tuple(tokens[end - length : end])] = end
        self._indexed = len(tokens)
        self._matched = 0
        for length in _NGRAM_SIZES:
            if source := self._followers.get(tuple(tokens[-length:])):
                self._source = source
                while self._matched < min(source, _LONG_MATCH) and (
                    tokens[source - 1 - self._matched] == tokens[-1 - self._matched]
                ):
                    self._matched += 1
                return
