"""Finds the stored tokenizer that gives the same ids as a user's own `encode`, by comparing the two on sample text.

A user's `encode` often wraps a plainer tokenizer. It may tidy white space, lower the case, add a number to each id, and
put start tokens before the text and end tokens after it. The stored form does so too, but a prompt gets no end token.
"""

import base64
import json
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import tiktoken
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from kvport_models.results import Vocabulary
from kvport_models.tokenizers import merges
from kvport_models.tokenizers.candidates import byte_tokenizer, is_special
from kvport_models.tokenizers.huggingface import PROBES
from kvport_models.tokenizers.serialized import serialized

Encode = Callable[[str], list[int] | None]
"""Returns None for a text that it cannot encode."""

_PROSE = (
    "The tide is in, THE TIDE is out; it's 1,024 feet (we'll say) at 10:45.\n\n  They've gone--\"haven't\" they?",
    "First line\nsecond line\r\n\tdef f(x_1):   return x**2  # OK!!!\n",
)
_MADE_TEXTS, _TOKENS_A_TEXT, _MOST_ADDED = 48, 24, 4
_ENOUGH_TEXTS = 8
_SPACE = r"[\s\x1c-\x1f]"
"""What Python's `strip` and `split` take for white space."""


@dataclass(frozen=True)
class _Wrapping:
    """What an `encode` does to the ids of the tokenizer inside it."""

    prefix: tuple[int, ...] = ()
    offset: int = 0
    suffix: tuple[int, ...] = ()

    def applied(self, ids: list[int]) -> list[int]:
        return [*self.prefix, *(number + self.offset for number in ids), *self.suffix]


def first_match(candidates: Iterable[Vocabulary], encode: Encode, name: str) -> Vocabulary | None:
    """Return the first candidate that can be made to agree with `encode` on every sample, changed so that it does."""
    encode = cache(encode)
    tidying = _tidying(encode)
    for candidate in candidates:
        for variant in _variants(candidate, tidying, _lowers_case(encode)):
            if variant and (found := _matched(variant, encode, name)):
                return found
    return None


def _variants(candidate: Vocabulary, tidying: list[Any], lowers_case: bool) -> Iterator[Vocabulary | None]:
    """Yield the candidate with and without normalization, the plainest first."""
    for steps in ([], tidying) if tidying else ([],):
        yield (variant := _tidied(candidate, steps) if steps else candidate)
        if lowers_case:
            yield _in_lower_case(variant)


def _matched(candidate: Vocabulary, encode: Encode, name: str) -> Vocabulary | None:
    ours, piece = _reader(candidate.spec)
    texts = _samples(piece, candidate.size or 0)
    wrappings: list[_Wrapping] | None = None
    compared = highest = 0
    for text in texts:
        expected = encode(text)
        if expected is not None and (ids := ours(text)) is None:  # The stored form will refuse this text aloud.
            highest = max([highest, *expected])
        elif expected is not None and ids is not None:
            wrappings = _wrappings(ids, expected) if wrappings is None else wrappings
            wrappings = [wrapping for wrapping in wrappings if wrapping.applied(ids) == expected]
            compared += 1
            if not wrappings:
                return None
    if not wrappings or compared < _ENOUGH_TEXTS or not (found := _wrapped(candidate, wrapping := wrappings[0])):
        return None
    if highest >= (found.size or 0) + _MOST_ADDED:  # It covers only a part of the user's vocabulary.
        return None
    if found is not candidate:
        stored, as_prompt = _reader(found.spec)[0], replace(wrapping, suffix=())
        if any((ids := ours(text)) is not None and stored(text) != as_prompt.applied(ids) for text in texts):
            return None
    origin = f"{found.origin}, which gives the ids of `{name}` on {compared} sample texts"
    return replace(found, origin=origin, eos_ids=found.eos_ids or list(wrapping.suffix[-1:]))


def _wrappings(ids: list[int], expected: list[int]) -> list[_Wrapping]:
    """Return every way in which `expected` could be `ids` with tokens around them, and a number added."""
    added = len(expected) - len(ids)
    starts = range(added + 1) if ids and added <= _MOST_ADDED else ()
    found = [_Wrapping((*expected[:n],), expected[n] - ids[0], (*expected[n + len(ids) :],)) for n in starts]
    return [wrapping for wrapping in found if wrapping.offset >= 0]


def _samples(piece: Callable[[list[int]], str], size: int) -> list[str]:
    """Return fixed texts, and texts made of the vocabulary's own tokens, which reach its rare merges."""
    order = random.Random(0).sample(range(size), min(size, _MADE_TEXTS * _TOKENS_A_TEXT))
    again = random.Random(1)
    order += (again.randrange(size) for _ in range(_MADE_TEXTS * _TOKENS_A_TEXT - len(order)))
    made = [piece(order[start::_MADE_TEXTS]).replace("\ufffd", "") for start in range(_MADE_TEXTS)]
    made += [text[:6] for text in made[: _ENOUGH_TEXTS * 2]]  # For an `encode` that cuts longer ones.
    return [text for text in dict.fromkeys([*_PROSE, *PROBES, *made]) if text.strip()]


def _reader(spec: dict[str, Any]) -> tuple[Encode, Callable[[list[int]], str]]:
    """Return a function that encodes as the runtime will, and one that decodes without the special tokens."""
    if spec["kind"] == "characters":
        pieces = spec["pieces"]
        ids = {piece: number for number, piece in enumerate(pieces)} | spec.get("aliases", {})

        def encode_characters(text: str) -> list[int] | None:
            found = [ids.get(character, spec.get("unknown_id")) for character in text]
            return None if None in found else [*spec.get("prefix_ids", ()), *found]

        return encode_characters, lambda numbers: "".join(pieces[n] for n in numbers if not is_special(pieces[n]))
    if spec["kind"] == "tiktoken":
        ranks = _ranks(spec)
        tokens = {number: token for token, number in ranks.items()}
        encoding = tiktoken.Encoding("own", pat_str=spec["pattern"], mergeable_ranks=ranks, special_tokens={})
        return encoding.encode_ordinary, lambda ids: b"".join(tokens.get(n, b"") for n in ids).decode(errors="ignore")
    tokenizer = _in_library(spec)
    silent = set(spec.get("silent_ids", ()))

    def encode(text: str) -> list[int] | None:
        try:
            return list(tokenizer.encode(text).ids)
        except Exception:  # The library raises the base class, for a word that has no id.
            return None

    return encode, lambda ids: tokenizer.decode([number for number in ids if number not in silent])


def _ranks(spec: dict[str, Any]) -> dict[bytes, int]:
    return {base64.b64decode(token): rank for rank, token in enumerate(spec["tokens"].split(" ")) if token}


def _in_library(spec: dict[str, Any]) -> Tokenizer:
    """Return the same tokenizer in the `tokenizers` library. A table of characters loses its aliases and its prefix."""
    if spec["kind"] == "characters":
        pieces, unknown = spec["pieces"], spec.get("unknown_id")
        ids = {piece: number for number, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.WordLevel(ids, "<unk>" if unknown is None else pieces[unknown]))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
        return tokenizer
    if spec["kind"] == "bytes":
        return byte_tokenizer()
    if spec["kind"] == "tiktoken":
        pairs = replace(merges.bpe_from_ranks(_ranks(spec)), special=spec["special_tokens"])
        # In the library's regular expressions, "}+" is not possessive, and "$" matches at each line's end.
        pattern = spec["pattern"].replace("}+", "}").replace("$|", r"\z|")
        return pairs.tokenizer(pattern, ignore_merges=True)
    return Tokenizer.from_str(spec["json"])


def _tidying(encode: Encode) -> list[Any]:
    """Return the normalizers that do to white space what `encode` does: strip it at the ends, and shorten its runs."""

    def ignores(untidy: str) -> bool:
        return any(encode(f"{c} {c}") and encode(f"{c} {c}") == encode(untidy.replace("a", c)) for c in "aeA1")

    rules = [(" a a ", rf"\A{_SPACE}+|(?<!{_SPACE}){_SPACE}+\z", ""), ("a  a", f"{_SPACE}+", " ")]
    return [normalizers.Replace(Regex(pattern), new) for untidy, pattern, new in rules if ignores(untidy)]


def _tidied(vocabulary: Vocabulary, tidying: list[Any]) -> Vocabulary:
    tokenizer = _in_library(vocabulary.spec)
    tokenizer.normalizer = normalizers.Sequence([*tidying, *filter(None, [tokenizer.normalizer])])
    spec = _spec(tokenizer, vocabulary.spec.get("silent_ids", []))
    return replace(vocabulary, spec=spec, origin=f"{vocabulary.origin}, with white space tidied")


def _lowers_case(encode: Encode) -> bool:
    return any(encode(text) is not None and encode(text) == encode(text.upper()) for text in ("the", "a", "e"))


def _in_lower_case(vocabulary: Vocabulary) -> Vocabulary | None:
    spec = vocabulary.spec
    if spec["kind"] == "characters":
        letters = {piece.upper(): n for n, piece in enumerate(spec["pieces"]) if piece.islower()}
        aliases = {letter: number for letter, number in letters.items() if len(letter) == 1}
        return replace(vocabulary, spec={**spec, "aliases": spec.get("aliases", {}) | aliases})
    tokenizer = _in_library(spec)
    tokenizer.normalizer = normalizers.Sequence([*filter(None, [tokenizer.normalizer]), normalizers.Lowercase()])
    return replace(
        vocabulary, spec=_spec(tokenizer, spec.get("silent_ids", [])), origin=f"{vocabulary.origin}, in lower case"
    )


def _wrapped(vocabulary: Vocabulary, wrapping: _Wrapping) -> Vocabulary | None:
    """Return the vocabulary with the wrapping's offset and prefix built in. None if its kind cannot hold them."""
    prefix, offset, spec = list(wrapping.prefix), wrapping.offset, vocabulary.spec
    if not prefix and not offset:
        return vocabulary
    size = max([(vocabulary.size or 0) + offset, *(number + 1 for number in prefix)])

    def moved(ids: Iterable[int]) -> list[int]:
        return [number + offset for number in ids]

    added = [*range(offset), *range((vocabulary.size or 0) + offset, size)]
    silent = [*added, *moved(spec.get("silent_ids", ()))]
    if spec["kind"] == "characters":
        pieces = [*[""] * offset, *spec["pieces"], *[""] * (len(added) - offset)]
        spec = {
            **spec,
            "pieces": pieces,
            "silent_ids": silent,
            "prefix_ids": prefix + moved(spec.get("prefix_ids", ())),
        }
        spec["aliases"] = {symbol: number + offset for symbol, number in spec.get("aliases", {}).items()}
        spec["unknown_id"] = None if spec.get("unknown_id") is None else spec["unknown_id"] + offset
    elif tokenizer := _renumbered(_in_library(spec), prefix, offset, added):
        spec = _spec(tokenizer, silent)
    else:
        return None
    changes = [f"{offset} added to each id"] if offset else []
    changes += [f"{', '.join(map(str, prefix))} put first"] if prefix else []
    start_ids, origin = prefix or moved(vocabulary.start_ids), f"{vocabulary.origin}, with {' and '.join(changes)}"
    return replace(
        vocabulary, spec=spec, size=size, origin=origin, start_ids=start_ids, eos_ids=moved(vocabulary.eos_ids)
    )


def _renumbered(tokenizer: Tokenizer, prefix: list[int], offset: int, added: list[int]) -> Tokenizer | None:
    """Add `offset` to every id, give the ids `added` names, and put `prefix` before what the tokenizer puts first."""
    first = prefix + [number + offset for number in tokenizer.encode("").ids]
    record = json.loads(tokenizer.to_str())
    model, names = record["model"], {number: f"<|unused {number}|>" for number in added}
    if isinstance(model["vocab"], dict):
        model["vocab"] = {token: number + offset for token, number in tokenizer.get_vocab().items()}
        model["vocab"] |= {name: number for number, name in names.items()}
    else:  # Unigram lists its tokens in order, each with a score.
        lowest = min(score for _, score in model["vocab"])
        rows = [[name, lowest] for name in names.values()]
        model["vocab"] = [*rows[:offset], *model["vocab"], *rows[offset:]]
        model["unk_id"] = None if model["unk_id"] is None else model["unk_id"] + offset
    for token in record["added_tokens"]:
        token["id"] += offset
    result = Tokenizer.from_str(json.dumps(record | {"post_processor": None}))
    if first:
        start = {"id": "start", "ids": first, "tokens": [result.id_to_token(number) for number in first]}
        if None in start["tokens"]:
            return None
        result.post_processor = processors.TemplateProcessing("start $A", special_tokens=[start])
    return result


def _spec(tokenizer: Tokenizer, silent_ids: list[int]) -> dict[str, Any]:
    return {"kind": "tokenizers", "json": serialized(tokenizer), "silent_ids": silent_ids}
