"""Proposes what a forward pass may be given beside the ids, so that it reads one whole text from its start."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from kvport_models.user_code.calling import flex
from kvport_models.user_code.calling.outputs import OutputUse
from kvport_models.user_code.cpu import on_cpu

_IDS = ("input_ids", "idx", "ids", "tokens", "x", "input", "inputs", "token_ids", "src")
TARGETS = re.compile(r"y|(lm_)?labels?|(targets?|tgt)(_(ids?|seq|tokens))?")
MASK = re.compile(r"(src_|tgt_|attn_|causal_|block_)?mask")
STATE = re.compile(r"h[0x]?|hc|(prev_|init(ial)?_|last_)?(hiddens?(_states?)?|states?)|mems|(kv_)?caches?|past(_\w+)?")
_START = re.compile(r"start(_pos(ition)?)?|(pos(ition)?_)?offset|past_len(gth)?")
_POSITIONS = re.compile(r"input_pos|pos(itions?)?(_ids)?|tok_idx|cache_position")
_LENGTHS = re.compile(r"(seq_?)?len(gth)?s")
_SIZE = re.compile(r"(?i)(^|_)(seq_?)?len(gth)?$|^(n|num)_tokens$|^[tnl]$")
_PER_CALL_OPTION = re.compile(r"cache|^(input|start)_pos|seq_?len|last|loss|logits_to|^return|^output|^(is_)?train")
"""Such an argument most often says what one call is for, and not what the model computes."""
_STATE_MAKERS = ("init_hidden", "init_state", "initial_state", "init_states", "zero_state", "begin_state", "initHidden")


class CallInputs(NamedTuple):
    """One call that arguments are made for. The sizes may be symbolic."""

    model: nn.Module
    ids: Tensor
    """As the module reads them."""
    batch: int
    length: int


Argument = Callable[[CallInputs], Any]
Choices = list[Argument | None]
"""What to try for one parameter, the likeliest first. None leaves it out."""


@dataclass(frozen=True)
class FirstCall:
    """The arguments of a script's own first call, by name."""

    arguments: dict[str, Any]
    packed: bool = False
    """They came as one dict."""
    uses: tuple[OutputUse, ...] = ()
    """What the script did with the result."""
    computed: frozenset[str] = frozenset()
    """The arguments that were computed from the model's weights, as those were before a checkpoint was loaded."""
    one_hot: int = 0
    """The width of the one-hot vectors that the script passed, if it did. `arguments` holds their ids."""

    @property
    def ids(self) -> Tensor | None:
        """The token ids that the script passed."""
        return self.arguments.get(self.ids_name or "")

    @property
    def targets(self) -> Tensor | None:
        """The targets that the script passed, if any."""
        named = (value for name, value in self.arguments.items() if TARGETS.fullmatch(name) and name != self.ids_name)
        return next(filter(is_ids, named), None)

    @property
    def ids_name(self) -> str | None:
        """The name of the argument that holds the token ids."""
        names = [name for name, value in self.arguments.items() if is_ids(value)]
        names = [name for name in names if not (TARGETS.fullmatch(name) or _POSITIONS.fullmatch(name))] or names
        return next((name for name in _IDS if name in names), next(iter(names), None))


def is_ids(value: Any) -> bool:
    """Return whether this is an integer tensor that could hold token ids."""
    return isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32) and value.ndim <= 2


def is_one_hot(value: Any) -> bool:
    """Return whether this is a float tensor of one-hot vectors. An identity matrix is no text, and does not count."""
    if type(value) is not Tensor or not value.is_floating_point() or value.ndim not in (2, 3) or value.is_meta:
        return False
    if value.layout != torch.strided or value.is_nested or value.requires_grad or value.shape[-1] < 2:
        return False
    if not (value.numel() and ((value == 0) | (value == 1)).all() and (value.sum(-1) == 1).all()):
        return False
    return value.shape[-2] != value.shape[-1] or not value.diagonal(0, -2, -1).all()


def forward_parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of the model's `forward`, by name."""
    return inspect.signature(model.forward).parameters


def ids_parameter(names: list[str]) -> str:
    """Choose the parameter that takes the ids: `input_ids`, or else the first, unless that is a mask."""
    if "input_ids" in names or not names:
        return "input_ids"
    return next((name for name in _IDS if name in names), names[0]) if MASK.fullmatch(names[0]) else names[0]


@dataclass(frozen=True, eq=False)
class Fixed:
    """An argument that has the same value in every call."""

    value: Any

    def __call__(self, call: CallInputs) -> Any:
        return self.value


@dataclass(frozen=True, eq=False)
class Fresh:
    """A copy of the script's value for each call, which may write to it."""

    value: Any

    def __call__(self, call: CallInputs) -> Any:
        return on_cpu(self.value)


@dataclass(frozen=True, eq=False)
class Zeros:
    """An empty state or cache like the script's, for the call's number of sequences."""

    like: Any
    batch_axis: int | None

    def __call__(self, call: CallInputs) -> Any:
        def zeros(tensor: Tensor) -> Tensor:
            shape = [call.batch if axis == self.batch_axis else size for axis, size in enumerate(tensor.shape)]
            return torch.zeros(shape, dtype=tensor.dtype)

        return tree_map_only(Tensor, zeros, self.like)


@dataclass(frozen=True, eq=False)
class Limited:
    """An argument that can be made only for as many tokens as the script's own had room for."""

    make: Argument
    longest: int

    def __call__(self, call: CallInputs) -> Any:
        return self.make(call)


def ones(call: CallInputs) -> Tensor:
    """Pass an attention mask that hides nothing."""
    return torch.ones(call.ids.shape, dtype=torch.long)


def targets_like_ids(call: CallInputs) -> Tensor:
    """Pass a copy of the ids as targets."""
    return call.ids.clone()


def every_position(call: CallInputs) -> Tensor:
    """Pass every position, for an argument that picks the positions to predict from."""
    return torch.arange(call.length)


def choices(model: nn.Module, name: str, required: bool, call: FirstCall | None) -> Choices:
    """Return the values to try for the parameter `name`, judged by a script's `call` or else by the name."""
    seen = call.arguments.get(name) if call else None
    is_none = call is not None and name in call.arguments and seen is None
    absent: Choices = [] if required else [None]
    if name == "use_cache":
        return [Fixed(False)]
    if TARGETS.fullmatch(name):
        return [Fixed(None) if required else None, targets_like_ids]
    if call is None or call.ids is None or seen is None:
        first: Choices = [Fixed(None)] if is_none else absent
        return [*first, *(_by_name(model, name, required, None) if required or _POSITIONS.fullmatch(name) else [])]
    if type(seen) is int and seen in call.ids.shape and _SIZE.search(name):
        return [lambda call: call.length]
    if isinstance(seen, bool | int | float | str):
        shapes_output = name.startswith(("return", "output")) and bool(call.uses)
        if shapes_output or not _PER_CALL_OPTION.search(name):
            return [Fixed(seen)]
        return [*absent, *_by_name(model, name, required, seen), Fixed(seen)]
    by_value = [] if name in call.computed else _by_value(seen, call.ids)
    named = _by_name(model, name, required, seen)
    if STATE.fullmatch(name):
        return [*absent, *_makers(model), *by_value, *named]
    return [*absent, *by_value, *named, *_makers(model)]  # A state may have any name.


def _by_name(model: nn.Module, name: str, required: bool, seen: Any) -> Choices:
    if _START.fullmatch(name):
        return [Fixed(0)]
    if _POSITIONS.fullmatch(name):
        return [_positions, _batched_positions, *([Fixed(0)] if required else [])]
    if _LENGTHS.fullmatch(name):
        return [_lengths]
    none: Choices = [Fixed(None)] if required else []
    if MASK.fullmatch(name):
        return [*_CAUSAL_MASKS, _causal_block_mask, *none] if seen is None else none
    if STATE.fullmatch(name):
        return [*(_makers(model) if seen is None else []), *none, *([_rnn_zeros] if required else [])]
    return []


def _by_value(seen: Any, ids: Tensor) -> Choices:
    """Return what a script's argument may be for other texts. Repeating the script's call tells which is right."""
    if hasattr(seen, "mask_mod"):
        return [lambda call: flex.block_mask(seen.mask_mod, call.batch, call.length)]
    length, batch = ids.shape[-1] if ids.ndim else 1, ids.shape[0] if ids.ndim == 2 else 1
    if isinstance(seen, Tensor) and seen.numel() and (made := _like_tensor(seen, ids, length)):
        return made
    tensors = [leaf for leaf in tree_leaves(seen) if isinstance(leaf, Tensor)]
    if not tensors or all(tensor.ndim < 2 for tensor in tensors):
        return [Fixed(seen) if isinstance(seen, Tensor) or callable(seen) else Fresh(seen)]
    if not any(tensor.any() for tensor in tensors):
        axes = [axis for axis in (1, 0, 2) if all(t.ndim > axis and t.shape[axis] in (batch, length) for t in tensors)]
        return [Zeros(seen, axis) for axis in (*axes, None)]
    if all(len(tensor) == length != batch for tensor in tensors):  # A table with a row for each position.
        return [Limited(lambda call: tree_map_only(Tensor, lambda table: table[: call.length], seen), length)]
    is_of_these_sequences = any(batch in tensor.shape[:2] for tensor in tensors if not isinstance(tensor, nn.Parameter))
    return [] if is_of_these_sequences else [Fixed(seen)]


def _like_tensor(seen: Tensor, ids: Tensor, length: int) -> Choices:
    """Recognise positions, lengths, masks, and anything else that has an entry for each token."""
    first = seen.flatten()[0]
    is_constant = bool((seen == first).all())
    per_token: Choices = [lambda call: torch.full(call.ids.shape, first.item(), dtype=seen.dtype)]
    if is_ids(seen) and seen.ndim:
        if seen.shape[-1] == length and torch.equal(seen, torch.arange(length, dtype=seen.dtype).expand_as(seen)):
            return [_positions if seen.ndim == 1 else _batched_positions, *(per_token if is_constant else [])]
        if seen.shape == ids.shape:
            return per_token if is_constant else [targets_like_ids]
        if is_constant and seen.ndim == 1:
            picks: Choices = [every_position] if len(seen) == 1 and int(first) in (length - 1, -1) else []
            sizes: Choices = [_lengths] if int(first) == length else []
            return [*picks, *sizes, lambda call: torch.full((call.batch,), int(first))]
    if seen.shape == ids.shape and is_constant:
        return per_token
    return _masks(seen) if seen.ndim > 1 and _is_mask(seen, {length, *ids.shape[:1]}) else []


def _is_mask(seen: Tensor, lengths: set[int]) -> bool:
    """Return whether this has a row for each token, and its first row tells the first key from the last."""
    rows, columns = seen.shape[-2:]
    if rows not in lengths or columns < rows or seen.is_complex():
        return False
    first_row = seen.flatten(0, -2)[0]
    return bool(
        seen.any() if rows == columns else (first_row[1:] == first_row[-1]).all() & (first_row[0] != first_row[-1])
    )


def _positions(call: CallInputs) -> Tensor:
    return torch.arange(call.length)


def _batched_positions(call: CallInputs) -> Tensor:
    return torch.arange(call.length).expand(call.batch, -1)


def _lengths(call: CallInputs) -> Tensor:
    return torch.full((call.batch,), call.length)


def _allowed(call: CallInputs, keys: int | None = None) -> Tensor:
    return torch.arange(call.length)[:, None] >= torch.arange(call.length if keys is None else keys)


def _additive(call: CallInputs, keys: int | None = None) -> Tensor:
    return torch.where(_allowed(call, keys), 0.0, -torch.inf)


def _hidden(call: CallInputs, keys: int | None = None) -> Tensor:
    return ~_allowed(call, keys)


def _causal_block_mask(call: CallInputs) -> Any:
    return flex.block_mask(lambda batch, head, query, key: query >= key, call.batch, call.length)


_CAUSAL_MASKS: Choices = [_additive, _allowed, _hidden]


def _masks(seen: Tensor) -> Choices:
    """Return a causal mask in each usual form, and then the script's own, cut to the length.

    One with more columns than rows is for a cache, and keeps its columns.
    """
    rows, columns = seen.shape[-2:]
    lead, keys = (None,) * (seen.ndim - 2), columns if columns > rows else None
    forms = [partial(lambda form, call: form(call, keys)[(*lead, ...)], form) for form in _CAUSAL_MASKS]
    first = seen[:1] if lead else seen
    own = Limited(lambda call: first[..., : call.length, : call.length if keys is None else keys], rows)
    return [*(Limited(form, columns) if keys else form for form in forms), own]


def _makers(model: nn.Module) -> Choices:
    """Return the module's own methods that make an initial state."""
    methods = [method for method in _STATE_MAKERS if callable(getattr(model, method, None))]
    return [partial(_made_state, method) for method in methods]


def _made_state(method: str, call: CallInputs) -> Any:
    make = getattr(call.model, method)
    given = {
        name: "cpu" if "device" in name else torch.float32 if "dtype" in name else call.batch
        for name, parameter in inspect.signature(make).parameters.items()
        if parameter.default is parameter.empty or re.search("batch|bsz|device", name)
    }
    return make(**given)


def _rnn_zeros(call: CallInputs) -> Any:
    """Pass zeros as the state of the model's one nn.LSTM or nn.GRU, for code that unpacks or detaches it."""
    (rnn,) = (module for module in call.model.modules() if isinstance(module, nn.RNNBase))
    zeros = torch.zeros(rnn.num_layers, call.batch, rnn.hidden_size)
    return (zeros, zeros.clone()) if isinstance(rnn, nn.LSTM) else zeros
