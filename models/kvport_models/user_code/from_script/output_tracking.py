"""Tracks the outputs of a script's first forward pass, as far as its loss or its sampler.

A copy of the model runs the pass, so that the exported one does not change. Each tensor that it returns gets a class
that records the ops applied to it. Reshaping is passed over.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from kvport_models.user_code.calling import FirstCall
from kvport_models.user_code.calling.flex import flex_attention_by
from kvport_models.user_code.calling.outputs import OutputOp, OutputUse, tensors_in
from kvport_models.user_code.cpu import cpu_copy_with, unwrapped
from kvport_models.user_code.from_script.first_batch import align_targets

_LAYOUT = frozenset(
    """__getitem__ __get__ __iter__ view view_as reshape reshape_as flatten unflatten transpose permute movedim t
    contiguous squeeze squeeze_ unsqueeze unsqueeze_ expand narrow select index_select chunk split unbind cat stack
    float double half bfloat16 to type type_as cpu cuda clone detach requires_grad_ dropout swapaxes swapdims
    moveaxis ravel concat concatenate vstack tensor_split masked_select _pack_padded_sequence""".split()
)
_LOSSES = ("cross_entropy", "nll_loss")
_SAMPLERS = ("multinomial", "argmax")
_OTHER_CONSUMERS = ("softmax", "log_softmax", "logsumexp", "topk", "sort", "max", "amax", "exp", "numpy", "tolist")
_MOST_WORK = 1 << 32
"""Weights times tokens. Of a larger batch only a corner is run, since only the outputs' roles matter."""
_CORNER = 64


@dataclass(frozen=True)
class _History:
    tracker: "OutputTracker"
    key: str
    ops: tuple[OutputOp, ...] = ()
    is_past_softmax: bool = False
    """Then the logits are behind, and a logarithm or a clamp belongs to the loss."""


class _Tracked(Tensor):
    history: _History

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            tracked = [value for value in tree_leaves((args, kwargs)) if isinstance(value, _Tracked)]
            if not tracked:
                return func(*args, **(kwargs or {}))
            return tracked[0].history.tracker.operation(func, args, kwargs or {}, tracked)


def is_tracked(value: Any) -> bool:
    """Return whether this is an output of the first forward pass, or was computed from one."""
    return isinstance(value, _Tracked)


class OutputTracker:
    """Runs a script's first forward pass for it, and records what the script does with the outputs."""

    def __init__(self, module: nn.Module, call: FirstCall, is_training: bool, stop: Callable[[], None]) -> None:
        self.module, self.call, self.is_training, self.stop = module, call, is_training, stop
        self._uses: list[OutputUse] = []
        self._distils = False
        self.keys: frozenset[str] = frozenset()

    def uses(self, went_backward: bool) -> tuple[OutputUse, ...]:
        """Return how the script used each output, without the ops that belong to a sampler.

        Only `backward` tells a loss that the script writes out by itself from a sampler. Distillation divides the
        logits by a temperature, as a sampler does.
        """
        keeps_ops = went_backward and not self._distils
        return tuple(
            use if use.is_loss or keeps_ops else replace(use, ops=_without_sampling(use.ops)) for use in self._uses
        )

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the script's call on a copy of the model, and return the tracked result for the script."""
        ids = self.call.ids
        with torch.inference_mode(False), torch.no_grad(), flex_attention_by("plain"):
            copied, given = cpu_copy_with(self.module, {"args": args, "kwargs": kwargs})
            if ids is not None and ids.numel() * sum(weight.numel() for weight in copied.parameters()) > _MOST_WORK:
                corner = (slice(2), slice(_CORNER))[-ids.ndim :]
                given = tree_map_only(Tensor, lambda t: t[corner] if t.shape == ids.shape else t, given)
            result = copied(*given["args"], **given["kwargs"])
        outputs = tensors_in(result)
        if not outputs:
            self.stop()
        self.keys = frozenset(outputs)
        for key, tensor in reversed(outputs.items()):
            _track(tensor, _History(self, key))
        return result

    def operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tracked: list[_Tracked]) -> Any:
        """Run one torch function on tracked tensors, and record it as a use, an op or mere reshaping."""
        name, history = getattr(func, "__name__", ""), tracked[0].history
        self._distils |= name == "kl_div"
        is_layout = name in _LAYOUT or _masks_positions(name, args)
        if name in (*_LOSSES, *_SAMPLERS, *_OTHER_CONSUMERS) and tracked[0].ndim:
            return self._consumed(name, func, args, kwargs, tracked[0])
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, IndexError):
            if not is_layout:
                raise
            return tracked[0]  # The script reshapes for its whole batch, of which only a corner was run.
        if name.endswith("_like") or name.startswith("new_"):  # Such as a sampler's noise, which has only their shape.
            return result
        if (not is_layout and not history.is_past_softmax) or len({one.history.key for one in tracked}) > 1:
            history = replace(history, ops=(*history.ops, self._op(name, func, args, kwargs, tracked)))
        results = [args[0]] if name == "__setitem__" else result if isinstance(result, tuple | list) else [result]
        for tensor in results:
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.ndim:
                _track(tensor, history)
        return result

    def _consumed(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], logits: _Tracked) -> Any:
        is_loss, history = name in _LOSSES, logits.history
        width = logits.shape[1 if is_loss and logits.ndim > 1 else -1]
        targets = self._targets(args, kwargs) if is_loss else None
        self._uses.append(OutputUse(history.key, self.keys, history.ops, name, width, targets))
        if name == "multinomial" or (name == "argmax" and not self.is_training):  # A trainer logs its accuracy.
            self.stop()
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, ValueError):
            if not is_loss:
                raise
            return torch.zeros(())  # Its targets are those of the whole batch.
        if name in ("softmax", "log_softmax"):
            _track(result, replace(history, is_past_softmax=True))  # On to nll_loss or multinomial.
        return result

    def _targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Return a loss's targets, if they are the next tokens and the script does not go on to mask some."""
        targets = args[1] if len(args) > 1 else kwargs.get("target")
        if self.call.ids is None or not isinstance(targets, Tensor) or kwargs.get("reduction") == "none":
            return None
        targets = targets.masked_fill(targets == kwargs.get("ignore_index", -100), -1)
        return targets if align_targets(self.call.ids, targets) else None

    def _op(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tracked: list[Any]) -> OutputOp:
        """Record an op. It can be replayed if its other tensors are the model's own, which a checkpoint will fill."""
        others = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor) and not is_tracked(value)]
        getters = {id(tensor): self._getter(tensor) for tensor in others}
        has_weights = name in ("linear", "matmul", "__matmul__", "einsum") or any(getters.values())
        description = name.strip("_")
        if None in getters.values() or len({one.history for one in tracked}) > 1 or name == "__setitem__":
            return OutputOp(description, None, has_weights)
        template = tree_map_only(Tensor, lambda tensor: _Slot(getters.get(id(tensor))), (args, kwargs))

        def apply(model: nn.Module, x: Tensor) -> Tensor:
            args, kwargs = tree_map_only(_Slot, lambda slot: slot.get(model) if slot.get else x, template)
            return func(*args, **kwargs)

        return OutputOp(description, apply, has_weights)

    def _getter(self, tensor: Tensor) -> Callable[[nn.Module], Tensor] | None:
        model = unwrapped(self.module)
        for name, own in (*model.named_parameters(), *model.named_buffers()):
            if own.data_ptr() == tensor.data_ptr() and own.dtype == tensor.dtype:
                get = attrgetter(name.replace("_orig_mod.", ""))
                if (own.shape, own.stride()) == (tensor.shape, tensor.stride()):
                    return get
                if own.ndim == 2 and (own.T.shape, own.T.stride()) == (tensor.shape, tensor.stride()):
                    return lambda model: get(model).T
        return None


@dataclass(frozen=True)
class _Slot:
    """The place of a tensor among an operation's arguments: one of the model's, or else the followed one."""

    get: Callable[[nn.Module], Tensor] | None


def _track(tensor: Any, history: _History) -> None:
    if type(tensor) in (Tensor, _Tracked):
        tensor.__class__, tensor.history = _Tracked, history


def _masks_positions(name: str, args: tuple[Any, ...]) -> bool:
    """Return whether an operation only blanks whole positions, as a loss does with padding."""
    masks = [value for value in args if isinstance(value, Tensor) and not is_tracked(value)]
    if name.strip("_") not in ("masked_fill", "mul") or len(masks) != 1 or isinstance(masks[0], nn.Parameter):
        return False
    return masks[0].ndim > 1 and masks[0].shape[-1] == 1 and bool(((masks[0] == 0) | (masks[0] == 1)).all())


def _without_sampling(ops: tuple[OutputOp, ...]) -> tuple[OutputOp, ...]:
    """Drop a sampler's temperature, top-k and penalties. The head, a logarithm and a soft cap stay."""
    ends = [
        index + (2 if op.description == "tanh" and _is_scaling(ops[index + 1 : index + 2]) else 1)
        for index, op in enumerate(ops)
        if op.has_weights or op.description in ("tanh", "log")
    ]
    return ops[: max(ends, default=0)]


def _is_scaling(ops: tuple[OutputOp, ...]) -> bool:
    return any(op.description in ("mul", "rmul") for op in ops)
