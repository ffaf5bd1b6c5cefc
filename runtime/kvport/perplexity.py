"""Measures perplexity: how well a model predicts a text of any length."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING

from kvport.decode.scoring import ScoringWindows
from kvport.text.prompts import start_length
from kvport.text.tokenizers.long_text import encode_in_pieces
from kvport_common.errors import KvportError

if TYPE_CHECKING:
    from kvport.model import Model
    from kvport.text.tokenizers import Tokenizer

_LARGEST_EXPONENT = 700  # e to a higher power is past float64.


@dataclass(frozen=True)
class Perplexity:
    """The outcome of scoring a text, with the window and the stride that were used."""

    perplexity: float
    bits_per_byte: float
    tokens: int
    """How many tokens were scored."""
    bytes: int
    """The text's length in UTF-8, less the tokens that were not scored."""
    window: int
    stride: int


def perplexity_of(surprise: float, tokens: int) -> float:
    """Return the perplexity of `tokens` tokens whose negative log-probabilities sum to `surprise` nats."""
    return math.exp(min(surprise / tokens, _LARGEST_EXPONENT))


def measure_perplexity(
    model: Model, pieces: Iterable[str], window: int | None, stride: int | None, advance: Callable[[int], None]
) -> Perplexity:
    """Score a text that arrives in pieces. `advance` is called with each token's length in bytes, for progress."""
    tokenizer, windows = model.tokenizer, ScoringWindows.within(model.info.context_length, window, stride)
    surprise, tokens, size = 0.0, 0, 0

    def counted() -> Iterator[str]:
        nonlocal size
        for piece in pieces:
            size += len(piece.encode())
            yield piece

    ids = _framed(counted(), tokenizer)
    opening = list(islice(ids, windows.size - 1))
    windows = windows._replace(start_length=start_length(opening, tokenizer, model.info))
    previous = None
    for token, logprob in windows.logprobs(model.new_cache(), chain(opening, ids)):
        added = previous is None and logprob is None and token in tokenizer.prefix_ids
        length = 0 if added else len(tokenizer.bytes_after(previous, token))
        previous = token
        advance(length)
        if logprob is None:
            size -= length
        elif logprob == -math.inf:
            raise KvportError(f"The model rules out {tokenizer.label(token)!r} here, so the perplexity is infinite.")
        else:
            surprise, tokens = surprise - logprob, tokens + 1
    if not tokens or size < 1:
        raise KvportError("The text has nothing to score: a token needs one before it. Give a longer text.")
    return Perplexity(
        perplexity_of(surprise, tokens), surprise / math.log(2) / size, tokens, size, windows.size, windows.stride
    )


def _framed(pieces: Iterable[str], tokenizer: Tokenizer) -> Iterator[int]:
    """Encode the text, between the special tokens that the tokenizer adds to every text."""
    ids, prefix = encode_in_pieces(pieces, tokenizer), tokenizer.prefix_ids
    if (first := next(ids, None)) is None:
        return iter(())
    return chain(() if prefix == [first] else prefix, [first], ids, tokenizer.encode("")[len(prefix) :])
