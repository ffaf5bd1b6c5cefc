"""Defines what loading returns: a model, and its tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass
class Vocabulary:
    """A tokenizer in the form that an exported file stores, with the text conventions that came with it."""

    spec: dict[str, Any]
    size: int | None
    """How many ids the tokenizer has; None when ids go in and out as they are."""
    origin: str
    start_ids: list[int] = field(default_factory=list)
    eos_ids: list[int] = field(default_factory=list)
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)


@dataclass
class Built:
    """A model with its family's conventions, before the caller's options are applied.

    `LoadedModel` explains the fields that the two share.
    """

    module: nn.Module
    context_length: int | None
    find_tokenizer: Callable[[], Vocabulary | None] = lambda: None
    """Called only when the caller names no tokenizer."""
    needs_tokenizer: bool = False
    """The family's trainer always has a tokenizer, and sizes the model by it."""
    start_ids: Callable[[Vocabulary], list[int]] = lambda vocabulary: vocabulary.start_ids
    eos_ids: Callable[[Vocabulary], list[int]] = lambda vocabulary: vocabulary.eos_ids
    defaults: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    stand_in: str | None = None
    evidence: list[str] = field(default_factory=list)
    unsimplified: nn.Module | None = None
    context_origin: str = "what the model's settings state"


@dataclass
class LoadedModel:
    """A model ready to export."""

    module: nn.Module
    """In eval mode, float32, on the CPU. Takes ids [batch, length]; gives logits [batch, length or 1, width]."""
    family: str
    source: str
    context_length: int
    vocabulary: Vocabulary
    defaults: dict[str, Any] = field(default_factory=dict)
    """Sampling settings, `overflow` among them."""
    notes: list[str] = field(default_factory=list)
    """What the user should know, such as tensors that were skipped, or a bug of the original that is reproduced."""
    stand_in: str | None = None
    """For a built-in family, the sentence that says that its architecture is kvport's code and not the user's."""
    evidence: list[str] = field(default_factory=list)
    """One sentence for each choice that was made about the model, which says what the choice rests on."""
    unsimplified: nn.Module | None = None
    """The same model, called as its own code calls it, where `module` was simplified so that it can be traced.

    It takes and gives what `module` does, and it is the one that an exported file must be compared with.
    """
