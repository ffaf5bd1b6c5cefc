"""The untouched module, as the judge of everything else."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kvport_exporter.capture.frames import source_line
from kvport_exporter.capture.recorder import preserved
from kvport_exporter.errors import ExportError


class OriginalFails(ExportError):
    """The model's own code raises, or gives NaN."""


class Original:
    def __init__(self, module: nn.Module, context: int, vocabulary: int | None) -> None:
        self.module = module
        self.context = context
        sample = torch.arange(min(context, 5))[None] % 2
        logits = self._run(sample)
        if logits.shape[1] != sample.shape[1]:
            self._score_all_positions(sample, logits)
        self.vocab_size = min(vocabulary or logits.shape[2], logits.shape[2])

    def logits(self, ids: np.ndarray | list[list[int]]) -> np.ndarray:
        logits = self._run(torch.tensor(np.asarray(ids)))[..., : self.vocab_size]
        if not logits.amax(-1).isfinite().all():
            raise OriginalFails("The original model gives NaN or infinite logits: its weights or settings are broken.")
        return logits.numpy()

    def random_ids(self, batch: int, length: int, seed: int = 0) -> np.ndarray:
        generator = np.random.default_rng([seed, length])
        ids = generator.integers(self.vocab_size, size=(batch, length))
        ids[:, 0] = generator.choice(self._first_ids, batch)
        return ids

    @cached_property
    def _first_ids(self) -> np.ndarray:
        """A model that hides its padding token from attention gives NaN when a text starts with that token."""
        every = np.arange(self.vocab_size)
        texts = torch.tensor(np.union1d(every[:4], every[-1:]))[:, None].repeat(1, min(self.context, 3))
        with suppress(OriginalFails):  # One pass clears them all, in a model that takes a batch.
            if len(logits := self._run(texts)) == len(texts) and not logits.isnan().any():
                return every
        hidden = [int(text[0]) for text in texts if self._run(text[None]).isnan().any()]
        return np.setdiff1d(every, hidden) if len(hidden) < len(texts) else every

    def _run(self, ids: Tensor) -> Tensor:
        try:
            with torch.no_grad(), preserved(self.module):
                logits: Tensor = self.module(ids).float()
        except Exception as error:  # The model's own code may raise anything.
            size = f"{ids.shape[0]} × {ids.shape[1]} token ids"
            raise OriginalFails(f"The original model fails on {size}: {type(error).__name__}: {error}") from error
        return logits

    def _score_all_positions(self, sample: Tensor, last: Tensor) -> None:
        """Sampling code often keeps only the last position before the head. Skip that one indexing."""
        untouched, watcher = self.module, _Selections(None)
        with watcher:
            self._run(sample)
        self.module = _AllPositions(untouched, watcher.last_line)
        try:
            logits = self._run(sample)
        except OriginalFails:
            logits = last
        if logits.shape[:2] != sample.shape or (logits[:, -1:] - last).abs().max() > 1e-5 * last.abs().max():
            raise ExportError(
                "The model gives logits for its last position only, and not by indexing as in x[:, -1]. "
                "Return the logits of every position."
            )


class _Selections(TorchFunctionMode):
    """Notes where the last position of [batch, length, width] is picked out, and skips that at `skipped_line`."""

    def __init__(self, skipped_line: str | None) -> None:
        super().__init__()
        self.skipped_line = skipped_line
        self.last_line = ""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and args[0].ndim == 3 and args[0].is_floating_point() and _picks_last(args[1]):
            self.last_line = source_line()
            if self.last_line == self.skipped_line:
                return args[0]
        return func(*args, **(kwargs or {}))


def _picks_last(index: Any) -> bool:
    if not isinstance(index, tuple) or len(index) < 2 or any(isinstance(part, Tensor) for part in index):
        return False
    return index[0] in (slice(None), ...) and index[1] in (-1, [-1], slice(-1, None))


class _AllPositions(nn.Module):
    def __init__(self, module: nn.Module, line: str) -> None:
        super().__init__()
        self.inner = module
        self._line = line

    def forward(self, ids: Tensor) -> Tensor:
        with _Selections(self._line):
            return self.inner(ids)
