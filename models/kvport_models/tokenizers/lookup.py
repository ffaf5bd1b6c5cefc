"""Sends a name, a path or an object to the reader of its kind of tokenizer."""

import codecs
import json
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

import tiktoken
import tokenizers
from tokenizers.implementations import BaseTokenizer

from kvport_common.errors import ANOTHER_TOKENIZER, KvportError, Remedy
from kvport_common.signatures import HEAD_BYTES, FileType, identify
from kvport_models.results import Vocabulary
from kvport_models.tokenizers import characters, encodings, huggingface, merges, meta, plain, sentence_pieces

MAX_FILE_BYTES = 128 << 20

FILE_PATTERNS = (
    "meta.pkl",
    "bpe_tokenizer_32000.json",
    "tokenizer_v3.json",
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "*.model",
)
_FILE_SUFFIXES = (".json", ".pkl", ".pickle", ".model", ".txt", ".bpe", ".merges", ".py")
CHOICES = (
    "Give --tokenizer a tokenizer.json, a meta.pkl, a SentencePiece .model, a file of merges, a folder that holds one, "
    "your own as FILE.py:Name, a hub name, a tiktoken encoding, 'bytes' or 'none'."
)


def names_code(source: object) -> bool:
    """Return whether this value of --tokenizer has the form FILE.py:Name or package.module:Name."""
    is_reference = isinstance(source, str) and re.fullmatch(r"(.+\.py|[\w.]{2,}):[\w.]+", source)
    return bool(is_reference) and not os.path.exists(str(source))


def is_library_object(value: object) -> bool:
    """Return whether this is a tokenizer of tiktoken, tokenizers, transformers or SentencePiece."""
    kinds = {kind.__name__ for kind in type(value).__mro__}
    is_known = issubclass(type(value), tiktoken.Encoding | tokenizers.Tokenizer | BaseTokenizer)
    return is_known or not kinds.isdisjoint({"PreTrainedTokenizerBase", "SentencePieceProcessor"})


def resolve(source: object) -> Vocabulary:
    """Read whatever --tokenizer takes, a transformers, tokenizers, tiktoken or SentencePiece object, or a `stoi`."""
    if isinstance(source, Vocabulary):
        return source
    if isinstance(source, str):
        return _from_name(source)
    if isinstance(source, os.PathLike):
        return _from_path(Path(source))
    if isinstance(source, tiktoken.Encoding):
        return encodings.from_encoding(source)
    if isinstance(source, tokenizers.Tokenizer | BaseTokenizer):
        return huggingface.from_json(source.to_str(), "a tokenizers object")
    if hasattr(source, "serialized_model_proto"):
        return sentence_pieces.from_model(source.serialized_model_proto(), "a SentencePiece object")
    if (ids := plain.ids_in(source)) is not None:
        return plain.from_ids(ids, "a table of symbols")
    if hasattr(source, "special_tokens_map"):
        return huggingface.from_transformers(source, f"a {type(source).__name__}")
    raise KvportError(f"A {type(source).__name__} is not a tokenizer that kvport knows. {CHOICES}", ANOTHER_TOKENIZER)


def find(folders: Sequence[Path]) -> Vocabulary | None:
    """Return the tokenizer of the first folder that has one."""
    for folder in folders:
        if _is_transformers_folder(folder):
            return huggingface.from_pretrained(str(folder))
        for pattern in FILE_PATTERNS:
            paths = sorted(
                path for path in folder.glob("*") if fnmatchcase(path.name.lower(), pattern) and path.is_file()
            )
            if len(paths) > 1:
                names = ", ".join(path.name for path in paths)
                raise KvportError(
                    f"{folder} holds several tokenizers ({names}). Choose one with --tokenizer.",
                    Remedy(tokenizer=paths[0]),
                )
            if paths:
                return _from_file(paths[0])
    return None


def _is_transformers_folder(folder: Path) -> bool:
    def has(*names: str) -> bool:
        return any((folder / name).is_file() for name in names)

    if has("tokenizer.json") and find_spec("transformers") is None:
        return False  # That file is then read by itself.
    return has("tokenizer_config.json") or (has("config.json") and has("vocab.json") and has("merges.txt"))


def _from_name(name: str) -> Vocabulary:
    if name == "none":
        return Vocabulary({"kind": "none"}, None, "none (token ids in and out)")
    if name == "bytes":
        return Vocabulary({"kind": "bytes"}, 256, "bytes (UTF-8)")
    if name in tiktoken.list_encoding_names():
        return encodings.from_name(name)
    if not os.path.exists(name) and _looks_like_hub_name(name):
        return huggingface.from_pretrained(name)
    return _from_path(Path(name))


def _looks_like_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)) and not name.lower().endswith(_FILE_SUFFIXES)


def _from_path(path: Path) -> Vocabulary:
    if os.path.isfile(path):
        return _from_file(path)
    if not os.path.isdir(path):
        raise KvportError(f"There is no tokenizer at {path}. {CHOICES}", ANOTHER_TOKENIZER)
    if found := find([path]):
        return found
    raise KvportError(f"The folder {path} holds no tokenizer file. {CHOICES}", ANOTHER_TOKENIZER)


def _from_file(path: Path) -> Vocabulary:
    data = _read(path)
    suffix = path.suffix.lower()
    if suffix == ".json":
        return _from_json(data, path)
    if suffix in (".pkl", ".pickle"):
        return meta.from_pickle(data, path)
    if suffix in (".txt", ".bpe", ".merges") or data.removeprefix(codecs.BOM_UTF8).startswith(b"minbpe"):
        return merges.from_text(data.decode("utf-8-sig", errors="replace"), path)
    if suffix == ".model":
        return sentence_pieces.from_model(data, str(path))
    if suffix == ".py":
        raise KvportError(f"Say which tokenizer in {path} to use: {path}:Name.", Remedy(tokenizer=f"{path}:NAME"))
    raise KvportError(f"{path} is not named like a tokenizer file. {CHOICES}", ANOTHER_TOKENIZER)


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise KvportError(
                f"{path} is over {MAX_FILE_BYTES >> 20} MB, the limit for a tokenizer. Is it another file?",
                ANOTHER_TOKENIZER,
            )
        data = path.read_bytes()
    except OSError as error:
        raise KvportError(f"Cannot read {path}: {error.strerror}.") from error
    if not data:
        raise KvportError(f"{path} is empty. Copy or download it again.")
    if identify(data[:HEAD_BYTES]) is FileType.LFS_POINTER:
        raise KvportError(f"{path} is a Git LFS pointer, not the tokenizer itself. Run `git lfs pull`.")
    return data


def _from_json(data: bytes, path: Path) -> Vocabulary:
    try:
        text = data.decode("utf-8-sig")
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise KvportError(f"{path} is not valid UTF-8 JSON ({error}). Copy or download it again.") from error
    keys = content if isinstance(content, dict) else {}
    if isinstance(keys.get("merges"), list | dict) or merges.is_bare(content):
        return merges.from_record(content, path)
    table = keys.get("char_to_id")
    if isinstance(table, dict) and (len(table) < 2 or all(code.isdecimal() for code in table)):
        return characters.from_code_point_table(content["char_to_id"], str(path))
    if "chars" in keys and not isinstance(keys["chars"], int):
        return characters.from_list(content["chars"], str(path))
    if (ids := plain.ids_in(content)) is not None:
        return plain.from_ids(ids, str(path))
    if "model" not in keys:
        raise KvportError(
            f"{path} is JSON, but no tokenizer, and no list or mapping of symbols. {CHOICES}", ANOTHER_TOKENIZER
        )
    if path.name == "tokenizer.json" and _is_transformers_folder(path.parent):
        return huggingface.from_pretrained(str(path.parent))
    return huggingface.from_json(text, str(path))
