"""Reads the meta.pkl that nanoGPT's and ReaLLMASIC's data preparation writes."""

import io
from pathlib import Path
from typing import Any

from kvport_common.errors import ANOTHER_TOKENIZER, KvportError
from kvport_models.checkpoints.unpickler import Pickled, Unpickler
from kvport_models.results import Vocabulary
from kvport_models.tokenizers import characters, encodings, merges


def from_pickle(data: bytes, path: Path) -> Vocabulary:
    """Read a pickled tokenizer: tables of characters, a tiktoken encoding's name, or merges. No code in it runs."""
    origin = str(path)
    meta = _plain(_unpickle(data, origin))
    if merges.is_bare(meta) or (isinstance(meta, dict) and "merges" in meta):
        return merges.from_record(meta, path)
    if not isinstance(meta, dict):
        raise KvportError(
            f"{origin} holds no dict, so it is not a meta.pkl. Choose another file with --tokenizer.", ANOTHER_TOKENIZER
        )
    if meta.get("tokenizer") == "tiktoken":
        return _tiktoken(meta.get("tiktoken_encoding"), origin)
    ids, pieces = _tables(meta, origin)
    if meta.get("tokenizer") != "sentencepiece":
        return characters.from_tables(ids, pieces, origin)
    if "▁" in ids:
        ids.setdefault(" ", ids["▁"])
    return characters.from_tables(ids, pieces, origin, space_marker="▁")


def _unpickle(data: bytes, origin: str) -> object:
    try:
        return Unpickler(io.BytesIO(data)).load()
    except KvportError as error:
        raise KvportError(f"{origin} is nested past the limit for a pickle, as no meta.pkl is.") from error
    except Exception as error:  # A damaged pickle can raise anything.
        raise KvportError(f"{origin} is damaged or not a pickle. Copy or prepare it again.") from error


def _plain(value: object) -> object:
    """Return the entries of an OrderedDict or a defaultdict, which is unpickled as the record of a call."""
    return value.entries if isinstance(value, Pickled) and value.entries else value


def _tiktoken(name: object, origin: str) -> Vocabulary:
    if not isinstance(name, str):
        raise KvportError(
            f"{origin} says tiktoken but names no encoding. Name one with --tokenizer, such as gpt2.", ANOTHER_TOKENIZER
        )
    vocabulary = encodings.from_name(name)
    vocabulary.origin = f"{origin} ({name})"
    return vocabulary


def _tables(meta: dict[Any, Any], origin: str) -> tuple[dict[str, int], dict[int, str]]:
    stoi, itos = _plain(meta.get("stoi")), _plain(meta.get("itos"))
    if isinstance(itos, list):
        itos = dict(enumerate(itos))
    if not isinstance(stoi, dict) or not isinstance(itos, dict):
        raise KvportError(
            f"{origin} has no 'stoi' and 'itos' tables. Name the tokenizer with --tokenizer.", ANOTHER_TOKENIZER
        )
    if not all(isinstance(symbol, str | int) for symbol in [*stoi, *itos.values()]):
        raise KvportError(
            f"The symbols in {origin} are not text. Name the tokenizer with --tokenizer.", ANOTHER_TOKENIZER
        )
    return {str(symbol): n for symbol, n in stoi.items()}, {n: str(symbol) for n, symbol in itos.items()}
