"""What a forward pass may be given beside the ids, so that it reads one whole text from its start."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvport_models.own.calling.flex import PlainMask

_IDS = ("input_ids", "idx", "ids", "tokens", "x", "input", "inputs", "token_ids", "src")
TARGETS = re.compile(r"y|(lm_)?labels?|(targets?|tgt)(_(ids?|seq|tokens))?")
MASK = re.compile(r"(src_|tgt_|attn_|causal_|block_)?mask")
STATE = re.compile(r"h[0x]?|hc|(prev_|init(ial)?_|last_)?(hiddens?(_states?)?|states?)|mems|(kv_)?caches?|past(_\w+)?")
_START = re.compile(r"start(_pos(ition)?)?|(pos(ition)?_)?offset|past_len(gth)?")
_POSITIONS = re.compile(r"input_pos|pos(itions?)?(_ids)?|tok_idx|cache_position")
_LENGTHS = re.compile(r"(seq_?)?len(gth)?s")
_ABOUT_ONE_CALL = re.compile(r"cache|^(input|start)_pos|seq_?len|last|loss|logits_to|^return|^output|^(is_)?train")
_STATE_MAKERS = ("init_hidden", "init_state", "initial_state", "init_states", "zero_state", "begin_state", "initHidden")


class Pass(NamedTuple):
    """One call that arguments are made for. The sizes may be symbolic."""

    model: nn.Module
    ids: Tensor
    """As the module reads them."""
    batch: int
    length: int


Argument = Callable[[Pass], Any]
Choices = list[Argument | None]
"""What to try for one parameter, the likeliest first. None leaves it out."""


@dataclass(frozen=True)
class FirstCall:
    """The arguments of a script's own first call, by name."""

    arguments: dict[str, Any]
    packed: bool = False
    """They came as one dict."""

    @property
    def ids_name(self) -> str | None:
        names = [name for name, value in self.arguments.items() if is_ids(value)]
        names = [name for name in names if not (TARGETS.fullmatch(name) or _POSITIONS.fullmatch(name))] or names
        return next((name for name in _IDS if name in names), next(iter(names), None))


def is_ids(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32) and value.ndim <= 2


def forward_parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def ids_parameter(names: list[str]) -> str:
    """The first parameter, unless it is plainly something else."""
    if "input_ids" in names or not names:
        return "input_ids"
    return next((name for name in _IDS if name in names), names[0]) if MASK.fullmatch(names[0]) else names[0]


def the_ids(call: Pass) -> Tensor:
    return call.ids


@dataclass(frozen=True, eq=False)
class Fixed:
    value: Any

    def __call__(self, call: Pass) -> Any:
        return self.value


def ones(call: Pass) -> Tensor:
    return torch.ones(call.ids.shape, dtype=torch.long)


def choices(model: nn.Module, name: str, required: bool, seen: Any) -> Choices:
    """For the parameter `name`. `seen` is what a script passed for it, or None."""
    absent: Choices = [Fixed(None) if required else None]
    if name == "use_cache":
        return [Fixed(False)]
    if TARGETS.fullmatch(name):
        return [*absent, _targets]
    if isinstance(seen, bool | int | float | str) and not _ABOUT_ONE_CALL.search(name):
        return [Fixed(seen)]
    known = _by_name(model, name, required, seen) or _by_value(model, seen)
    if not required and seen is None and not _POSITIONS.fullmatch(name):
        return [None]
    is_of_one_batch = seen is None or getattr(seen, "ndim", 0) > 1
    return [*([] if required else [None]), *known, *([] if is_of_one_batch else [Fixed(seen)])]


def _by_name(model: nn.Module, name: str, required: bool, seen: Any) -> Choices:
    if _START.fullmatch(name):
        return [Fixed(0)]
    if _POSITIONS.fullmatch(name):
        return [_positions, _batched_positions, *[Fixed(0)] * required]
    if _LENGTHS.fullmatch(name):
        return [lambda call: torch.full((call.batch,), call.length)]
    if MASK.fullmatch(name):
        return [*_masks(seen), *[Fixed(None)] * required]
    if STATE.fullmatch(name):
        return [*_states(model, seen), *[Fixed(None)] * required, *[_rnn_zeros] * required]
    return []


def _by_value(model: nn.Module, seen: Any) -> Choices:
    if is_ids(seen) and seen.ndim:
        counts = torch.equal(seen, torch.arange(seen.shape[-1], dtype=seen.dtype).expand_as(seen))
        if counts:
            return [_positions if seen.ndim == 1 else _batched_positions]
        return [lambda call: torch.full_like(call.ids, int(seen.max()))] if seen.min() == seen.max() else [_targets]
    is_square = isinstance(seen, Tensor) and seen.ndim > 1 and seen.shape[-1] == seen.shape[-2] and seen.any()
    return _masks(seen) if is_square or hasattr(seen, "mask_mod") else _states(model, seen) if seen is not None else []


def _targets(call: Pass) -> Tensor:
    return call.ids.clone()


def _positions(call: Pass) -> Tensor:
    return torch.arange(call.length)


def _batched_positions(call: Pass) -> Tensor:
    return torch.arange(call.length).expand(call.batch, -1)


def _allowed(call: Pass) -> Tensor:
    return torch.arange(call.length)[:, None] >= torch.arange(call.length)


def _masks(seen: Any) -> Choices:
    """A causal mask in each usual form, and then the script's own, cut to the length."""
    if hasattr(seen, "mask_mod"):
        return [lambda call: PlainMask(seen.mask_mod)]
    forms: list[Argument] = [
        lambda call: torch.where(_allowed(call), 0.0, -torch.inf),
        _allowed,
        lambda call: ~_allowed(call),
    ]
    if not isinstance(seen, Tensor) or seen.ndim < 2:
        return [*forms, lambda call: PlainMask(lambda batch, head, query, key: query >= key)]
    lead = (None,) * (seen.ndim - 2)
    first = seen[:1] if lead else seen
    shaped = [partial(lambda form, call: form(call)[(*lead, ...)], form) for form in forms]
    return [*shaped, lambda call: first[..., : call.length, : call.length]]


def _states(model: nn.Module, seen: Any) -> Choices:
    """From the module's own method, or zeros like the script's."""
    makers = [name for name in _STATE_MAKERS if callable(getattr(model, name, None))]
    made: Choices = [partial(_made_state, name) for name in makers]
    is_zeros = bool(leaves := _leaves(seen)) and not any(leaf.any() for leaf in leaves)
    return made + [partial(_zeros_like, seen, axis) for axis in (1, 0) if is_zeros]


def _made_state(method: str, call: Pass) -> Any:
    make = getattr(call.model, method)
    given = {
        name: "cpu" if "device" in name else torch.float32 if "dtype" in name else call.batch
        for name, parameter in inspect.signature(make).parameters.items()
        if parameter.default is parameter.empty or re.search("batch|bsz|device", name)
    }
    return make(**given)


def _zeros_like(state: Any, batch_axis: int, call: Pass) -> Any:
    if isinstance(state, list | tuple):
        return type(state)(_zeros_like(part, batch_axis, call) for part in state)
    return torch.zeros([call.batch if axis == batch_axis else size for axis, size in enumerate(state.shape)])


def _rnn_zeros(call: Pass) -> Any:
    """For code that unpacks or detaches the state of its one nn.LSTM or nn.GRU."""
    (rnn,) = (module for module in call.model.modules() if isinstance(module, nn.RNNBase))
    zeros = torch.zeros(rnn.num_layers, call.batch, rnn.hidden_size)
    return (zeros, zeros.clone()) if isinstance(rnn, nn.LSTM) else zeros


def _leaves(state: Any) -> list[Tensor]:
    if isinstance(state, list | tuple):
        return [leaf for part in state for leaf in _leaves(part)]
    return [state] if isinstance(state, Tensor) and state.is_floating_point() else []
