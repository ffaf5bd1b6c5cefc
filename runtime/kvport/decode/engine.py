"""The decode loop: token ids in, token ids out, for any number of sequences that come and go."""

from __future__ import annotations

import time
from collections import deque
from typing import TYPE_CHECKING

import numpy as np

from kvport.cache.prefixes import PREFIX_BYTES, PrefixCache, Query
from kvport.decode.sequence import Sequence
from kvport.decode.speculation import Speculator
from kvport.format.manifest import Manifest

if TYPE_CHECKING:
    from kvport.cache.base import Cache, Slot

BATCH_SIZE = 16
PREFILL_BUDGET = 512
"""Prompt tokens in one step."""
SHARED_PREFILL_BUDGET = 128  # While others wait for their next token.


class Engine:
    """Runs up to `batch_size` sequences together, and queues the rest. For one thread at a time.

    Kernels round differently for passes of different shapes. So a reproducible sequence always gets the passes that
    it would have cold and alone: a prefill in whole chunks, and decode passes that it shares with no other.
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
        self._cached = info.can_speculate
        self._by_lookup = Speculator(info)
        self._speculator = speculator or self._by_lookup
        self._prefixes = PrefixCache(cache, prefix_bytes)
        self._waiting: deque[Sequence] = deque()
        self._slots: dict[Sequence, Slot] = {}
        self._decoding: list[Sequence] = []
        # The value of `_tokens_read` at which each prompt would be read if it were alone. The earliest goes first, so
        # a short prompt overtakes a long one, and a long one is not overtaken for ever.
        self._reading: dict[Sequence, int] = {}
        self._tokens_read = 0

    def __len__(self) -> int:
        return len(self._waiting) + self.running

    @property
    def running(self) -> int:
        return len(self._reading) + len(self._decoding)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Free the sequence's place, if it has one."""
        if sequence in self._reading:
            del self._reading[sequence]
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
        if self._cached and sequence.group.reuse and sequence.error is None:
            self._prefixes.close(slot, sequence.group.owner, last=not self._slots)
        else:
            self._cache.remove(slot)

    def step(self) -> list[Sequence]:
        """Give each decoding sequence a token or more, then read a chunk of prompt. Returns the sequences that moved.

        One that finished or failed has left. A failure is in its `error`, and is not raised.
        """
        moved = self._decode() if self._decoding else []
        self._retire(moved)
        if self._waiting or self._reading:
            self._admit()
            moved += self._read_prompts()
        return moved

    def _retire(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.done:
                self.remove(sequence)

    def _admit(self) -> None:
        while self._waiting and self.running < self.batch_size:
            sequence = self._waiting.popleft()
            sequence.begin()
            self._reading[sequence] = self._tokens_read + sequence.window_length

    def _read_prompts(self) -> list[Sequence]:
        budget = SHARED_PREFILL_BUDGET if self._decoding else PREFILL_BUDGET
        moved, started = [], self._start_together()
        for sequence in sorted(self._reading, key=self._reading.__getitem__):
            try:
                count = 0 if sequence.done or sequence in started else self._read(sequence, budget)
            except Exception as error:
                sequence.error, count = error, 0
            self._tokens_read += count
            if sequence.done or len(sequence.tokens) > sequence.prompt_length:
                del self._reading[sequence]
                self._decoding.append(sequence)
                moved.append(sequence)
            if (budget := budget - count) <= 0:
                break
        self._retire(moved)
        return moved

    def _start_together(self) -> list[Sequence]:
        """Prompts of a single token share a pass, as later tokens do."""
        new = [one for one in self._reading if one not in self._slots and not (one.done or one.unscored)]
        if len(single := [one for one in new if one.window_length == 1 and not one.group.reproducible]) < 2:
            return []
        for sequence in single:
            self._open(sequence)
        self._pass(single, [])
        return single

    def _read(self, sequence: Sequence, budget: int) -> int:
        """Feed up to `budget` tokens of the prompt, and choose a token if that was the last of it."""
        if sequence not in self._slots:
            self._open(sequence)
        if sequence.unscored:
            return sequence.score_prompt(self._cache, self._slots[sequence])
        slot, unread = self._slots[sequence], self._unread(sequence)
        if sequence.group.reproducible or not self._decoding:  # Round the budget up to whole chunks.
            start = len(slot.tokens)
            budget = next(end - start for end in self._cache.chunk_ends(start) if end - start >= budget)
        if self._cached and len(unread) > budget:
            self._cache.extend([slot], [unread[:budget]], 1)
            return budget
        self._accept(sequence, self._cache.extend([slot], [unread], 1)[0], [])
        return len(unread)

    def _open(self, sequence: Sequence) -> None:
        if self._cached and not sequence.unscored:
            group = sequence.group
            known = sequence.window()[:-1]  # The last token has to run, for its logits.
            peers = [other for other in (*self._reading, *self._decoding) if other.group.owner == group.owner]
            running = [self._slots[other] for other in peers if other in self._slots]
            queued = (other.window() for other in peers if other is not sequence and other not in self._slots)
            slot = self._prefixes.open(Query(known, group.owner, group.reuse, group.reproducible), running, queued)
        else:
            slot = self._cache.add()
        self._slots[sequence] = slot
        sequence.reused = len(slot.tokens)

    def _unread(self, sequence: Sequence) -> list[int]:
        return sequence.window(len(self._slots[sequence].tokens))

    def _decode(self) -> list[Sequence]:
        """Run one pass for all sequences that may share it, and the passes of the reproducible ones."""
        shared = [sequence for sequence in self._decoding if not sequence.group.reproducible]
        apart = [sequence for sequence in self._decoding if sequence.group.reproducible]
        if shared and apart:  # These take turns, so that the others never wait for more than one of them.
            del apart[1:]
            self._decoding.remove(apart[0])
            self._decoding.append(apart[0])
        if len(shared) > 1:  # A pass over several tokens of one slot is not shared, so speculation would not pay.
            self._pass(shared, [])
        elif shared:
            self._speculate(shared[0], self._speculator)
        for sequence in apart:  # A draft model is used as the clock suggests, which no second run would repeat.
            self._speculate(sequence, self._by_lookup)
        return shared + apart

    def _is_behind(self, slot: Slot) -> bool:
        """After a wrong guess, fixed-size state has tokens to read again. Another would only add to them."""
        return self._cache.reachable(slot, len(slot.tokens)) < len(slot.tokens)

    def _speculate(self, sequence: Sequence, speculator: Speculator) -> None:
        if self._is_behind(self._slots[sequence]):
            self._pass([sequence], [])
            return
        if guesses := speculator.guess(sequence):
            self._cache.checkpoint_state(self._slots[sequence])
        before, only_last = len(sequence.tokens), len(self._slots[sequence].tokens) == sequence.window_length - 1
        seconds = self._pass([sequence], guesses)
        if only_last and not sequence.done:
            speculator.record(len(guesses), len(sequence.tokens) - before - 1, seconds)

    def _pass(self, sequences: list[Sequence], guesses: list[int]) -> float:
        """Gives the model's time for it."""
        slots = [self._slots[sequence] for sequence in sequences]
        tokens = [self._unread(sequence) + guesses for sequence in sequences]
        started = time.perf_counter()
        try:
            logits = self._cache.extend(slots, tokens, 1 + len(guesses))
        except Exception as error:
            if len(sequences) == 1:
                sequences[0].error = error
                return 0
            for sequence in sequences:  # Find whose fault it was. A failed pass leaves the slots as they were.
                self._pass([sequence], [])
            return 0
        seconds = time.perf_counter() - started
        for sequence, own in zip(sequences, logits, strict=True):
            self._accept(sequence, own, guesses)
        return seconds

    def _accept(self, sequence: Sequence, logits: np.ndarray, guesses: list[int]) -> None:
        """Draw each position's token as usual, going on while it is the one guessed: guesses cannot change output."""
        slot, window_start = self._slots[sequence], sequence.window_start
        right = 0
        try:
            token = sequence.advance(logits[0])
            while right < len(guesses) and token == guesses[right] and not sequence.done:
                right += 1
                token = sequence.advance(logits[right])
        except Exception as error:
            sequence.error = error
            return
        if sequence.window_start != window_start:
            self._cache.trim(slot, 0)
        elif right < len(guesses):
            self._cache.trim(slot, len(slot.tokens) - len(guesses) + right)
