"""Merges a peft model's adapter into its weights, and keeps the unmerged model as the reference for verification."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kvport_common import mapped
from kvport_common.errors import KvportError, explained, require_library
from kvport_models.results import Built
from kvport_models.weights.quantized.bnb import import_without_hub_kernels

_TOLERANCE = 1e-4

Place = tuple[nn.Module, str]
"""A module, and the name of one of its children or parameters."""


class Unmerged(nn.Module):
    """Calls a merged model with peft's own layers back in their places."""

    def __init__(self, call: nn.Module, layers: dict[Place, nn.Module]) -> None:
        super().__init__()
        self.call, self.layers, self.places = call, nn.ModuleList(layers.values()), tuple(layers)

    def forward(self, ids: Tensor) -> Tensor:
        merged = [parent._modules[name] for parent, name in self.places]
        try:
            for (parent, name), layer in zip(self.places, self.layers, strict=True):
                parent._modules[name] = layer
            return self.call(ids)
        finally:
            for (parent, name), original in zip(self.places, merged, strict=True):
                parent._modules[name] = original


def import_peft() -> Any:
    """Import peft, or name the extra that installs it."""
    require_library("peft", "An adapter")
    import_without_hub_kernels()
    import peft

    return peft


def quiet() -> warnings.catch_warnings:
    """Hide peft's warnings of tied weights and of transposed layers, which are dealt with here."""
    return warnings.catch_warnings(action="ignore")


def require_mergeable(config: Any) -> None:
    """Refuse the kinds of adapter that add tokens to the prompt, or that choose among other adapters."""
    kind = config.peft_type.value
    if config.is_prompt_learning or config.is_adaption_prompt or kind == "XLORA":
        raise KvportError(
            f"A {kind} adapter has no weights to merge. kvport takes LoRA and others that peft can merge."
        )


def merge(wrapped: Any, built: Built) -> None:
    """Merge a peft model, which `built` calls, in place. The unmerged model becomes `built.unsimplified`."""
    require_mergeable(wrapped.active_peft_config)
    kind = wrapped.active_peft_config.peft_type.value
    wrapped.float().eval().requires_grad_(False)
    with explained(f"peft cannot merge this {kind} adapter"), torch.no_grad(), quiet():
        width = built.module(torch.zeros(1, 2, dtype=torch.long)).shape[-1]
        ids = torch.randint(width, (2, 8), generator=torch.Generator().manual_seed(0))
        unmerged = built.module(ids)
        shared = {id(tensor): tensor for tensor in (*wrapped.parameters(), *wrapped.buffers())}
        layers = copy.deepcopy([layer for _, layer in _adapter_layers(wrapped.get_base_model())], shared)
        places = [place for place, _ in _adapter_layers(wrapped.get_base_model())]
        _merge_layers(wrapped)
        error = float((built.module(ids) - unmerged).abs().max() / unmerged.abs().max())
    if not error <= _TOLERANCE:
        raise KvportError(f"Merging the adapter moves the logits by {error:.1e} of their size, so it cannot be merged.")
    built.unsimplified = Unmerged(built.unsimplified or built.module, dict(zip(places, layers, strict=True))).eval()
    built.notes.append(f"The {kind} adapter was merged by peft, which moves the logits by {error:.1e} of their size.")


def _adapter_layers(parent: nn.Module) -> Iterator[tuple[Place, nn.Module]]:
    """Yield the outermost layers that peft has put into a model, each with its place."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    for name, child in parent._modules.items():
        if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            yield (parent, name), child
        elif child is not None:
            yield from _adapter_layers(child)


def _merge_layers(wrapped: Any) -> None:
    """Merge each layer into a copy of its weights, so that the file, the unmerged layer and a tied layer keep theirs.

    A large model's merged weights go to disk one layer at a time.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    is_large = mapped.is_large(wrapped.parameters())
    sharers: dict[Tensor, list[Place]] = defaultdict(list)
    for layer in [layer for layer in wrapped.modules() if isinstance(layer, BaseTunerLayer)]:
        base = layer.get_base_layer()
        for name, weight in base.named_parameters(recurse=False):
            sharers[weight].append((base, name))
        mapped.replace_parameters(base, lambda weight: weight.detach().clone())
        layer.merge()
        if is_large:
            mapped.replace_parameters(base, mapped.on_disk)
    wrapped.merge_and_unload().eval().requires_grad_(False)
    for first, *others in sharers.values():  # An embedding and a head that got the same update are tied again.
        for other in others:
            if torch.equal(getattr(*first), getattr(*other)):
                setattr(*other, getattr(*first))
