"""Guesses tokenizers from what a user's code holds: its tables of tokens, its merges and its patterns.

These are only guesses. `matching.py` keeps the one that gives the ids of the user's own `encode`.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from kvport_common.errors import KvportError
from kvport_models.results import Vocabulary
from kvport_models.tokenizers import characters, huggingface, plain
from kvport_models.tokenizers.merges import (
    BYTE_NAMES,
    GPT2_PATTERN,
    GPT4_PATTERN,
    BytePairs,
    bpe_from_merges,
    bpe_from_ranks,
    merge_list,
    regex_split,
    token_table,
)

_MOST_TABLES = 4
_END_OF_WORD, _END_MARK = "</w>", "\ue001"
_USUAL_PATTERNS = (None, GPT2_PATTERN, GPT4_PATTERN, r"\S+|\s+", r" ?\S+|\s+", r"\S+|\s")
_SPECIAL = re.compile(r"<\|\w+\|>|</?[A-Za-z_]+>|\[[A-Z]+\]")

Named = Sequence[tuple[str, Any]]


def candidates(values: Named, patterns: Sequence[str]) -> Iterator[Vocabulary]:
    """Yield the tokenizers that can be made of these named values, the likeliest first."""
    tables = _largest([(name, table) for name, value in values if (table := token_table(value))])
    merge_lists = _largest([(name, merges) for name, value in values if (merges := merge_list(value))])
    special = {token: number for _, table in tables for token, number in table.items() if is_special(token)}
    splits = list(dict.fromkeys([*patterns, *_USUAL_PATTERNS]))
    for name, merges in merge_lists:
        for table in [*(table for _, table in tables), None]:
            if pairs := bpe_from_merges(merges, table):
                yield from _built(_byte_pairs(pairs, special, splits), f"a BPE of the merges in `{name}`")
    for name, table in tables:
        origin = f"the tokens in `{name}`"
        if all(isinstance(token, str) for token in table):
            with suppress(KvportError):
                yield characters.from_tables(table, {number: token for token, number in table.items()}, origin)
            yield from _built(_whole_words(table, patterns), origin)
        if (pairs := bpe_from_ranks(table)).merges:
            yield from _built(_byte_pairs(pairs, special, splits), f"a BPE of {origin}")
    yield Vocabulary({"kind": "bytes"}, 256, "bytes (UTF-8)")


def byte_tokenizer() -> Tokenizer:
    """Return the tokenizer of the `tokenizers` library whose ids are UTF-8 bytes."""
    return BytePairs({name: byte for byte, name in BYTE_NAMES.items()}, [], is_byte_level=True).tokenizer(None)


def _largest(named: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Return the few largest, without the repeats that a table and its inverse make."""
    kept: list[tuple[str, Any]] = []
    for name, value in sorted(named, key=lambda entry: -len(entry[1])):
        if all(value != other for _, other in kept):
            kept.append((name, value))
    return kept[:_MOST_TABLES] + [entry for entry in kept[_MOST_TABLES:] if "special" in entry[0].lower()]


def is_special(token: object) -> bool:
    """Return whether a token is spelt like a special one, such as <s>, [PAD] or <|end|>."""
    return isinstance(token, str) and token != _END_OF_WORD and bool(_SPECIAL.fullmatch(token))


def _built(makers: Iterator[Callable[[], Tokenizer]], origin: str) -> Iterator[Vocabulary]:
    for make in makers:
        try:
            text = make().to_str()
        except Exception:  # The library raises the base class, for a pattern that it cannot read.
            continue
        yield huggingface.from_json(text, origin)


def _byte_pairs(pairs: BytePairs, special: dict[str, int], splits: list[Any]) -> Iterator[Callable[[], Tokenizer]]:
    taken = set(pairs.ids.values())
    pairs.special = {token: n for token, n in special.items() if pairs.ids.get(token) == n or n not in taken}
    unknown = plain.unknown_in(pairs.ids)
    if any(token.endswith(_END_OF_WORD) for token in pairs.ids):
        yield partial(_with_word_ends, pairs, unknown)
    for pattern in splits:
        yield partial(pairs.tokenizer, pattern, **({"unk_token": unknown} if unknown else {}))


def _with_word_ends(pairs: BytePairs, unknown: str | None) -> Tokenizer:
    """Build the original BPE, in which each word ends in "</w>", as a symbol or as part of its last character."""
    if _END_OF_WORD not in pairs.ids:
        tokenizer = pairs.tokenizer(r"\S+", end_of_word_suffix=_END_OF_WORD, unk_token=unknown)
        tokenizer.decoder = decoders.BPEDecoder(_END_OF_WORD)
        return tokenizer

    def short(token: str) -> str:
        return token.replace(_END_OF_WORD, _END_MARK)

    ids = {short(token): number for token, number in pairs.ids.items()}
    merges = [(short(left), short(right)) for left, right in pairs.merges]
    tokenizer = BytePairs(ids, merges, False, pairs.special).tokenizer(r"\S+", unk_token=unknown)
    tokenizer.normalizer = normalizers.Replace(Regex(r"(?<=\S)(?:\s+|\z)"), _END_MARK + " ")
    tokenizer.decoder = decoders.Sequence([decoders.Replace(_END_MARK, " "), decoders.Fuse()])
    return tokenizer


def _whole_words(ids: dict[str, int], patterns: Sequence[str]) -> Iterator[Callable[[], Tokenizer]]:
    """Yield makers of tokenizers that look each word up, whole or as WordPiece does."""
    unknown = plain.unknown_in(ids) or "<unk>"
    has_pieces = any(token.startswith("##") and len(token) > 2 for token in ids)

    def make(split: Callable[[], pre_tokenizers.PreTokenizer]) -> Tokenizer:
        kind = models.WordPiece if has_pieces else models.WordLevel
        tokenizer = Tokenizer(kind(ids, unk_token=unknown))
        tokenizer.pre_tokenizer = split()
        if has_pieces:
            tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=False, lowercase=False)
            tokenizer.decoder = decoders.WordPiece()
        tokenizer.add_special_tokens([token for token in ids if is_special(token)])
        return tokenizer

    def around(pattern: str) -> pre_tokenizers.PreTokenizer:
        """Split a text as `re.split` does with a pattern in brackets, and drop the spaces."""
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.WhitespaceSplit()]
        return pre_tokenizers.Sequence(steps)

    usual = pre_tokenizers.WhitespaceSplit, pre_tokenizers.BertPreTokenizer, pre_tokenizers.Whitespace
    splits: list[Any] = [*usual, *(partial(way, pattern) for pattern in patterns for way in (regex_split, around))]
    for split in splits:
        yield partial(make, split)
