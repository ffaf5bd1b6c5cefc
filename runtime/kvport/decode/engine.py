"""The decode loop: token ids in, token ids out, for any number of sequences that come and go."""

from __future__ import annotations

import time
from collections import deque
from typing import TYPE_CHECKING

import numpy as np

from kvport.cache.prefixes import PREFIX_BYTES, Prefixes
from kvport.decode.sequence import Sequence
from kvport.decode.speculation import Speculator
from kvport.format.manifest import Manifest

if TYPE_CHECKING:
    from kvport.cache.base import Cache, Slot

BATCH_SIZE = 16
PROMPT_CHUNK = 512
SHARED_PROMPT_CHUNK = 128  # While others wait for their next token.


class Engine:
    """Runs up to `batch_size` sequences together, and queues the rest. For one thread at a time."""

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
        self._speculator = speculator or Speculator(info)
        self._prefixes = Prefixes(cache, prefix_bytes)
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
        elif sequence in self._waiting:
            self._waiting.remove(sequence)
        if (slot := self._slots.pop(sequence, None)) is None:
            return
        self._speculator.forget(sequence)
        if self._cached and sequence.reuse and sequence.error is None:
            self._prefixes.close(slot, last=not self._slots)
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
            sequence.started = time.perf_counter()
            self._reading[sequence] = self._tokens_read + sequence.window_length

    def _read_prompts(self) -> list[Sequence]:
        budget = SHARED_PROMPT_CHUNK if self._decoding else PROMPT_CHUNK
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
        if len(single := [one for one in new if one.window_length == 1]) < 2:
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
        unread = self._unread(sequence)
        if self._cached and len(unread) > budget:
            self._cache.extend([self._slots[sequence]], [unread[:budget]], 1)
            return budget
        self._accept(sequence, self._cache.extend([self._slots[sequence]], [unread], 1)[0], [])
        return len(unread)

    def _open(self, sequence: Sequence) -> None:
        if self._cached and not sequence.unscored:
            known = sequence.window()[:-1]  # The last token has to run, for its logits.
            queued = (other.window() for other in self._reading if other is not sequence and other not in self._slots)
            slot = self._prefixes.open(known, self._slots.values(), reuse=sequence.reuse, queued=queued)
        else:
            slot = self._cache.add()
        self._slots[sequence] = slot
        sequence.reused = len(slot.tokens)

    def _unread(self, sequence: Sequence) -> list[int]:
        return sequence.window(len(self._slots[sequence].tokens))

    def _decode(self) -> list[Sequence]:
        sequences = list(self._decoding)
        # A pass over several tokens of one slot is not shared, so guessing pays only for a sequence that is alone.
        if len(sequences) == 1 and not self._is_behind(self._slots[sequences[0]]):
            self._speculate(sequences[0])
        else:
            self._pass(sequences, [])
        return sequences

    def _is_behind(self, slot: Slot) -> bool:
        """After a wrong guess, fixed-size state has tokens to read again. Another would only add to them."""
        return self._cache.reachable(slot, len(slot.tokens)) < len(slot.tokens)

    def _speculate(self, sequence: Sequence) -> None:
        if guesses := self._speculator.guess(sequence):
            self._cache.mark(self._slots[sequence])
        before, only_last = len(sequence.tokens), len(self._slots[sequence].tokens) == sequence.window_length - 1
        seconds = self._pass([sequence], guesses)
        if only_last and not sequence.done:
            self._speculator.record(len(guesses), len(sequence.tokens) - before - 1, seconds)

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
            self._cache.rewind(slot, 0)
        elif right < len(guesses):
            self._cache.rewind(slot, len(slot.tokens) - len(guesses) + right)
