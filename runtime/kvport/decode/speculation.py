"""How many tokens to guess, and from which source. Guesses change the speed, and never the output."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from itertools import islice, repeat
from statistics import median_low
from time import perf_counter

from kvport.decode.draft_model import DraftModel
from kvport.decode.prompt_lookup import HitRate
from kvport.decode.sequence import Sequence
from kvport.format.manifest import Manifest, Precision
from kvport_common.errors import KvportError

MAX_GUESSES = 24

# Every cost here is a share of the model's pass over one token.
TOKEN_COST: dict[Precision, float] = {"fp32": 0.08, "fp16": 0.08, "int8": 0.17, "int4": 0.22}
"""What one more token adds to a pass. Measured on CPUs; only the trade-off rests on it."""
_RECURRENCE_COST = 0.2  # A recurrence takes its tokens in turn.
_REREADING = 1.5  # Fixed-size state reads the right guesses again after a wrong one.

_TRIAL_GUESSES = 3
_TRIAL_SHARE = 0.02  # Of the time, spent on trying a draft that has been losing.
_HOPED_SAVING = 0.25  # On each token, from a draft that is yet to be tried.
_WORTHWHILE = 1.03
_LEAST_COST = 0.03  # Of checking a guess. A lower reading is noise, and would ask for very long guesses.
_PLAIN_EVERY = 32  # Rounds. A pass without guesses is the unit of cost, and it grows with the text.
_LONG_READ = 16  # Tokens.


def best_count(chances: Iterable[float], token_cost: float) -> tuple[int, float]:
    """The number of guesses that gives the most tokens per unit of time, and that rate."""
    count = 0
    all_right = expected = cost = 1.0
    for chance in chances:
        all_right *= chance
        if all_right / token_cost <= expected / cost:
            break
        count, expected, cost = count + 1, expected + all_right, cost + token_cost
    return count, expected / cost


class Speculator:
    """Guesses by lookup. Its costs come from a table and not from a clock, so a run makes the same passes each time."""

    def __init__(self, info: Manifest) -> None:
        self._table_cost = TOKEN_COST[info.precision] + _RECURRENCE_COST * info.has_fixed_state
        self._rereading = _REREADING if info.has_fixed_state else 1.0

    def guess(self, sequence: Sequence) -> list[int]:
        if sequence.lookup is None:
            return []
        return sequence.lookup.guess(self._by_lookup(sequence)[0])

    def record(self, guessed: int, right: int, seconds: float) -> None:
        """The outcome of the latest guesses, and the time of the pass that checked them."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has left."""

    def _by_lookup(self, sequence: Sequence) -> tuple[int, float]:
        chances = sequence.lookup.chances(min(sequence.room, MAX_GUESSES)) if sequence.lookup else ()
        return best_count(chances, self._token_cost())

    def _token_cost(self) -> float:
        return self._table_cost * self._rereading


class Readings:
    """The latest few measurements of one cost. Their median passes over a pause of the machine."""

    def __init__(self) -> None:
        self._values: deque[float] = deque(maxlen=5)
        self.add: Callable[[float], None] = self._values.append

    def __len__(self) -> int:
        return len(self._values)

    def typical(self, default: float) -> float:
        return median_low(self._values) if self._values else default


class DraftSpeculator(Speculator):
    """Takes the lookup's guesses or the draft's, whichever promise more tokens a second by the costs measured here."""

    def __init__(self, info: Manifest, draft: DraftModel) -> None:
        super().__init__(info)
        self._draft = draft
        self._follows: Sequence | None = None
        self._owner: Hashable = None
        self._hits = HitRate(0.8, _TRIAL_GUESSES)
        self._plain_seconds = Readings()
        self._checking, self._stepping, self._reading = Readings(), Readings(), Readings()
        self._since_plain = 0
        self._allowance = math.inf
        """What a trial of the draft may cost now."""
        self._drafted = False

    def guess(self, sequence: Sequence) -> list[int]:
        self._drafted = False
        if sequence.group.owner != self._owner:  # Whether the draft has read a text already would show in the time.
            self._owner = sequence.group.owner
            self._draft.forget()
        if sequence.lookup is None or len(self._plain_seconds) < 2 or self._since_plain >= _PLAIN_EVERY:
            return []
        count, rate = self._by_lookup(sequence)
        guesses = self._by_draft(sequence, rate)
        self._drafted = bool(guesses)
        return guesses or sequence.lookup.guess(count)

    def record(self, guessed: int, right: int, seconds: float) -> None:
        if guessed:
            self._since_plain += 1
            self._checking.add(max((seconds / self._plain_seconds.typical(seconds) - 1) / guessed, _LEAST_COST))
        else:
            self._since_plain = 0
            self._plain_seconds.add(max(seconds, 1e-9))
        if not self._drafted:
            self._allowance += _TRIAL_SHARE
            return
        for index in range(min(right + 1, guessed)):
            self._hits.record(index < right)

    def forget(self, sequence: Sequence) -> None:
        if sequence is self._follows:
            self._follows = None
            if not sequence.group.reuse:
                self._draft.forget()

    def _token_cost(self) -> float:
        return self._checking.typical(self._table_cost) * self._rereading

    def _by_draft(self, sequence: Sequence, rival_rate: float) -> list[int]:
        limit = int(min(sequence.room, MAX_GUESSES, self._draft.room(sequence.window_length)))
        cost = self._token_cost() + self._stepping.typical(0.5)
        count, rate = best_count(repeat(self._hits.chance, limit), cost)
        pays = bool(self._stepping) and rate > rival_rate * _WORTHWHILE
        if limit < 1 or not (pays or self._allowance >= _TRIAL_GUESSES * cost):
            return []
        self._follows, tokens = sequence, sequence.window()
        unread = self._draft.follow(tokens)
        catching_up = (unread - 1) * self._reading.typical(0.03)
        if catching_up > (1 / rival_rate - 1 / rate if pays else _HOPED_SAVING) * sequence.remaining:
            return []
        if not pays:
            if self._allowance < catching_up + _TRIAL_GUESSES * cost:
                return []
            count, self._allowance = min(limit, _TRIAL_GUESSES), 0
            self._hits = HitRate(self._hits.chance, _TRIAL_GUESSES)  # The text may have changed: old misses count less.
        return self._timed_guesses(sequence, tokens, unread, count)

    def _timed_guesses(self, sequence: Sequence, tokens: list[int], unread: int, count: int) -> list[int]:
        guesses: list[int] = []
        unit, started = self._plain_seconds.typical(1), perf_counter()
        try:
            for token in islice(self._draft.guesses(tokens, sequence.rehearse()), count):
                now = perf_counter()
                cost, started = (now - started) / unit, now
                if guesses or unread <= 2:
                    self._stepping.add(cost)
                elif unread >= _LONG_READ:
                    self._reading.add(cost / unread)
                guesses.append(token)
        except KvportError:  # A draft that overflows, or runs out of memory, is only a bad draft.
            self._hits.record(False)
        return guesses
