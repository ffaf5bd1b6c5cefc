"""Chooses the tokenizer of a model that a script built, from what the script held when it was stopped."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

from tokenizers import Tokenizer, processors
from torch import nn

from kvport_common.errors import ANOTHER_TOKENIZER, KvportError
from kvport_models import tokenizers
from kvport_models.results import Vocabulary
from kvport_models.tokenizers import plain
from kvport_models.tokenizers.choosing import GPT2_SIZES
from kvport_models.tokenizers.matching import Encode
from kvport_models.user_code.custom_tokenizer import (
    as_encode,
    encodable_text,
    library_tokenizers,
    reproduce,
    variables_of_function,
)
from kvport_models.user_code.evidence.variables import Variables
from kvport_models.user_code.running import guarded
from kvport_models.user_code.running.process import is_users

_NAMED_LIKE_SYMBOLS = re.compile(r"(?i)char|vocab|itos|i(d|dx|x)?_?(2|to)_?|alphabet|symbols|letters|^tokens$")
_NAMED_LIKE_ENCODE = re.compile(
    r"(?i)(\w+_)?(encode|tokeni[sz]e)(_(text|str|string|context))?|(text|str|string)_?(to|2)_?(token_)?(ids|tokens)"
)
_START_TOKEN = re.compile(r"(?i)<(s|[bs]os|start)>|\[[bs]os\]")

Finder = Callable[[], Vocabulary | None]


def script_tokenizer(
    variables: Variables, stored: Variables, first_ids: list[int], width: int, elsewhere: Finder
) -> Vocabulary | None:
    """Choose the tokenizer of a model with `width` logits, whose script's sequences began with `first_ids`.

    Where the script has an `encode` of its own, the result gives its ids, or the export is refused. `elsewhere` looks
    for a tokenizer outside the script, such as beside the checkpoint. A table that is `stored` in it comes first.
    """
    if table := _stored_instead(variables, stored, width):
        return _with_start_token(table, first_ids)
    held = _held_tokenizer(variables, width)
    if functions := dict(_encode_functions(variables)):
        known = [*filter(None, [held]), *library_tokenizers(variables)]
        with suppress(KvportError):
            known += filter(None, [] if known else [_outside_the_script(width, elsewhere)])
        with guarded(["encode"]):
            if name_and_encode := _outermost_encode(functions, width, first_ids):
                name, encode = name_and_encode
                values = [*variables_of_function(functions[name]), *variables]
                fitting = [(key, value) for key, value in values if not _is_longer(value, 2 * width)]
                held = reproduce(encode, name, functions[name], fitting, known, width)
    return _with_start_token(held, first_ids) if held else _outside_the_script(width, elsewhere)


def _stored_instead(variables: Variables, stored: Variables, width: int) -> Vocabulary | None:
    """Return the table of symbols that a checkpoint has `stored`, if the script has made itself another this time.

    A script does so when it reads other text than in training, or numbers its symbols in the order of a `set`.
    """
    made = [ids for name, value in variables if (ids := _table(name, value, width))]
    kept = [(name, ids) for name, value in stored if (ids := _table(name, value, width))]
    kept = [(name, ids) for name, ids in kept if any(len(ids) == len(other) for other in made)]
    if not kept or any(ids in made for _, ids in kept):
        return None
    name, ids = kept[0]
    found = plain.from_ids(ids, f"the checkpoint's `{name}`, a table of symbols that differs from the script's")
    if found.spec["kind"] != "characters" and any(_encode_functions(variables)):
        raise KvportError(
            f"The checkpoint's `{name}` gives tokens other ids than the script does. Give the tokenizer of the "
            "training run with --tokenizer, or use --tokenizer none for token ids.",
            ANOTHER_TOKENIZER,
        )
    return found


def _outside_the_script(width: int, elsewhere: Finder) -> Vocabulary | None:
    if (found := elsewhere()) is None and width in GPT2_SIZES:
        return replace(tokenizers.resolve("gpt2"), origin=f"assumed to be GPT-2's, as the model has {width:,} symbols")
    return found


def _held_tokenizer(variables: Variables, width: int) -> Vocabulary | None:
    """Return the script's library tokenizer, or else its table of symbols, that is closest to `width` in size."""
    for candidates in (library_tokenizers(variables), _tables(variables, width)):
        if fitting := [found for found in candidates if width / 2 < (found.size or 0) <= width + width // 1000]:
            found = min(fitting, key=lambda vocabulary: abs((vocabulary.size or 0) - width))
            return replace(found, origin=f"the script's {found.origin}")
    return None


def _tables(variables: Variables, width: int) -> Iterator[Vocabulary]:
    for name, value in sorted(variables, key=lambda variable: not isinstance(variable[1], dict)):
        if ids := _table(name, value, width):
            with suppress(KvportError):
                yield plain.from_ids(ids, f"`{name}`, a table of symbols")


def _table(name: str, value: Any, width: int) -> dict[str, int] | None:
    """Read a variable as a table of symbols.

    A list or a string could be any text, so its name and size must fit too.
    """
    if type(value) in (list, tuple, str):
        is_symbols = len(value) == width and _NAMED_LIKE_SYMBOLS.search(name.rpartition(".")[2])
        ids = plain.ids_in(list(value)) if is_symbols else None
        return ids if ids and len(ids) == width else None
    # A subclass of dict may do anything when it is asked for a key.
    fits = isinstance(value, dict) and width / 2 < dict.__len__(value) <= width
    if not fits or (ids := plain.ids_in(dict(dict.items(value)))) is None:
        return None
    return ids if len(set(ids.values())) == len(ids) and 0 <= min(ids.values()) <= max(ids.values()) < width else None


def _is_longer(value: Any, most: int) -> bool:
    return type(value) in (list, tuple, dict) and len(value) > most


def _encode_functions(variables: Variables) -> Iterator[tuple[str, Any]]:
    """Yield the user's functions, and methods of their objects, whose names say that they encode text."""
    for name, value in variables:
        if isinstance(value, FunctionType):
            if _NAMED_LIKE_ENCODE.fullmatch(name.rpartition(".")[2]) and is_users(value.__code__.co_filename):
                yield name, value
        elif not isinstance(value, type | nn.Module):
            for key, member in (entry for kind in type(value).__mro__[::-1] for entry in _own_encoders(kind)):
                yield f"{name}.{key}", member.__get__(value)


@lru_cache(maxsize=1024)
def _own_encoders(kind: type) -> list[tuple[str, FunctionType]]:
    members = [(key, member) for key, member in vars(kind).items() if isinstance(member, FunctionType)]
    return [
        (key, one) for key, one in members if _NAMED_LIKE_ENCODE.fullmatch(key) and is_users(one.__code__.co_filename)
    ]


def _outermost_encode(functions: dict[str, Any], width: int, first_ids: list[int]) -> tuple[str, Encode] | None:
    """Return the nearest function that gives ids for this model, and that no other such function calls."""
    encoders: dict[str, Encode] = {}
    inner: set[CodeType] = set()
    for name, function in functions.items():
        encode = as_encode(function, width=width)
        if encode and (text := encodable_text(encode)):
            if set(first_ids) != set((encode(text) or [])[:1]):  # The script's call shows no start token.
                encode = as_encode(function, width=width, with_start=False) or encode
            encoders[name] = encode
            inner |= _called_by(partial(encode, text)) - {function.__code__}
    outer = [(name, encode) for name, encode in encoders.items() if functions[name].__code__ not in inner]
    return next(iter(outer), None)


def _called_by(run: Callable[[], object]) -> set[CodeType]:
    """Return the code of every Python function that `run` calls, at any depth."""
    called: set[CodeType] = set()
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, _: called.add(frame.f_code) if event == "call" else None)
    try:
        run()
    finally:
        sys.setprofile(before)
    return called


def _with_start_token(vocabulary: Vocabulary, first_ids: list[int]) -> Vocabulary:
    """Add the start token that the script's call shows, where the tokenizer itself does not add it."""
    if vocabulary.special_tokens or len(set(first_ids)) != 1:  # transformers' tokenizers know whether to add one.
        return vocabulary
    start = first_ids[:1]
    if vocabulary.spec["kind"] != "tokenizers" or start[0] in vocabulary.eos_ids:
        return vocabulary
    tokenizer = Tokenizer.from_str(vocabulary.spec["json"])
    name = tokenizer.id_to_token(start[0]) or ""
    if not (start == vocabulary.start_ids or _START_TOKEN.fullmatch(name)) or tokenizer.encode("").ids:
        return vocabulary
    tokenizer.post_processor = processors.TemplateProcessing(f"{name} $A", special_tokens=[(name, start[0])])
    origin = f"{vocabulary.origin}, with {name} first as in the script's call"
    return replace(vocabulary, spec={**vocabulary.spec, "json": tokenizer.to_str()}, origin=origin, start_ids=start)
