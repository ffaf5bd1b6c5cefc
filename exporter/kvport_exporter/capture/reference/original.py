"""Runs the untouched module, whose logits are the reference for every graph and file."""

from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kvport_common.model_calls import preserved
from kvport_exporter.capture.reference.agreement import TOLERANCE, errors_by_position
from kvport_exporter.capture.symbolic.frames import source_line
from kvport_exporter.errors import ExportError

_LAST_BIT, _ROUNDING_JITTER = 2.0**-22, 2.0**-17
_NOISE_MARGIN = 8
_WIDEST_SMOOTH, _WIDEST_ROUNDED = 1e-2, 0.5
_NOISE_POSITIONS, _NOISE_TEXTS = 512, 16


class OriginalFails(ExportError):
    """The model's own code raises, or gives NaN."""


class Original:
    """The reference model: it gives logits for token ids, and the tolerance that its own arithmetic noise calls for."""

    def __init__(self, module: nn.Module, context: int, vocabulary: int | None, judge: nn.Module | None = None) -> None:
        """`module` is traced. Where loading simplified it, `judge` is the model as it was, and gives all logits."""
        self.context = context
        self.module = self._with_all_positions(module)
        self._judge = self._with_all_positions(judge) if judge else self.module
        self._jitter_errors = cache(self._errors_under_jitter)
        self.vocab_size = min(vocabulary or self._width, self._width)

    def logits(self, ids: np.ndarray | list[list[int]]) -> np.ndarray:
        """Return the reference logits [batch, length, vocabulary]. Raises OriginalFails if there are none."""
        logits = _run(self._judge, torch.tensor(np.asarray(ids)))[..., : self.vocab_size]
        if not logits.amax(-1).isfinite().all():
            raise OriginalFails("The original model gives NaN or infinite logits: its weights or settings are broken.")
        return logits.numpy()

    def judged_logits(self, ids: tuple[int, ...]) -> np.ndarray:
        """Return the logits of one text. If the model gives only the last position's, that row is its own output."""
        logits = self.logits([list(ids)])[0]
        if isinstance(self._judge, _AllPositions):
            logits[-1] = _run(self._judge.inner, torch.tensor([ids]))[0, -1, : self.vocab_size]
        return logits

    def random_ids(self, batch: int, length: int, seed: int = 0) -> np.ndarray:
        """Return reproducible random token ids [batch, length], none of whose texts starts with a padding token."""
        generator = np.random.default_rng([seed, length])
        ids = generator.integers(self.vocab_size, size=(batch, length))
        ids[:, 0] = generator.choice(self._first_ids, batch)
        return ids

    def tolerance_for(self, error: float, rounds: bool, ids: tuple[int, ...] = ()) -> float:
        """Return the limit that `error`, found on the text `ids`, is held to.

        It is TOLERANCE, unless the model's own logits move by more when its embeddings change in their last bits. No
        other implementation can be closer to it than that. If it `rounds` its activations, a last bit can move one to
        the next rounded value. That is rare, so a larger jitter looks for it.
        """
        if not TOLERANCE < error <= (_WIDEST_ROUNDED if rounds else _WIDEST_SMOOTH):
            return TOLERANCE
        length = min(self.context, _NOISE_POSITIONS)
        count = min(_NOISE_POSITIONS // length, _NOISE_TEXTS)
        texts = [tuple(self.random_ids(1, length, seed)[0].tolist()) for seed in range(count)] + ([ids] if ids else [])
        if rounds and (step := max(self._jitter_errors(text, _ROUNDING_JITTER).max() for text in texts)) > TOLERANCE:
            return float(min(_NOISE_MARGIN * step, _WIDEST_ROUNDED))
        # A quantile, as a router that flips at one position is no arithmetic noise.
        noise = np.quantile(np.concatenate([self._jitter_errors(text, _LAST_BIT) for text in texts]), 0.99)
        return min(max(_NOISE_MARGIN * float(noise), TOLERANCE), _WIDEST_SMOOTH)

    def tolerances_for(self, errors: np.ndarray, rounds: bool, ids: tuple[int, ...], first: int) -> np.ndarray:
        """Return the limit for each of `errors`, which are those of the text `ids` from position `first` on.

        A trained model is far more sensitive at a few positions than at the rest, so each has its own limit.
        """
        limits = np.full(len(errors), self.tolerance_for(float(errors.max()), rounds, ids))
        if limits[0] < errors.max() <= _WIDEST_SMOOTH:
            noise = self._jitter_errors(ids, _LAST_BIT)[first : first + len(errors)]
            return np.maximum(limits, np.minimum(_NOISE_MARGIN * noise, _WIDEST_SMOOTH))
        return limits

    def _errors_under_jitter(self, ids: tuple[int, ...], size: float) -> np.ndarray:
        with suppress(OriginalFails):
            expected = self.logits([list(ids)])[0]
            with _Jitter(size):
                return errors_by_position(self.logits([list(ids)])[0], expected)
        return np.zeros(len(ids))

    @cached_property
    def _first_ids(self) -> np.ndarray:
        """The ids that a text may start with. A model that masks its padding token gives NaN if that comes first."""
        every = np.arange(self.vocab_size)
        texts = torch.tensor(np.union1d(every[:4], every[-1:]))[:, None].repeat(1, min(self.context, 3))
        with suppress(OriginalFails):  # One call clears them all, in a model that takes a batch.
            if len(logits := _run(self._judge, texts)) == len(texts) and not logits.isnan().any():
                return every
        hidden = [int(text[0]) for text in texts if _run(self._judge, text[None]).isnan().any()]
        return np.setdiff1d(every, hidden) if len(hidden) < len(texts) else every

    def _with_all_positions(self, module: nn.Module) -> nn.Module:
        """Return the module, wrapped if needed so that it gives the logits of every position.

        Code written for sampling often keeps only the last position before the head. The wrapper skips that one
        indexing.
        """
        sample = torch.arange(min(self.context, 5))[None] % 2
        last, watcher = _run(module, sample), _Selections(None)
        self._width = last.shape[2]
        if last.shape[1] == sample.shape[1]:
            return module
        with watcher:
            _run(module, sample)
        whole = _AllPositions(module, watcher.last_line)
        with suppress(OriginalFails):
            logits = _run(whole, sample)
            if logits.shape[:2] == sample.shape and (logits[:, -1:] - last).abs().max() <= 1e-5 * last.abs().max():
                return whole
        raise ExportError(
            "The model gives logits for its last position only, and not by indexing as in x[:, -1]. "
            "Return the logits of every position."
        )


def _run(module: nn.Module, ids: Tensor) -> Tensor:
    try:
        with torch.no_grad(), preserved(module):
            logits: Tensor = module(ids).float()
    except Exception as error:  # The model's own code may raise anything.
        size = f"{ids.shape[0]} × {ids.shape[1]} token ids"
        raise OriginalFails(f"The original model fails on {size}: {type(error).__name__}: {error}") from error
    return logits


class _Jitter(TorchFunctionMode):
    """Changes the values that are looked up in a parameter, as embeddings are, by a random share of up to `size`.

    It also leaves out the rounding of dequantized weights to 16 bits, as a file that keeps their codes does.
    """

    def __init__(self, size: float) -> None:
        super().__init__()
        self._size = size
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func is torch.ops.kvport.packed_linear.default:
            x, codes, scales, *rest = args
            return func(x, codes, scales.float(), *rest)
        result = func(*args, **(kwargs or {}))
        indexes = func is Tensor.__getitem__ and isinstance(args[0], nn.Parameter) and isinstance(args[1], Tensor)
        if (func is nn.functional.embedding or indexes) and result.is_floating_point():
            return result * (1 + self._size * (2 * torch.rand(result.shape, generator=self._generator) - 1))
        return result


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
    """Runs a module without the `x[:, -1]` at one line of its code."""

    def __init__(self, module: nn.Module, line: str) -> None:
        super().__init__()
        self.inner = module
        self._line = line

    def forward(self, ids: Tensor) -> Tensor:
        with _Selections(self._line):
            return self.inner(ids)
