"""Masks each token's logits by a grammar, with llguidance, for constrained decoding."""

import copy
import re
import threading
from collections.abc import Iterable
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kvport.text.constraints.grammar import HEADER, Grammar
from kvport.text.constraints.limits import MAX_OPTIONAL_PROPERTIES, on_large_stack
from kvport.text.tokenizers import Tokenizer
from kvport_common.errors import KvportError

_SPECIAL = b"\xff"  # llguidance's mark on a token that no text can match.
_TEXT_BYTES = frozenset(bytes([byte]) for byte in range(0xF5))  # UTF-8 has no higher one.
_POSITION = re.compile(r"^(?:at )?(\d+)\((\d+)\): ")
_LIMITS = LLParserLimits(
    max_items_in_row=5 * MAX_OPTIONAL_PROPERTIES,  # Each optional property that may come next takes four.
    step_max_items=200_000,
    max_grammar_size=200_000,  # The parser's tables take a kilobyte for each symbol, and a trial does not build them.
    verbose_errors=False,
)


class _Vocabulary:
    """A vocabulary in the shape that llguidance reads. Its end token is one more id, since a model may have none."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokens = [
            _SPECIAL + tokenizer.label(token).encode()
            if token in tokenizer.special_ids
            else tokenizer.token_bytes(token)
            for token in range(size)
        ]
        self.blank_ids = [token for token, data in enumerate(self.tokens) if data and not data.strip(b" \t\r\n")]
        # With every byte in it, llguidance always finds a way on. A mask with none of the model's own tokens then says
        # that the vocabulary lacks a character, and is no error of the grammar's.
        self.tokens += [_SPECIAL + b"<end of the grammar>", *sorted(_TEXT_BYTES.difference(self.tokens))]
        self.eos_token_id = size
        self.special_token_ids = [*tokenizer.special_ids, size]
        self.guide = LLTokenizer(TokenizerWrapper(self), slices=LLTokenizer.json_slices())

    def __call__(self, text: bytes) -> list[int]:
        """Encode nothing: llguidance encodes text only to force tokens, which the grammar turns off."""
        return []


_vocabularies: WeakKeyDictionary[Tokenizer, _Vocabulary] = WeakKeyDictionary()
_vocabularies_lock = threading.Lock()


def _vocabulary_of(tokenizer: Tokenizer, grammar: Grammar) -> _Vocabulary:
    if tokenizer.size is None:
        raise KvportError(f"A {grammar.name} needs text, and this model has no tokenizer. Export it with --tokenizer.")
    with _vocabularies_lock:
        if tokenizer not in _vocabularies:
            _vocabularies[tokenizer] = _Vocabulary(tokenizer, tokenizer.size)
        return _vocabularies[tokenizer]


class GrammarConstraint:
    """Allows one sequence only the tokens that keep its text the start of one that the grammar accepts.

    Some texts are complete and could go on, as a number can. An end token ends those. A model that has none ends JSON
    with whitespace, and any other text by choosing a token that cannot follow, which is then dropped.
    """

    def __init__(self, tokenizer: Tokenizer, grammar: Grammar, end_ids: Iterable[int], vocab_size: int) -> None:
        self._vocabulary, self._grammar = _vocabulary_of(tokenizer, grammar), grammar
        source = grammar.source()
        self._matcher = on_large_stack(lambda: LLMatcher(self._vocabulary.guide, source, log_level=0, limits=_LIMITS))
        if self._matcher.is_error():
            raise self._failure("used")
        self._vocab_size = vocab_size
        self._end_ids = [token for token in end_ids if token < vocab_size]
        blank_ids = (
            [] if grammar.schema is None else [token for token in self._vocabulary.blank_ids if token < vocab_size]
        )
        self._closing_ids = self._end_ids or blank_ids
        self.finished = self.dropped_last = False

    def fork(self) -> Self:
        """Make a copy for another sequence, without compiling again."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def mask(self, logits: np.ndarray) -> None:
        """Set the logits of all tokens that the grammar does not allow next to -inf, in place."""
        complete = self._matcher.is_accepting()
        if complete and not self._closing_ids:
            return
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        allowed[min(self._vocabulary.eos_token_id, self._vocab_size) :] = False
        allowed[self._end_ids] = False
        if complete:
            allowed[self._closing_ids] = True
        if not allowed.any():
            if self._matcher.is_error():
                raise self._failure("followed")
            raise KvportError(
                f"This model's vocabulary lacks a character that the {self._grammar.name} needs. Simplify it."
            )
        logits[~allowed] = -np.inf

    def accept(self, token_id: int) -> None:
        """Advance the grammar by the token that was sampled."""
        if self._matcher.is_accepting():
            self.dropped_last = not self._closing_ids and not self._can_follow(token_id)
            if self.dropped_last or token_id in self._closing_ids:
                self.finished = True
                return
        if not self._matcher.consume_token(token_id):
            raise self._failure("followed")
        self.finished = self._matcher.is_stopped()

    def _can_follow(self, token: int) -> bool:
        has_text = token < self._vocabulary.eos_token_id and self._vocabulary.tokens[token]
        return bool(has_text and self._matcher.validate_tokens([token]))

    def _failure(self, verb: str) -> KvportError:
        """Word llguidance's error, with a position only where it is one in the user's own text."""

        def place(found: re.Match[str]) -> str:
            is_users = self._grammar.name == "grammar"
            return f"line {int(found[1]) - HEADER.count(chr(10))}, column {found[2]}: " if is_users else ""

        return self._grammar.failure(verb, _POSITION.sub(place, self._matcher.get_error()))
