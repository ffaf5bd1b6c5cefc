"""FlexAttention in plain torch operations, which can be traced."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

MODULE = "torch.nn.attention.flex_attention"


@dataclass
class PlainMask:
    """Stands in for a BlockMask, at any length."""

    mask_mod: Callable[..., Tensor]

    def to(self, *args: Any, **kwargs: Any) -> "PlainMask":
        return self


def create_block_mask(mask_mod: Callable[..., Tensor], *args: Any, **kwargs: Any) -> PlainMask:
    return PlainMask(mask_mod)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
) -> Any:
    """The mask and score functions are written for single indices, and are given indices that broadcast."""
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    indices = [torch.arange(size)[(..., *(None,) * (3 - axis))] for axis, size in enumerate(scores.shape)]
    if score_mod is not None:
        scores = score_mod(scores, *indices)
    if block_mask is not None:
        scores = scores.masked_fill(~_allowed(block_mask, *indices), -torch.inf)
    mixed = scores.softmax(-1) @ value
    return (mixed, scores.logsumexp(-1)) if return_lse else mixed


def _allowed(mask: Any, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    allowed = mask.mask_mod(batch, head, query, key)
    if isinstance(mask, PlainMask):
        return allowed
    blocks = mask.to_dense().bool()  # A mask that was built from blocks may hide more than its function does.
    owner = (0 if blocks.shape[0] == 1 else batch, 0 if blocks.shape[1] == 1 else head)
    return allowed & blocks[(*owner, query // mask.BLOCK_SIZE[0], key // mask.BLOCK_SIZE[1])]


def _flex_attention(*args: Any, **kwargs: Any) -> Any:
    from kvport_models.own.calling import flex

    return flex.flex_attention(*args, **kwargs)


def _create_block_mask(*args: Any, **kwargs: Any) -> Any:
    from kvport_models.own.calling import flex

    return flex.create_block_mask(*args, **kwargs)


@contextmanager
def plain_flex_attention() -> Iterator[None]:
    """Swap the code inside torch's two functions, as a model holds them under names, partials and compiled wrappers.

    That code then runs with torch's globals, which is why it imports this module.
    """
    library = sys.modules.get(MODULE)
    stand_ins = {"flex_attention": _flex_attention, "create_block_mask": _create_block_mask} if library else {}
    functions = {inspect.unwrap(getattr(library, name)): stand_in for name, stand_in in stand_ins.items()}
    saved = {function: function.__code__ for function in functions}
    try:
        for function, stand_in in functions.items():
            function.__code__ = stand_in.__code__
        yield
    finally:
        for function, code in saved.items():
            function.__code__ = code
