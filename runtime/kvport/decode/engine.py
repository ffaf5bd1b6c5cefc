"""Runs the decode loop, with continuous batching: sequences join and leave one running batch between steps."""

from __future__ import annotations

import time
from collections import deque
from typing import TYPE_CHECKING

import numpy as np

from kvport.cache.base import CHUNK
from kvport.cache.prefixes import PREFIX_BYTES, PrefixCache, PrefixQuery
from kvport.decode.sequence import Sequence
from kvport.decode.speculation import Speculator
from kvport.format.manifest import Manifest

if TYPE_CHECKING:
    from kvport.cache.base import Cache, Slot

BATCH_SIZE = 16
# A step's prefill ends after this many tokens. Within that, the cache cuts prompts into passes by its `chunk_size`.
PREFILL_BUDGET = 2 * CHUNK
SHARED_PREFILL_BUDGET = CHUNK // 2  # While other sequences wait for their next token.


class Engine:
    """Runs up to `batch_size` sequences together, and queues the rest. It is for one thread at a time.

    A sequence waits, is prefilled, and then decodes until it is done. Each step runs one decode pass, and then some
    prefill.

    Most kernels round differently for passes of different shapes. So unless the session is batch-invariant, a
    reproducible sequence runs apart. It gets the passes that it would have cold and alone: a prefill in whole chunks,
    and decode passes that it shares with no other.
    """

    def __init__(
        self,
        cache: Cache,
        info: Manifest,
        *,
        batch_size: int = BATCH_SIZE,
        prefix_bytes: int = PREFIX_BYTES,
        speculator: Speculator | None = None,
    ) -> None:
        self.batch_size = batch_size
        self._cache = cache
        self._is_incremental = info.can_speculate
        self._by_lookup = Speculator(info)
        self._speculator = speculator or self._by_lookup
        self._prefixes = PrefixCache(cache, prefix_bytes)
        self._waiting: deque[Sequence] = deque()
        self._slots: dict[Sequence, Slot] = {}
        self._decoding: list[Sequence] = []
        # For each prompt, the value of `_tokens_prefilled` at which its prefill would end if it were alone. The
        # earliest goes first, so a short prompt overtakes a long one, and a long one is not overtaken for ever.
        self._prefilling: dict[Sequence, int] = {}
        self._tokens_prefilled = 0

    def __len__(self) -> int:
        return len(self._waiting) + self.running

    @property
    def running(self) -> int:
        """How many sequences have a place in the batch."""
        return len(self._prefilling) + len(self._decoding)

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence."""
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Free the sequence's place, if it has one."""
        if sequence in self._prefilling:
            del self._prefilling[sequence]
        elif sequence in self._decoding:
            self._decoding.remove(sequence)
        else:
            if sequence in self._waiting:
                self._waiting.remove(sequence)
            return
        sequence.release()
        if (slot := self._slots.pop(sequence, None)) is None:
            return
        self._speculator.forget(sequence)
        if self._is_incremental and sequence.group.reuse and sequence.error is None:
            self._prefixes.close(slot, sequence.group.owner, last=not self._slots)
        else:
            self._cache.remove(slot)

    def step(self) -> list[Sequence]:
        """Decode a token or more for each running sequence, then prefill. Return the sequences that advanced.

        One that finished or failed has left the engine. A failure is in its `error`, and is not raised.
        """
        advanced = self._decode() if self._decoding else []
        self._retire(advanced)
        if self._waiting or self._prefilling:
            self._admit()
            advanced += self._prefill_prompts()
        return advanced

    def _runs_apart(self, sequence: Sequence) -> bool:
        return sequence.group.reproducible and not self._cache.session.batch_invariant

    def _retire(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.done:
                self.remove(sequence)

    def _admit(self) -> None:
        while self._waiting and self.running < self.batch_size:
            sequence = self._waiting.popleft()
            sequence.begin()
            self._prefilling[sequence] = self._tokens_prefilled + sequence.window_length

    def _prefill_prompts(self) -> list[Sequence]:
        """Spend one step's budget on the prompts, and return the sequences whose prefill has ended."""
        budget = SHARED_PREFILL_BUDGET if self._decoding else PREFILL_BUDGET
        advanced, started = [], self._prefill_single_tokens()
        for sequence in sorted(self._prefilling, key=self._prefilling.__getitem__):
            try:
                count = 0 if sequence.done or sequence in started else self._prefill(sequence, budget)
            except Exception as error:
                sequence.error, count = error, 0
            self._tokens_prefilled += count
            if sequence.done or len(sequence.tokens) > sequence.prompt_length:
                del self._prefilling[sequence]
                self._decoding.append(sequence)
                advanced.append(sequence)
            if (budget := budget - count) <= 0:
                break
        self._retire(advanced)
        return advanced

    def _prefill_single_tokens(self) -> list[Sequence]:
        """Run the prompts of a single token in one shared pass, as in decoding, and return their sequences."""
        new = [one for one in self._prefilling if one not in self._slots and not (one.done or one.unscored)]
        if len(single := [one for one in new if one.window_length == 1 and not self._runs_apart(one)]) < 2:
            return []
        for sequence in single:
            self._open(sequence)
        self._run_pass(single, [])
        return single

    def _prefill(self, sequence: Sequence, budget: int) -> int:
        """Prefill about `budget` tokens, and sample the first new one if the prompt ends. Return how many."""
        if sequence not in self._slots:
            self._open(sequence)
        if sequence.unscored:
            return sequence.score_prompt(self._cache, self._slots[sequence])
        slot, uncached = self._slots[sequence], self._uncached(sequence)
        if self._runs_apart(sequence) or not self._decoding:  # A chunk is cut short only to keep others going.
            budget = self._cache.round_up(len(slot.tokens), budget)
        if self._is_incremental and len(uncached) > budget:
            self._cache.extend([slot], [uncached[:budget]], 1)
            return budget
        self._accept(sequence, self._cache.extend([slot], [uncached], 1)[0], [])
        return len(uncached)

    def _open(self, sequence: Sequence) -> None:
        """Give the sequence a slot, with as much of its prompt as the prefix cache has."""
        if self._is_incremental and not sequence.unscored:
            group = sequence.group
            known = sequence.window()[:-1]  # The last token has to run, for its logits.
            peers = [other for other in (*self._prefilling, *self._decoding) if other.group.owner == group.owner]
            running = [self._slots[other] for other in peers if other in self._slots]
            queued = (other.window() for other in peers if other is not sequence and other not in self._slots)
            query = PrefixQuery(known, group.owner, group.reuse, self._runs_apart(sequence))
            slot = self._prefixes.open(query, running, queued)
        else:
            slot = self._cache.add()
        self._slots[sequence] = slot
        sequence.reused = len(slot.tokens)

    def _uncached(self, sequence: Sequence) -> list[int]:
        """Return the tokens that the model should see and that the sequence's slot does not hold yet."""
        return sequence.window(len(self._slots[sequence].tokens))

    def _decode(self) -> list[Sequence]:
        """Run one pass for all sequences that may share it, and the passes of those that run apart."""
        shared = [sequence for sequence in self._decoding if not self._runs_apart(sequence)]
        apart = [sequence for sequence in self._decoding if self._runs_apart(sequence)]
        if shared and apart:  # These go one to a step, so that the others never wait for more than one of them.
            del apart[1:]
            self._decoding.remove(apart[0])
            self._decoding.append(apart[0])
        if len(shared) > 1:  # A pass over several tokens of one slot is not shared, so speculation would not pay.
            self._run_pass(shared, [])
        elif shared:
            self._speculate(shared[0], self._speculator)
        for sequence in apart:  # Whether a draft model is used depends on timing, which no second run would repeat.
            self._speculate(sequence, self._by_lookup)
        return shared + apart

    def _is_behind(self, slot: Slot) -> bool:
        """Whether a rejected draft token rolled fixed-size state back to a checkpoint, and it has yet to catch up."""
        return self._cache.reachable(slot, len(slot.tokens)) < len(slot.tokens)

    def _speculate(self, sequence: Sequence, speculator: Speculator) -> None:
        """Run a decode pass for one sequence, with whatever draft tokens the speculator proposes."""
        slot = self._slots[sequence]
        if self._is_behind(slot):
            self._run_pass([sequence], [])
            return
        if drafts := speculator.propose(sequence):
            self._cache.checkpoint_state(slot)
        before, only_last = len(sequence.tokens), len(slot.tokens) == sequence.window_length - 1
        seconds = self._run_pass([sequence], drafts)
        if only_last and not sequence.done:
            speculator.record(len(drafts), len(sequence.tokens) - before - 1, seconds)

    def _run_pass(self, sequences: list[Sequence], drafts: list[int]) -> float:
        """Run one decode pass and sample from it. Return the seconds that the model took."""
        slots = [self._slots[sequence] for sequence in sequences]
        tokens = [self._uncached(sequence) + drafts for sequence in sequences]
        started = time.perf_counter()
        try:
            logits = self._cache.extend(slots, tokens, 1 + len(drafts))
        except Exception as error:
            if len(sequences) == 1:
                sequences[0].error = error
                return 0
            for sequence in sequences:  # Find whose fault it was. A failed pass leaves the slots as they were.
                self._run_pass([sequence], [])
            return 0
        seconds = time.perf_counter() - started
        for sequence, own in zip(sequences, logits, strict=True):
            self._accept(sequence, own, drafts)
        return seconds

    def _accept(self, sequence: Sequence, logits: np.ndarray, drafts: list[int]) -> None:
        """Sample each position's token as usual, for as long as it equals the draft token, and trim the rejected ones.

        So draft tokens cannot change the output.
        """
        slot, window_start = self._slots[sequence], sequence.window_start
        accepted = 0
        try:
            token = sequence.advance(logits[0])
            while accepted < len(drafts) and token == drafts[accepted] and not sequence.done:
                accepted += 1
                token = sequence.advance(logits[accepted])
        except Exception as error:
            sequence.error = error
            return
        if sequence.window_start != window_start:
            self._cache.trim(slot, 0)
        elif accepted < len(drafts):
            self._cache.trim(slot, len(slot.tokens) - len(drafts) + accepted)
