"""Turns a tokenizer that the user wrote into one that a file can store, with their own `encode` as the reference."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from types import CodeType
from typing import Any

from kvport_common.errors import KvportError, Remedy, explained
from kvport_models import tokenizers
from kvport_models.results import Vocabulary
from kvport_models.tokenizers.candidates import candidates
from kvport_models.tokenizers.characters import MAX_PIECES
from kvport_models.tokenizers.matching import Encode, first_match
from kvport_models.user_code.evidence.variables import Variables, variables_in
from kvport_models.user_code.running import guarded
from kvport_models.user_code.running.importing import import_defined

_START_SWITCH, _END_SWITCH = re.compile(r"(?i)bos|sos|start"), re.compile(r"(?i)eos|eot|end")
_PATTERN_SYNTAX = re.compile(r"\\[pswdSW]|\[.+\][+*]")
_MOST_PATTERNS = 6
_OTHER_CODE = Remedy(tokenizer="FILE.py:Name")


def read_tokenizer(source: object) -> Vocabulary:
    """Read whatever `--tokenizer` or `tokenizer=` takes, the user's own code included."""
    if tokenizers.names_code(source):
        with guarded([str(source)]):
            return replace(found := _from_object(_named_object(str(source))), origin=f"{source}, {found.origin}")
    return _from_object(source)


def _named_object(reference: str) -> object:
    """Import FILE.py:Name: a tokenizer, an `encode` function, or a callable that makes one with no arguments."""
    found = import_defined(reference, "--tokenizer")
    if not inspect.isclass(found) and (not inspect.isroutine(found) or _required(found)):
        return found
    way_out = "Name a function that takes no arguments, and returns the trained tokenizer."
    with explained(f"--tokenizer {reference} cannot be made", way_out, _OTHER_CODE):
        made = found()
    if getattr(made, "merges", None) in ({}, []):
        raise KvportError(f"--tokenizer {reference} makes a tokenizer that has no merges yet. {way_out}", _OTHER_CODE)
    return made


def _from_object(source: Any) -> Vocabulary:
    function = source if inspect.isroutine(source) else getattr(source, "encode", None)
    if isinstance(source, str) or tokenizers.is_library_object(source) or not callable(function):
        return tokenizers.resolve(source)
    name = getattr(function, "__qualname__", "encode")
    encode = as_encode(function)
    if encode is None:
        raise KvportError(
            f"`{name}` does not turn a text into token ids. It must take a str, and return whole numbers.", _OTHER_CODE
        )
    variables = variables_of_function(function)
    return reproduce(encode, name, function, variables, library_tokenizers(variables))


def reproduce(
    encode: Encode, name: str, function: Any, variables: Variables, known: Iterable[Vocabulary], width: int = 256
) -> Vocabulary:
    """Return the tokenizer that gives `encode`'s ids: one of those `known`, or one made of the code's variables."""

    def guesses() -> Iterator[Vocabulary]:
        yield from candidates(variables, _patterns(function, variables))
        yield tokenizers.code_points(width)

    if found := first_match(chain(known, guesses()), encode, name):
        return found
    raise KvportError(
        f"kvport can store no tokenizer that gives the same ids as your `{name}`. It tried the tables, merges and "
        "patterns that your code holds, with an offset and start tokens. Give --tokenizer an equivalent "
        "tokenizer.json, or use --tokenizer none for token ids.",
        Remedy(tokenizer="none"),
    )


def library_tokenizers(variables: Variables) -> Iterator[Vocabulary]:
    """Yield the tiktoken, tokenizers, transformers and SentencePiece objects among the values."""
    for name, value in variables:
        if tokenizers.is_library_object(value):
            with suppress(KvportError):
                found = tokenizers.resolve(value)
                yield replace(found, origin=f"`{name}`, {found.origin}")


def variables_of_function(function: Any) -> Variables:
    """Return what a function or method can reach: its object, its closure and its module's globals."""
    plain = inspect.unwrap(getattr(function, "__func__", function))
    scope = {"self": getattr(function, "__self__", None), getattr(plain, "__name__", "encode"): plain}
    return variables_in([scope, getattr(plain, "__globals__", {})])


def as_encode(function: Callable[..., Any], *, width: int | None = None, with_start: bool = True) -> Encode | None:
    """Adapt `function` to take a text and return a list of ids. Returns None if it does no such thing.

    Required switches such as `bos` and `eos` are set as for a prompt. Ids from `width` on are not the model's.
    """
    required = _required(function)
    if not required or not all(_START_SWITCH.search(name) or _END_SWITCH.search(name) for name in required[1:]):
        return None
    switches = {name: with_start and bool(_START_SWITCH.search(name)) for name in required[1:]}

    def encode(text: str) -> list[int] | None:
        try:
            ids = function(text, **switches)
            ids = getattr(ids, "ids", ids)
            ids = ids.reshape(-1).tolist() if hasattr(ids, "reshape") else list(ids)
        except Exception:  # The user's code may raise anything, as for a character that it lacks.
            return None
        return ids if all(type(number) is int and 0 <= number < (width or MAX_PIECES) for number in ids) else None

    text = encodable_text(encode)
    return None if text is None else _without_fixed_length(encode, text)


def encodable_text(encode: Encode) -> str | None:
    """Return a short text that `encode` takes, and which has other ids than the same text repeated."""
    texts = ("the ", "a ", *map(chr, range(32, 127)), *"的一是да")
    return next((text for text in texts if (ids := encode(text)) and encode(text * 3) not in (ids, None)), None)


def _without_fixed_length(encode: Encode, text: str) -> Encode:
    """Undo the padding of an `encode` that fits texts to one length, and leave out the texts that it cuts."""
    short, long, longer = (encode(text * count) or [] for count in (1, 1100, 2200))
    if not long or len(long) != len(longer):
        return encode
    padding = short[-1] if len(short) == len(long) else None

    def unpadded(text: str) -> list[int] | None:
        ids = encode(text)
        while ids and ids[-1] == padding:
            ids.pop()
        return None if ids is None or len(ids) == len(long) else ids

    return unpadded


def _required(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _patterns(function: Any, variables: Variables) -> list[str]:
    """Return the regular expressions that the code holds, compiled or as text, or spells out in a function."""
    owner = type(getattr(function, "__self__", None))
    functions = [function, *(member for kind in owner.__mro__ for member in vars(kind).values())]
    texts = [value.pattern if type(value).__name__ == "Pattern" else value for _, value in variables]
    texts += [
        text for one in functions if inspect.isroutine(one) for text in _constants(getattr(one, "__code__", None))
    ]
    likely = (text for text in texts if isinstance(text, str) and len(text) < 1000 and _PATTERN_SYNTAX.search(text))
    return list(dict.fromkeys(likely))[:_MOST_PATTERNS]


def _constants(code: object) -> Iterator[object]:
    for constant in code.co_consts if isinstance(code, CodeType) else ():
        yield from _constants(constant) if isinstance(constant, CodeType) else (constant,)
