"""A recurrent model that takes one position a call, and hands back its state."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


def next_state(result: Any) -> Any:
    """Of `logits, state`, or `logits, h, c`."""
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
