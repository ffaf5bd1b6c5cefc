"""Decides how many draft tokens speculative decoding proposes, and whether by prompt lookup or by a draft model.

The engine verifies draft tokens in one pass, so they change the speed and never the output.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from itertools import islice, repeat
from statistics import median_low
from time import perf_counter

from kvport.decode.draft_model import DraftModel
from kvport.decode.prompt_lookup import AcceptanceRate
from kvport.decode.sequence import Sequence
from kvport.format.manifest import Manifest, Precision
from kvport_common.errors import KvportError

MAX_DRAFT_TOKENS = 24

# The unit of every cost here is the model's plain decode pass: one token, with no draft tokens.
TOKEN_COST: dict[Precision, float] = {"fp32": 0.08, "fp16": 0.08, "int8": 0.17, "int4": 0.22}
"""What one more token adds to a pass. Measured on CPUs; only the trade-off rests on it."""
_RECURRENCE_COST = 0.2  # Added for a recurrence, which computes its tokens one after another.
_RECOMPUTING = 1.5  # A factor for fixed-size state, which computes accepted tokens again after a rejected one.

_TRIAL_TOKENS = 3
_TRIAL_SHARE = 0.02  # The share of the time that goes to trying a draft model that has been losing.
_HOPED_SAVING = 0.25  # On each token, from a draft model that is yet to be tried.
_WORTHWHILE = 1.03  # How much faster than prompt lookup a draft model must promise to be.
_LEAST_COST = 0.03  # Of verifying a draft token. A lower reading is noise, and would ask for very long drafts.
_PLAIN_EVERY = 32  # Rounds between two measurements of the plain pass, whose time grows with the text.
_SHORTEST_PREFILL = 16  # From this many tokens on, a pass of the draft model is timed as a prefill.


def best_count(chances: Iterable[float], token_cost: float) -> tuple[int, float]:
    """Return the number of draft tokens that gives the most tokens per unit of time, and that rate.

    `chances` has each one's chance of being accepted, and `token_cost` is what each adds to the pass.
    """
    count = 0
    all_accepted = expected = cost = 1.0
    for chance in chances:
        all_accepted *= chance
        if all_accepted / token_cost <= expected / cost:
            break
        count, expected, cost = count + 1, expected + all_accepted, cost + token_cost
    return count, expected / cost


class Speculator:
    """Proposes by prompt lookup. Its costs come from a table, not a clock, so every run makes the same passes."""

    def __init__(self, info: Manifest) -> None:
        self._table_cost = TOKEN_COST[info.precision] + (_RECURRENCE_COST if info.has_fixed_state else 0)
        self._recomputing = _RECOMPUTING if info.has_fixed_state else 1.0

    def propose(self, sequence: Sequence) -> list[int]:
        """Return the draft tokens for the sequence's next pass, which may be none."""
        if sequence.lookup is None or not sequence.lookup.has_match:
            return []
        return sequence.lookup.propose(self._by_lookup(sequence)[0])

    def record(self, drafted: int, accepted: int, seconds: float) -> None:
        """Learn from the latest pass: how many draft tokens it verified and accepted, and its time."""

    def forget(self, sequence: Sequence) -> None:
        """Drop what is held for a sequence that has left the engine."""

    def _by_lookup(self, sequence: Sequence) -> tuple[int, float]:
        chances = sequence.lookup.chances(min(sequence.draft_room, MAX_DRAFT_TOKENS)) if sequence.lookup else ()
        return best_count(chances, self._token_cost())

    def _token_cost(self) -> float:
        return self._table_cost * self._recomputing


class Measurements:
    """The latest few measurements of one cost."""

    def __init__(self) -> None:
        self._values: deque[float] = deque(maxlen=5)
        self.add: Callable[[float], None] = self._values.append

    def __len__(self) -> int:
        return len(self._values)

    def typical(self, default: float) -> float:
        """Return their median, which ignores a pause of the machine, or `default` if there are none."""
        return median_low(self._values) if self._values else default


class DraftSpeculator(Speculator):
    """Proposes by prompt lookup or by a draft model, whichever is faster by the costs that it measures."""

    def __init__(self, info: Manifest, draft: DraftModel) -> None:
        super().__init__(info)
        self._draft = draft
        self._follows: Sequence | None = None
        self._owner: Hashable = None
        self._acceptance = AcceptanceRate(0.8, _TRIAL_TOKENS)
        self._plain_seconds = Measurements()
        self._verify_cost, self._decode_cost, self._prefill_cost = Measurements(), Measurements(), Measurements()
        self._since_plain = 0
        self._allowance = math.inf
        """What a trial of the draft model may cost now."""
        self._used_draft_model = False

    def propose(self, sequence: Sequence) -> list[int]:
        self._used_draft_model = False
        if sequence.group.owner != self._owner:  # The time would show whether the draft model has seen a text.
            self._owner = sequence.group.owner
            self._draft.forget()
        if sequence.lookup is None or len(self._plain_seconds) < 2 or self._since_plain >= _PLAIN_EVERY:
            return []
        count, rate = self._by_lookup(sequence)
        drafts = self._by_draft(sequence, rate)
        self._used_draft_model = bool(drafts)
        return drafts or sequence.lookup.propose(count)

    def record(self, drafted: int, accepted: int, seconds: float) -> None:
        if drafted:
            self._since_plain += 1
            self._verify_cost.add(max((seconds / self._plain_seconds.typical(seconds) - 1) / drafted, _LEAST_COST))
        else:
            self._since_plain = 0
            self._plain_seconds.add(max(seconds, 1e-9))
        if not self._used_draft_model:
            self._allowance += _TRIAL_SHARE
            return
        for index in range(min(accepted + 1, drafted)):
            self._acceptance.record(index < accepted)

    def forget(self, sequence: Sequence) -> None:
        if sequence is self._follows:
            self._follows = None
            if not sequence.group.reuse:
                self._draft.forget()

    def _token_cost(self) -> float:
        return self._verify_cost.typical(self._table_cost) * self._recomputing

    def _by_draft(self, sequence: Sequence, rival_rate: float) -> list[int]:
        """Run the draft model if it promises to beat `rival_rate`, or if a trial of it is due."""
        limit = int(min(sequence.draft_room, MAX_DRAFT_TOKENS, self._draft.room(sequence.window_length)))
        cost = self._token_cost() + self._decode_cost.typical(0.5)
        count, rate = best_count(repeat(self._acceptance.chance, limit), cost)
        pays = bool(self._decode_cost) and rate > rival_rate * _WORTHWHILE
        if limit < 1 or not (pays or self._allowance >= _TRIAL_TOKENS * cost):
            return []
        self._follows, tokens = sequence, sequence.window()
        uncomputed = self._draft.follow(tokens)
        catching_up = (uncomputed - 1) * self._prefill_cost.typical(0.03)
        if catching_up > (1 / rival_rate - 1 / rate if pays else _HOPED_SAVING) * sequence.remaining:
            return []
        if not pays:
            if self._allowance < catching_up + _TRIAL_TOKENS * cost:
                return []
            count, self._allowance = min(limit, _TRIAL_TOKENS), 0
            # The text may have changed since the last trial, so old rejections count less.
            self._acceptance = AcceptanceRate(self._acceptance.chance, _TRIAL_TOKENS)
        return self._timed_drafts(sequence, tokens, uncomputed, count)

    def _timed_drafts(self, sequence: Sequence, tokens: list[int], uncomputed: int, count: int) -> list[int]:
        """Get `count` tokens from the draft model, and measure what its passes cost."""
        drafts: list[int] = []
        unit, started = self._plain_seconds.typical(1), perf_counter()
        try:
            for token in islice(self._draft.propose(tokens, sequence.preview_sampler()), count):
                now = perf_counter()
                cost, started = (now - started) / unit, now
                if drafts or uncomputed <= 2:
                    self._decode_cost.add(cost)
                elif uncomputed >= _SHORTEST_PREFILL:
                    self._prefill_cost.add(cost / uncomputed)
                drafts.append(token)
        except KvportError:  # A draft model that gives NaN, or runs out of memory, is only a bad one.
            self._acceptance.record(False)
        return drafts
