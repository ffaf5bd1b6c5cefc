"""Output held to a JSON schema, by llguidance."""

import json
import threading
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kvport.errors import KvportError
from kvport.text.tokenizers import Tokenizer

MAX_SCHEMA_CHARACTERS = 1 << 20

# One line with optional spaces: where any whitespace is allowed, a small model can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class _Table:
    """A vocabulary in the shape that llguidance reads. Its end token is one more id, since a model may have none."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokens = [b"" if token in tokenizer.special_ids else tokenizer.token_bytes(token) for token in range(size)]
        self.blank_ids = [token for token, data in enumerate(self.tokens) if data and not data.strip(b" \t\r\n")]
        self.tokens.append(b"<end>")
        self.eos_token_id = size
        self.special_token_ids = [size]
        self.guide = LLTokenizer(TokenizerWrapper(self), slices=LLTokenizer.json_slices())

    def __call__(self, text: bytes) -> list[int]:
        """llguidance encodes text only to force tokens, which the grammar turns off."""
        return []


_tables: WeakKeyDictionary[Tokenizer, _Table] = WeakKeyDictionary()
_tables_lock = threading.Lock()


def _table(tokenizer: Tokenizer) -> _Table:
    if tokenizer.size is None:
        raise KvportError("A JSON schema needs text, and this model has no tokenizer. Export it with --tokenizer.")
    with _tables_lock:
        if tokenizer not in _tables:
            _tables[tokenizer] = _Table(tokenizer, tokenizer.size)
        return _tables[tokenizer]


def _grammar(schema: dict[str, Any]) -> str:
    try:
        text = json.dumps({"x-guidance": _LAYOUT, **schema}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise KvportError(f"The JSON schema must be plain JSON data: {error}.") from error
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise KvportError(f"The JSON schema is over the limit of {MAX_SCHEMA_CHARACTERS:,} characters. Shorten it.")
    return f'%llguidance {{"no_forcing": true}}\nstart: %json {text}'


class SchemaProcessor:
    """Allows one sequence only the tokens that keep its text the start of a valid document."""

    def __init__(self, tokenizer: Tokenizer, schema: dict[str, Any], eos_ids: Iterable[int], vocab_size: int) -> None:
        self._table = _table(tokenizer)
        self._matcher = LLMatcher(
            self._table.guide, _grammar(schema), log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        if self._matcher.is_error():
            raise self._failure("The JSON schema cannot be used")
        self._vocab_size = vocab_size
        self._eos_ids = [token for token in eos_ids if token < vocab_size]
        # A bare number does not end by itself. A model with no end token ends it with whitespace.
        self._closing_ids = self._eos_ids or [token for token in self._table.blank_ids if token < vocab_size]
        self.finished = False

    def mask(self, logits: np.ndarray) -> np.ndarray:
        """Set the logits of all other tokens to -inf, in place."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        allowed[min(self._table.eos_token_id, self._vocab_size) :] = False
        allowed[self._eos_ids] = False
        if self._matcher.is_accepting():
            allowed[self._closing_ids] = True
        if not allowed.any():
            if not self._matcher.is_error() or self._matcher.get_error().startswith("NoExtension"):
                raise KvportError("This model's vocabulary lacks a character that the JSON schema needs. Simplify it.")
            raise self._failure("The JSON schema cannot be followed")
        logits[~allowed] = -np.inf
        return logits

    def accept(self, token_id: int) -> None:
        if self._matcher.is_accepting() and token_id in self._closing_ids:
            self.finished = True
            return
        if not self._matcher.consume_token(token_id):
            raise self._failure("The JSON schema cannot be followed")
        self.finished = self._matcher.is_stopped()

    def _failure(self, what: str) -> KvportError:
        cause = self._matcher.get_error().strip().partition("\n")[0].rpartition("compile JSON schema: ")[2]
        return KvportError(f"{what}: {cause[:300]}. Correct or simplify the schema.")
