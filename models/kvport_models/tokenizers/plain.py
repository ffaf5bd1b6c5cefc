"""Reads a vocabulary that is a plain list or mapping, of characters or of words."""

import re
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

from kvport_common.errors import ANOTHER_TOKENIZER, KvportError
from kvport_models.results import Vocabulary
from kvport_models.tokenizers import characters, huggingface

_TABLE_KEYS = ("stoi", "itos", "vocab", "char_to_id", "char_to_idx", "char2idx", "token_to_id", "word2idx")
_SPECIAL = re.compile(r"<[^<>\s]+>|\[[A-Za-z]+\]")
_UNKNOWN = ("<unk>", "[unk]", "<|unk|>")
_END = ("<eos>", "</s>", "[eos]")
_PIECE_OF_A_WORD = re.compile(r"^(Ġ|▁|##\w)|(</w>|@@)$|\S\s|\s\S")


def ids_in(table: Any) -> dict[str, int] | None:
    """Return each symbol's id, if `table` is a list of symbols, or maps symbols to ids or ids to symbols."""
    if isinstance(table, Mapping):
        inner = next((table[key] for key in _TABLE_KEYS if isinstance(table.get(key), Mapping | list)), None)
        if inner is not None:
            return ids_in(inner)
        pairs = list(table.items())
        if all(isinstance(symbol, str) and str(number).isdecimal() for number, symbol in pairs):
            pairs = [(symbol, int(number)) for number, symbol in pairs]  # JSON's keys are text.
    elif isinstance(table, list | tuple):
        pairs = [(symbol, number) for number, symbol in enumerate(table)]
    else:
        return None
    fits = len(pairs) > 1 and all(isinstance(symbol, str) and type(number) is int for symbol, number in pairs)
    return dict(pairs) if fits else None


def unknown_in(ids: Mapping[str, int]) -> str | None:
    """Return the symbol that stands for any other, such as <unk>, if there is one."""
    return next((symbol for symbol in ids if symbol.lower() in _UNKNOWN), None)


def from_ids(ids: dict[str, int], origin: str) -> Vocabulary:
    """Make a tokenizer of characters, or of words with spaces between. Pieces of words are refused."""
    unknown = unknown_in(ids)
    if all(len(symbol) <= 1 or _SPECIAL.fullmatch(symbol) for symbol in ids):
        fields = {} if unknown is None else {"unknown_id": ids[unknown]}
        return characters.from_tables(ids, {number: symbol for symbol, number in ids.items()}, origin, **fields)
    if any(_PIECE_OF_A_WORD.search(symbol) for symbol in ids):
        raise KvportError(
            f"{origin} lists pieces of words, without the rules that join them. "
            "Give --tokenizer the whole tokenizer: its tokenizer.json, .model or folder, or FILE.py:Name.",
            ANOTHER_TOKENIZER,
        )
    if not all(0 <= number < characters.MAX_PIECES for number in ids.values()):
        raise KvportError(
            f"{origin} must list its words with whole-number ids from 0 to {characters.MAX_PIECES - 1:,}."
        )
    words = Tokenizer(models.WordLevel(ids, unk_token=unknown or "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    vocabulary = huggingface.from_json(words.to_str(), f"{origin}, read as words with spaces between")
    vocabulary.start_ids = [number for symbol, number in ids.items() if symbol.lower() in _END][:1]
    return vocabulary
