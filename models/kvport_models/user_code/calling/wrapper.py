"""Defines the wrapper that calls a user's module by a convention."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from kvport_common.model_calls import preserved
from kvport_models.user_code.calling.arguments import Argument, CallInputs, Fixed
from kvport_models.user_code.calling.flex import flex_attention_by
from kvport_models.user_code.calling.loss import entering_loss
from kvport_models.user_code.calling.outputs import OutputOp, tensors_in
from kvport_models.user_code.calling.static_cache import StaticCache, resized_caches
from kvport_models.user_code.cpu import OnCpu, cpu_copy

Layout = Literal["batch_first", "length_first", "one_sequence", "token_by_token", "tokens_as_batch"]
"""The module reads ids as [batch, length], [length, batch] or [length], or one position of each sequence a call."""


@dataclass(frozen=True)
class Convention:
    """How one module is called, and how its result becomes logits."""

    keywords: dict[str, Argument]
    ids_name: str | None = None
    """None if the ids go first, by position."""
    packed: bool = False
    """The arguments go in as one dict."""
    one_hot: int = 0
    """The ids go in as one-hot vectors of this width, if it is not 0."""
    layout: Layout = "batch_first"
    state_name: str | None = None
    token_shape: tuple[int, ...] = (-1,)
    """The shape of one position's ids."""
    chunk: int = 1
    """The length must be a multiple of this."""
    padding: int = 0
    """The id that fills the last chunk."""
    torch_flex: bool = False
    """FlexAttention is computed by torch's own function, which cannot be traced."""
    logits: Literal["returned", "in_loss", "in_loss_unshifted"] = "returned"
    for_gpu: bool = False
    """The code names a GPU or half precision."""
    caches: tuple[StaticCache, ...] = ()
    output: str = "0"
    """Which of the returned tensors is the logits."""
    axes: tuple[int, ...] | None = None
    """The permutation that makes them [batch, length, vocabulary]."""
    is_flat_transposed: bool = False
    """Logits with a row for each token list them in the order of the transposed ids."""
    ops: tuple[OutputOp, ...] = ()
    """What the model's caller does to that output, such as applying the head."""

    @property
    def longest(self) -> int | None:
        """The most tokens that the model's cache, and the arguments that come from a script's, have room for."""
        limits = [getattr(make, "longest", None) for make in self.keywords.values()]
        return min(filter(None, [*limits, *(cache.capacity for cache in self.caches)]), default=None)


class Wrapper(nn.Module):
    """Takes ids [batch, length], calls the model by its convention, and returns logits [batch, length, width]."""

    def __init__(self, model: nn.Module, convention: Convention) -> None:
        super().__init__()
        self.model = model
        self.convention = convention
        self.chunk = convention.chunk
        self.training = False

    def forward(self, ids: Tensor) -> Tensor:
        length = ids.shape[1]
        if self.chunk > 1 and length % self.chunk:
            return self(nn.functional.pad(ids, (0, -length % self.chunk), value=self.convention.padding))[:, :length]
        convention = self.convention
        logits = self.outputs(ids)[convention.output]
        length_first = convention.layout == "length_first"
        length_first ^= convention.is_flat_transposed
        if logits.ndim == 2:  # Either the last position of each sequence, or every position of every one.
            logits = logits.unflatten(0, (length if length_first else ids.shape[0], -1))
        elif convention.axes:
            logits = logits.permute(convention.axes)
        logits = logits.transpose(0, 1) if length_first else logits
        for op in convention.ops:
            logits = op.apply(self.model, logits) if op.apply else logits
        return logits

    def outputs(self, ids: Tensor, to_the_end: bool = False) -> dict[str, Tensor]:
        """Run one pass over ids [batch, length], and return the tensors that could be logits, by their keys."""
        batch, length = ids.shape
        layout, shape = self.convention.layout, self.convention.token_shape
        if layout == "token_by_token":
            return self._token_by_token(ids)
        if layout == "tokens_as_batch":
            with positions_as_batch(self.model, batch, length):
                logits = self._call(CallInputs(self.model, ids.reshape(shape), batch, length))[0]
            return {"0": logits.reshape(batch, length, -1)}
        if layout == "one_sequence" and batch != 1:
            raise ValueError("the model takes one sequence at a time")
        shaped = ids.T.contiguous() if layout == "length_first" else ids[0] if layout == "one_sequence" else ids
        call = partial(self._call, CallInputs(self.model, shaped, batch, length))
        if self.convention.logits == "returned":
            return tensors_in(call())
        unshifted = shaped if self.convention.logits == "in_loss_unshifted" else None
        tables = {module.num_embeddings for module in self.model.modules() if isinstance(module, nn.Embedding)}
        return tensors_in(entering_loss(call, unshifted, tables, to_the_end))

    def _token_by_token(self, ids: Tensor) -> dict[str, Tensor]:
        logits = []
        carried: dict[str, Argument] = {}
        for position in range(ids.shape[1]):
            token = ids[:, position].reshape(self.convention.token_shape)
            result = self._call(CallInputs(self.model, token, ids.shape[0], 1), carried)
            logits.append(result[0].reshape(ids.shape[0], -1))
            carried = {str(self.convention.state_name): Fixed(next_state(result))}
        return {"0": torch.stack(logits, 1)}

    def _call(self, call: CallInputs, carried: Mapping[str, Argument] | None = None) -> Any:
        convention = self.convention
        with ExitStack() as stack:
            stack.enter_context(_as_a_new_text(self.model))
            stack.enter_context(flex_attention_by("torch" if convention.torch_flex else "plain"))
            if "torch._dynamo" in sys.modules:  # Else nothing was compiled, and importing it takes seconds.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if convention.for_gpu:
                stack.enter_context(OnCpu(widen=True))
            ids = (call.ids[..., None] == torch.arange(convention.one_hot)).float() if convention.one_hot else call.ids
            keywords = {convention.ids_name: ids} if convention.ids_name else {}
            keywords |= {name: make(call) for name, make in {**convention.keywords, **(carried or {})}.items()}
            if convention.caches:
                stack.enter_context(resized_caches(convention.caches, call, keywords))
            if convention.packed:
                return self.model(keywords)
            return self.model(**keywords) if convention.ids_name else self.model(ids, **keywords)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Wrapper":
        """Copy the model by `cpu_copy`, since it may hold what deepcopy refuses, such as a lock or an open log."""
        return Wrapper(cpu_copy(self.model, share_weights=False), self.convention)


@contextmanager
def _as_a_new_text(model: nn.Module) -> Iterator[None]:
    """Undo what a call stores on the module, such as a state or a position, so that each call starts a new text."""
    _clear_kernels(model)
    try:
        with preserved(model):
            yield
    finally:
        _clear_kernels(model)


def _clear_kernels(model: nn.Module) -> None:
    for module in model.modules():
        if callable(clear := getattr(module, "clear_kernel_cache", None)):
            clear()


def next_state(result: Any) -> Any:
    """Return the state from a result of the form `logits, state` or `logits, h, c`."""
    return result[1] if len(result) == 2 else tuple(result[1:])


@contextmanager
def positions_as_batch(model: nn.Module, batch: int, length: int) -> Iterator[None]:
    """Let the model take all positions in one call, as a batch of `batch * length`.

    Only its nn.LSTM, nn.GRU and nn.RNN layers link positions, so only they are shown the sequences. No loop is left
    to trace. `simplifying` checks that the logits are those of the loop.
    """

    def to_sequences(rnn: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        sequences = args[0].reshape(batch, length, rnn.input_size)
        return sequences if rnn.batch_first else sequences.transpose(0, 1), *args[1:]

    def to_batch(rnn: Any, args: tuple[Any, ...], result: Any) -> Any:
        flat = (result[0] if rnn.batch_first else result[0].transpose(0, 1)).flatten(0, 1)
        return flat.unsqueeze(1 if rnn.batch_first else 0), result[1]

    with ExitStack() as hooks:
        for rnn in (module for module in model.modules() if isinstance(module, nn.RNNBase)):
            hooks.enter_context(rnn.register_forward_pre_hook(to_sequences))
            hooks.enter_context(rnn.register_forward_hook(to_batch))
        yield
