"""Finds the call that is easiest to trace, and keeps the model's own call as the reference.

Each simplification is tried on a few texts here. Verification then compares the file with the reference.
"""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from kvport_models.user_code.calling import flex
from kvport_models.user_code.calling.arguments import CallInputs, Fixed, Zeros
from kvport_models.user_code.calling.outputs import close
from kvport_models.user_code.calling.static_cache import StaticCache, find_caches, set_up
from kvport_models.user_code.calling.wrapper import Convention, Wrapper
from kvport_models.user_code.cpu import OnCpu

USUAL_CONTEXT = 2048
_LONG_TEXT = 127


class OneAtATime(nn.Module):
    """Runs each sequence of a batch alone, since a model's own cache may have room for only one."""

    def __init__(self, wrapper: Wrapper) -> None:
        super().__init__()
        self.wrapper = wrapper
        self.training = False

    def forward(self, ids: Tensor) -> Tensor:
        return torch.cat([self.wrapper(sequence[None]).clone() for sequence in ids])


def simplified(model: nn.Module, convention: Convention, context: int | None) -> Convention:
    """Return the convention without a loop over positions or a static cache, if the logits stay the same."""
    if convention.layout == "token_by_token":
        simpler = replace(convention, layout="tokens_as_batch")
    elif caches := _caches(model, convention, context):
        if caches[0].capacity < (context or 0) and sets_up_caches(model, context):  # A script sizes it for one prompt.
            caches = _caches(model, convention, context)
        simpler = replace(convention, caches=caches)
    else:
        return convention
    return simpler if _same(model, convention, simpler, context) else convention


def reference_model(model: nn.Module, convention: Convention, simpler: Convention) -> nn.Module | None:
    """Return a model that makes the unsimplified call, or None if `simpler` is that call already."""
    own = replace(convention, padding=1) if convention.chunk > 1 else convention  # Other padding must change nothing.
    ids = some_ids(1, 2)
    if flex.is_called(lambda: Wrapper(model, convention)(ids)):
        with suppress(Exception):  # Torch's own FlexAttention does not run on every machine.
            Wrapper(model, replace(own, torch_flex=True))(ids)
            own = replace(own, torch_flex=True)
    return None if own is simpler else OneAtATime(Wrapper(model, own))


def sets_up_caches(model: nn.Module, context: int | None) -> bool:
    """Have the model make its static caches on the CPU. Returns whether it has a method for that."""
    with OnCpu(widen=True):
        return set_up(model, context or USUAL_CONTEXT)


def some_ids(batch: int, length: int, width: int = 2) -> Tensor:
    """Return random ids below `width`, the same each time."""
    return torch.randint(width, (batch, length), generator=torch.Generator().manual_seed(length))


def _caches(model: nn.Module, convention: Convention, context: int | None) -> tuple[StaticCache, ...]:
    """Find the static caches: the model's own, and those that its caller makes for it."""
    ids = some_ids(1, 5 if convention.chunk == 1 else convention.chunk)
    if min(context or USUAL_CONTEXT, convention.longest or USUAL_CONTEXT) <= ids.shape[1]:
        return ()
    call = CallInputs(model, ids, *ids.shape)
    passed = {name: make(call) for name, make in convention.keywords.items() if isinstance(make, Zeros)}
    keywords = convention.keywords | {name: Fixed(value) for name, value in passed.items()}
    return find_caches(model, passed, lambda: Wrapper(model, replace(convention, keywords=keywords))(ids), *ids.shape)


def _same(model: nn.Module, convention: Convention, simpler: Convention, context: int | None) -> bool:
    first, second = OneAtATime(Wrapper(model, convention)), Wrapper(model, simpler)
    limit = min(context or USUAL_CONTEXT, simpler.longest or USUAL_CONTEXT)
    longest = max(min(limit - 1, _LONG_TEXT), 1)  # It leaves a part of the cache unfilled.
    shapes = [(3, min(23, limit)), (3, 1), (3, 2), (1, longest)]
    try:
        width = first(some_ids(1, 2)).shape[-1]
        return all(close(second(ids), first(ids), 1e-5) for ids in (some_ids(*shape, width) for shape in shapes))
    except Exception:  # The model's own code may raise anything.
        return False
