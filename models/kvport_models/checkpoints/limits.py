"""Limits the sizes that a file may claim. All lie far above real use, and are checked before anything is allocated."""

import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from kvport_common.errors import KvportError, Remedy

MAX_NESTING = 100
MAX_VALUES = 1 << 24
"""Values in a pickle, counting a shared one each time it appears. A tensor is one value."""
MAX_INFLATION = 100
"""Times its own size that a file may unpack to."""
MAX_JSON_BYTES = 1 << 26
MAX_LAYERS = 1 << 12
MAX_EXPERTS = 1 << 20
MAX_SIZE = 1 << 24
"""A context length, a vocabulary or a width."""
MAX_UNSTORED_TOKENS = 1 << 18
"""Tokens that an adapter may add without holding the grown embedding."""
MAX_BUFFER = 1 << 30
SPARE_ELEMENTS = 1 << 26
SPARE_TENSORS = 1 << 13

_SIZE_LIMITS = {
    r"(n|num)_?(\w+_)?(layers?|blocks|loops)|(en|de)coder_layers|max_loop_iters": MAX_LAYERS,
    r"(n|num)_(\w+_)?(experts|labels|heads?)": MAX_EXPERTS,
    r"(vocab|block|hidden)_size|max_seq_len|max_position_embeddings|context_length|n_(positions|embd)": MAX_SIZE,
}


def check_sizes(settings: Mapping[str, Any]) -> None:
    """Refuse settings, at any depth, whose usual names show them to be absurd sizes."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            check_sizes(value)
        elif isinstance(value, int | float):
            for pattern, limit in _SIZE_LIMITS.items():
                if value > limit and re.fullmatch(pattern, str(name)[:100]):
                    raise KvportError(
                        f"The setting {name} is past the limit of {limit:,}. Correct it with --set.",
                        Remedy(overrides={str(name): "N"}),
                    )


@contextmanager
def size_limit(weights: Mapping[str, Tensor], elements_per_value: int = 1) -> Iterator[None]:
    """Stop the construction of a model as soon as it is far larger than the `weights` that are to fill it.

    A layer registers a parameter before it initialises it, so the memory has not been touched yet.
    """
    stored = sum(tensor.numel() for tensor in weights.values()) * elements_per_value
    elements, tensors = 4 * stored + SPARE_ELEMENTS, 4 * len(weights) + SPARE_TENSORS
    thread = threading.get_ident()

    def spend(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        nonlocal elements, tensors
        if tensor is None or nn.parameter.is_lazy(tensor) or threading.get_ident() != thread:
            return
        if isinstance(tensor, nn.Parameter):
            elements, tensors = elements - tensor.numel(), tensors - 1
        if elements < 0 or tensors < 0 or tensor.numel() > max(stored, MAX_BUFFER):
            raise KvportError(
                f"The settings describe a model far larger than the checkpoint's {stored:,} values: the limit was "
                f"passed at {type(module).__name__}.{name}, of shape {list(tensor.shape)}. Correct them with --set.",
                Remedy(overrides={"KEY": "VALUE"}),
            )

    with register_module_parameter_registration_hook(spend), register_module_buffer_registration_hook(spend):
        yield
