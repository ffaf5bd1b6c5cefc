"""Finds out how a user's module is called, and gives it the one calling convention: ids in, logits out."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from kvport_models.errors import LoadError, explained
from kvport_models.own.replica import replica

_WAY_OUT = "Wrap it in a module whose forward(ids) returns logits of shape [batch, length, vocabulary]."
_NEUTRAL = {"labels": None, "targets": None, "target": None, "y": None, "start_pos": 0}
"""What a required argument of these names is given."""
_ROWS, _LENGTH = 2, 3


@dataclass(frozen=True)
class Convention:
    keywords: dict[str, Any]
    by_name: bool = False
    masked: bool = False
    sequence_first: bool = False
    """The module reads ids as [length, batch]."""
    output: int = 0
    """Which of the returned tensors is the logits."""
    axes: tuple[int, ...] | None = None
    """The permutation that makes them [batch, length, vocabulary]."""


class Adapter(nn.Module):
    def __init__(self, model: nn.Module, convention: Convention) -> None:
        super().__init__()
        self.model = model
        self.convention = convention
        self.training = False

    def forward(self, ids: Tensor) -> Tensor:
        ids = ids.T.contiguous() if self.convention.sequence_first else ids
        logits = self.outputs(ids)[self.convention.output]
        if logits.ndim == 2:  # Either the last position of each row, or every position of every row.
            logits = logits.unflatten(0, (ids.shape[0], -1))
        elif self.convention.axes:
            logits = logits.permute(self.convention.axes)
        return logits.transpose(0, 1) if self.convention.sequence_first else logits

    def outputs(self, ids: Tensor) -> list[Tensor]:
        """The tensors from one call that could be logits."""
        keywords = dict(self.convention.keywords)
        if self.convention.masked:
            keywords["attention_mask"] = torch.ones(ids.shape, dtype=torch.long)
        self._clear_caches()
        try:
            result = self.model(input_ids=ids, **keywords) if self.convention.by_name else self.model(ids, **keywords)
        finally:
            self._clear_caches()
        return _candidates(result)

    def _clear_caches(self) -> None:
        for module in self.model.modules():
            if callable(clear := getattr(module, "clear_kernel_cache", None)):
                clear()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Adapter":
        """A user's module may hold what deepcopy refuses, such as a lock or an open log."""
        return Adapter(replica(self.model, share_weights=False), self.convention)


def forward_parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def adapt(model: nn.Module, keywords: dict[str, Any] | None = None) -> Adapter:
    """Wrap `model`, after trying it on a few ids. `keywords` are passed on every call."""
    *earlier, last = _conventions(model, keywords or {})
    for convention in earlier:
        try:
            return _fitted(model, convention)
        except LoadError:
            continue
    return _fitted(model, last)


def _conventions(model: nn.Module, given: dict[str, Any]) -> list[Convention]:
    """The calls that the signature allows, the likeliest first."""
    parameters = forward_parameters(model)
    named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    by_name = "input_ids" in parameters or not any(p.kind != p.VAR_KEYWORD for p in parameters.values())
    others = [p for p in named if p.name != "input_ids"] if by_name else named[1:]
    required = [p.name for p in others if p.default is p.empty and p.name not in given]
    if unknown := [name for name in required if name not in (*_NEUTRAL, "attention_mask")]:
        raise LoadError(f"{type(model).__name__}.forward needs {', '.join(unknown)} beside the ids. {_WAY_OUT}")
    keywords = {name: _NEUTRAL[name] for name in required if name in _NEUTRAL}
    if not named and by_name:
        return [Convention({"labels": None, **given}, by_name, masked=True)]
    plain = Convention({**keywords, **({"use_cache": False} if "use_cache" in parameters else {}), **given}, by_name)
    masked = replace(plain, masked=True)
    if "attention_mask" not in parameters:
        return [plain]
    return [masked] if "attention_mask" in required else [masked, plain] if by_name else [plain, masked]


def _fitted(model: nn.Module, convention: Convention) -> Adapter:
    """Learn from trial calls which output is the logits, and which of its axes is which."""
    name = type(model).__name__
    ids = torch.zeros(_ROWS, _LENGTH, dtype=torch.long)
    with explained(f"{name} fails on token ids of shape {list(ids.shape)}", _WAY_OUT), torch.no_grad():
        outputs = Adapter(model, convention).outputs(ids)
        tables = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
        layouts = {index: _layout(output.shape) for index, output in enumerate(outputs)}
        fitting = [index for index, layout in layouts.items() if layout is not None]
        if not fitting:
            raise LoadError(f"{name} returns no logits for ids of shape {list(ids.shape)}. {_WAY_OUT}")
        best = max(fitting, key=lambda index: (outputs[index].ndim, outputs[index].shape[-1] in tables))
        convention = replace(convention, output=best, axes=layouts[best] or None)
        return Adapter(model, replace(convention, sequence_first=_reads_columns(Adapter(model, convention), ids)))


def _layout(shape: torch.Size) -> tuple[int, ...] | None:
    """How to permute logits of this shape: () if there is no need, and None if they cannot be logits."""
    if len(shape) == 2:
        return () if shape[0] in (_ROWS, _ROWS * _LENGTH) else None
    for axes in ((0, 1, 2), (1, 0, 2), (0, 2, 1)):
        if shape[axes[0]] == _ROWS and shape[axes[1]] in (1, _LENGTH):
            return () if axes == (0, 1, 2) else axes
    return None


def _reads_columns(adapter: Adapter, ids: Tensor) -> bool:
    """Whether the first id reaches the next row and not its own, as in a model that expects [length, batch]."""
    changed = ids.clone()
    changed[0, 0] = 1
    before, after = adapter(ids).clone(), adapter(changed)
    if before.shape[1] != _LENGTH:
        return False
    return torch.equal(before[0, 1:], after[0, 1:]) and not torch.equal(before[1, 0], after[1, 0])


def _candidates(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result] if result.is_floating_point() and result.ndim in (2, 3) else []
    if isinstance(result, Mapping):
        return _candidates(result.get("logits"))
    if hasattr(result, "logits"):
        return _candidates(result.logits)
    return [tensor for item in result for tensor in _candidates(item)] if isinstance(result, tuple | list) else []
