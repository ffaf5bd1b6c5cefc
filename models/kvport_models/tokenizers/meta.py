"""The meta.pkl that nanoGPT's and ReaLLMASIC's data preparation writes."""

from typing import Any

from kvport_models.errors import LoadError
from kvport_models.loaded import Vocabulary
from kvport_models.tokenizers import characters, encodings
from kvport_models.tokenizers.plain_pickle import load_plain


def from_pickle(data: bytes, origin: str) -> Vocabulary:
    meta = load_plain(data, origin)
    if not isinstance(meta, dict):
        raise LoadError(f"{origin} holds no dict, so it is not a meta.pkl. Choose another file with --tokenizer.")
    if meta.get("tokenizer") == "tiktoken":
        return _tiktoken(meta.get("tiktoken_encoding"), origin)
    ids, pieces = _tables(meta, origin)
    if meta.get("tokenizer") != "sentencepiece":
        return characters.from_tables(ids, pieces, origin)
    if "▁" in ids:
        ids.setdefault(" ", ids["▁"])
    return characters.from_tables(ids, pieces, origin, space_marker="▁")


def _tiktoken(name: object, origin: str) -> Vocabulary:
    if not isinstance(name, str):
        raise LoadError(f"{origin} says tiktoken but names no encoding. Name one with --tokenizer, such as gpt2.")
    vocabulary = encodings.from_name(name)
    vocabulary.origin = f"{origin} ({name})"
    return vocabulary


def _tables(meta: dict[Any, Any], origin: str) -> tuple[dict[str, int], dict[int, str]]:
    stoi, itos = meta.get("stoi"), meta.get("itos")
    if isinstance(itos, list):
        itos = dict(enumerate(itos))
    if not isinstance(stoi, dict) or not isinstance(itos, dict):
        raise LoadError(f"{origin} has no 'stoi' and 'itos' tables. Name the tokenizer with --tokenizer.")
    if not all(isinstance(symbol, str | int) for symbol in [*stoi, *itos.values()]):
        raise LoadError(f"The symbols in {origin} are not text. Name the tokenizer with --tokenizer.")
    return {str(symbol): n for symbol, n in stoi.items()}, {n: str(symbol) for n, symbol in itos.items()}
