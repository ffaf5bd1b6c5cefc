"""Runs FlexAttention as plain torch ops, which can be traced, or by torch's own function, as the reference."""

import copy
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any, Literal

import torch
from torch import Tensor

MODULE = "torch.nn.attention.flex_attention"
REPLACEMENTS: ContextVar[dict[str, Callable[..., Any]]] = ContextVar("stand_ins")
"""What runs in place of each of torch's two functions."""
_CALLS: ContextVar[list[bool]] = ContextVar("calls")


def block_mask(mask_mod: Callable[..., Tensor], batch: int, length: int) -> Any:
    """Return a BlockMask for a whole text. Call this under `flex_attention_by`."""
    return sys.modules[MODULE].create_block_mask(mask_mod, batch, None, length, length, device="cpu")


def is_called(run: Callable[[], object]) -> bool:
    """Return whether `run` uses FlexAttention."""
    if MODULE not in sys.modules:
        return False
    calls: list[bool] = []
    token = _CALLS.set(calls)
    try:
        run()
    finally:
        _CALLS.reset(token)
    return bool(calls)


@functools.cache
def _plain_mask() -> Any:
    """Return the class of a BlockMask that keeps only its function. It is made late, as torch's is slow to import."""

    class PlainMask(sys.modules[MODULE].BlockMask):  # type: ignore[misc]
        def __init__(self, mask_mod: Any, B: Any, H: Any, Q_LEN: Any, KV_LEN: Any, *args: Any, **kwargs: Any) -> None:
            self.mask_mod, self.seq_lengths, self.leading = mask_mod, (Q_LEN, KV_LEN), (B or 1, H or 1)

        @property
        def shape(self) -> tuple[int, ...]:
            return *self.leading, *self.seq_lengths

        def to(self, *args: Any, **kwargs: Any) -> Any:
            return self

        def __repr__(self) -> str:
            return f"PlainMask({self.mask_mod})"

    return PlainMask


def _plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Compute FlexAttention densely. The mask and score functions take single indices, and get ones that broadcast."""
    _CALLS.get([]).append(True)
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    indices = [torch.arange(size)[(..., *(None,) * (3 - axis))] for axis, size in enumerate(scores.shape)]
    if score_mod is not None:
        scores = score_mod(scores, *indices)
    if block_mask is not None:
        scores = scores.masked_fill(~_allowed(block_mask, *indices), -torch.inf)
    mixed = scores.softmax(-1) @ value
    if return_aux is not None:
        lse = scores.logsumexp(-1) if return_aux.lse else None
        return mixed, sys.modules[MODULE].AuxOutput(lse, scores.amax(-1) if return_aux.max_scores else None)
    return (mixed, scores.logsumexp(-1)) if return_lse else mixed


def _allowed(mask: Any, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    allowed = mask.mask_mod(batch, head, query, key)
    if isinstance(mask, _plain_mask()):
        return allowed
    blocks = mask.to_dense().bool()  # A mask that was built from blocks may hide more than its function does.
    owner = (0 if blocks.shape[0] == 1 else batch, 0 if blocks.shape[1] == 1 else head)
    return allowed & blocks[(*owner, query // mask.BLOCK_SIZE[0], key // mask.BLOCK_SIZE[1])]


def _by_torch(original: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Call torch's own function.

    Uncompiled it reads only a mask's function, so the mask's blocks are folded into that.
    """
    keywords = dict(zip(list(inspect.signature(_plain_attention).parameters)[3:], args, strict=False)) | kwargs
    if (mask := keywords.get("block_mask")) is not None:
        keywords["block_mask"] = copy.copy(mask)
        keywords["block_mask"].mask_mod = lambda batch, head, q, k: _allowed(mask, batch, head, q, k)
    # Torch warns that this is slow uncompiled, and compiles a part by itself, which fails on our mask function.
    with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
        return original(query, key, value, **keywords)


def _flex_attention(*args: Any, **kwargs: Any) -> Any:
    from kvport_models.user_code.calling import flex

    return flex.REPLACEMENTS.get()["flex_attention"](*args, **kwargs)


def _create_block_mask(*args: Any, **kwargs: Any) -> Any:
    from kvport_models.user_code.calling import flex

    return flex.REPLACEMENTS.get()["create_block_mask"](*args, **kwargs)


@contextmanager
def flex_attention_by(way: Literal["plain", "torch"]) -> Iterator[None]:
    """Swap the code inside torch's two functions, as a model holds them under names, partials and compiled wrappers.

    That code then runs with torch's globals, which is why it imports this module.
    """
    if (library := sys.modules.get(MODULE)) is None:
        yield
        return
    attention, make_mask = inspect.unwrap(library.flex_attention), inspect.unwrap(library.create_block_mask)
    swaps = (
        {attention: _flex_attention, make_mask: _create_block_mask} if way == "plain" else {attention: _flex_attention}
    )
    by_torch = functools.partial(_by_torch, _copy_of(attention))
    replacements = {
        "flex_attention": _plain_attention if way == "plain" else by_torch,
        "create_block_mask": _plain_mask(),
    }
    saved, token = {function: function.__code__ for function in swaps}, REPLACEMENTS.set(replacements)
    try:
        for function, replacement in swaps.items():
            function.__code__ = replacement.__code__
        yield
    finally:
        REPLACEMENTS.reset(token)
        for function, code in saved.items():
            function.__code__ = code


def _copy_of(function: Any) -> Callable[..., Any]:
    copied = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied
