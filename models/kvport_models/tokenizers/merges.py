"""Builds byte-pair encodings from a list of merges, in a user's variables or in a file."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from kvport_common.errors import KvportError, Remedy, explained
from kvport_models.results import Vocabulary
from kvport_models.tokenizers import huggingface
from kvport_models.tokenizers.characters import MAX_PIECES

GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
GPT4_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
_PATTERN_NAMES = {GPT2_PATTERN: "split as GPT-2 does", GPT4_PATTERN: "split as GPT-4 does", None: "not split"}
_MAX_TOKEN_LENGTH = 1 << 10
_NUMBERS = re.compile(r"ID ID(?: ID)?|ID(?:, ?|_)ID|\(ID, ?ID\)".replace("ID", "(?:0|[1-9][0-9]{0,8})"))

_VISIBLE_BYTES = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
_SPELLINGS = {byte: chr(256 + n) for n, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE_BYTES)))}
BYTE_NAMES = {byte: _SPELLINGS.get(byte, chr(byte)) for byte in range(256)}
"""The character that stands for each byte in a byte-level tokenizer.json."""

Pair = tuple[str, str]


@dataclass
class BytePairs:
    """A BPE's tokens and its merges, best first. A byte-level one has its tokens in `byte_level_form`."""

    ids: dict[str, int]
    merges: list[Pair]
    is_byte_level: bool
    special: dict[str, int] = field(default_factory=dict)

    def tokenizer(self, pattern: str | None, **options: Any) -> Tokenizer:
        """Build the tokenizer that applies the merges within each match of `pattern`, or else to the whole text."""
        tokenizer = Tokenizer(models.BPE(self.ids | self.special, self.merges, **options))
        steps = [regex_split(pattern)] if pattern else []
        if self.is_byte_level:
            steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.ByteLevel() if self.is_byte_level else decoders.Fuse()
        tokenizer.add_special_tokens(list(self.special))
        return tokenizer


def byte_level_form(token: bytes | str) -> str:
    """Spell bytes with one visible character each, as a byte-level tokenizer.json does. Text stays as it is."""
    return token if isinstance(token, str) else token.decode("latin-1").translate(_SPELLINGS)


def regex_split(pattern: str) -> pre_tokenizers.PreTokenizer:
    """Split a text as `re.findall(pattern, text)` does."""
    return pre_tokenizers.Split(Regex(pattern), "removed", invert=True)


def merge_list(value: Any) -> list[tuple[Any, Any, int | None]] | None:
    """Return each merge's two parts and its number, if one is stated, in order. None if `value` holds no merges.

    Takes `{(a, b): number}`, `[(a, b)]`, `[(a, b, number)]`, `[((a, b), number)]`, and "a b" in place of a pair.
    """
    if not isinstance(value, Mapping | list | tuple) or not value:
        return None
    merges = []
    for entry in value.items() if isinstance(value, Mapping) else value:
        has_inner = isinstance(value, Mapping) or (isinstance(entry, list | tuple) and _starts_with_pair(entry))
        first, *number = entry if has_inner else [entry]
        parts = _parts(first)
        if len(parts) not in (2, 3) or not all(type(part) in (int, str, bytes) for part in parts):
            return None
        merges.append((parts[0], parts[1], next((n for n in [*parts[2:], *number] if type(n) is int), None)))
    return sorted(merges, key=lambda merge: merge[2] or 0)


def _starts_with_pair(entry: Sequence[Any]) -> bool:
    return len(entry) == 2 and isinstance(entry[0], list | tuple)


def _parts(entry: Any) -> Sequence[Any]:
    if isinstance(entry, str):
        is_numbers = _NUMBERS.fullmatch(entry)
        return [int(number) for number in re.findall(r"\d+", entry)] if is_numbers else entry.split(" ", 3)
    return entry if isinstance(entry, list | tuple) else ()


def bpe_from_merges(merges: list[tuple[Any, Any, int | None]], table: Mapping[Any, int] | None) -> BytePairs | None:
    """Build the BPE of these merges on this table of tokens, or on the 256 bytes. None if they do not fit."""
    ids = {byte_level_form(token): number for token, number in (table or {}).items()} or {
        n: b for b, n in BYTE_NAMES.items()
    }
    is_byte_level = set(BYTE_NAMES.values()) <= ids.keys() or any(isinstance(token, bytes) for token in table or ())
    tokens = {number: token for token, number in ids.items()}
    by_ids = any(type(part) is int and part in tokens for part in merges[0][:2]) and not _joins(merges[0], ids)
    next_id, pairs = 256 if table is None else max(tokens) + 1, []
    for left, right, number in merges:
        pair = (tokens.get(left), tokens.get(right)) if by_ids else (_text(left), _text(right))
        if pair[0] not in ids or pair[1] not in ids or len(joined := f"{pair[0]}{pair[1]}") > _MAX_TOKEN_LENGTH:
            return None
        if by_ids:  # Its number is the new token's id, unless it counts the merges from 0.
            new = number if number is not None and merges[0][2] else ids.get(joined, next_id)
            tokens[new], next_id = joined, max(next_id, new + 1)
            ids.setdefault(joined, new)
        if joined not in ids or not 0 <= ids[joined] < MAX_PIECES:
            return None
        pairs.append((str(pair[0]), str(pair[1])))
    return BytePairs(ids, pairs, is_byte_level)


def _text(part: int | str | bytes) -> str:
    """Return a merge's part as text. A merge of two digits, such as "1 9", was read as two numbers."""
    return str(part) if isinstance(part, int) else byte_level_form(part)


def _joins(merge: tuple[Any, Any, int | None], ids: Mapping[str, int]) -> bool:
    return merge[2] is None and _text(merge[0]) + _text(merge[1]) in ids


def bpe_from_ranks(table: Mapping[Any, int]) -> BytePairs:
    """Build the BPE that joins any two neighbours which make a token, the lowest id first, as tiktoken does."""
    ids = {byte_level_form(token): number for token, number in table.items()}
    cuts = ((token[:cut], token[cut:]) for token in sorted(ids, key=ids.__getitem__) for cut in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    return BytePairs(ids, merges, any(isinstance(token, bytes) for token in table))


def from_text(text: str, path: Path) -> Vocabulary:
    """Read a file with one merge on each line: GPT-2's merges.txt beside its vocabulary, minbpe's, or pairs of ids."""
    lines = text.splitlines()
    content: dict[str, Any] = {}
    with explained(f"{path} is no file of merges"):
        if lines[0].startswith("minbpe"):
            end = 3 + int(lines[2])
            special = (line.rsplit(" ", 1) for line in lines[3:end])
            content = {"pattern": lines[1], "special_tokens": {name: int(number) for name, number in special}}
            lines = lines[end:]
        elif table := next(filter(Path.is_file, map(path.with_name, ("vocab.json", "encoder.json"))), None):
            content["vocab"] = json.loads(table.read_bytes())
    return from_record(
        {**content, "merges": [line for line in lines if line and not line.startswith("#version")]}, path
    )


def is_bare(content: Any) -> bool:
    """Return whether this is merges of ids and nothing else, and so no list of symbols."""
    merges = merge_list(content)
    return merges is not None and all(type(left) is int and type(right) is int for left, right, _ in merges)


def from_record(content: Any, path: Path) -> Vocabulary:
    """Read merges alone, or a dict of `merges` and, optionally, `vocab`, `pattern` and `special_tokens`."""
    record = content if isinstance(content, dict) and "merges" in content else {"merges": content}
    merges, table = merge_list(record["merges"]), token_table(record.get("vocab"))
    readings = (bpe_from_merges(merges, table) for table in (table, None)) if merges else ()
    pairs = next((reading for reading in readings if reading and reading.is_byte_level), None)
    if pairs is None:
        raise KvportError(
            f"{path} does not hold the merges of a byte-level BPE, as pairs of ids or beside a vocab.json. "
            "For any other BPE, name the code that applies it: --tokenizer FILE.py:Name.",
            Remedy(tokenizer="FILE.py:Name"),
        )
    marked = {token: number for token, number in pairs.ids.items() if re.fullmatch(r"<\|\w+\|>|</?s>", token)}
    with explained(f"{path} has a pattern or special tokens that cannot be used"):
        pairs.special = marked | dict(record.get("special_tokens") or {})
        if "pattern" in record:
            pattern, how = record["pattern"] or None, "split by the file's pattern"
        else:
            pattern = _evident_pattern(pairs, path, is_gpt2s_format=not is_bare(record["merges"]))
            how = f"{_PATTERN_NAMES[pattern]}, to judge by its tokens"
        return huggingface.from_json(pairs.tokenizer(pattern).to_str(), f"the merges in {path}, with text {how}")


def token_table(value: Any) -> dict[Any, int] | None:
    """Return each token's id, if `value` lists tokens as text or bytes, or maps them to ids, or ids to them."""
    if not isinstance(value, dict | list | tuple) or not 0 < len(value) <= MAX_PIECES:
        return None
    table: dict[Any, int] = {}
    for key, inner in dict.items(value) if isinstance(value, dict) else enumerate(value):
        token, number = (key, inner) if type(inner) is int else (inner, key)
        if type(token) not in (str, bytes) or not str(number).isdecimal() or int(number) >= MAX_PIECES:
            return None
        table[token] = int(number)
    return table if len(table) > len(value) / 2 and max(map(len, table)) <= _MAX_TOKEN_LENGTH else None


def _evident_pattern(pairs: BytePairs, path: Path, is_gpt2s_format: bool) -> str | None:
    """Return the usual split under which these merges could have been learned, or None if neither fits."""
    fitting = (pattern for pattern in (GPT2_PATTERN, GPT4_PATTERN) if _could_learn(pairs, pattern))
    first = next(fitting, None)
    if not is_gpt2s_format and (second := next(fitting, None)):
        texts = [f"1{text * 3}a {text}\n" for text in _merged_texts(pairs)]
        one, other = ([found.ids for found in pairs.tokenizer(way).encode_batch(texts)] for way in (first, second))
        if one != other:
            raise KvportError(
                f"{path} does not say how text is split before merging, and GPT-2's and GPT-4's ways both fit. "
                'Name your code with --tokenizer FILE.py:Name, or save {"merges": ..., "pattern": ...} as JSON.',
                Remedy(tokenizer="FILE.py:Name"),
            )
    return first


def _merged_texts(pairs: BytePairs) -> list[str]:
    """Return the text of each token that a merge makes, but for those that hold a part of a character."""
    texts = (decoders.ByteLevel().decode([left + right]) for left, right in pairs.merges)
    return [text for text in texts if "\ufffd" not in text]


def _could_learn(pairs: BytePairs, pattern: str) -> bool:
    """Return whether each token lies within one match of the pattern, as it must if training split by it."""
    split = regex_split(pattern).pre_tokenize_str
    endings = ("", "l", "e")  # "'l" and "'v" are the starts of "'ll" and "'ve".
    return all(any(len(split(text + end)) == 1 for end in endings) for text in _merged_texts(pairs))
