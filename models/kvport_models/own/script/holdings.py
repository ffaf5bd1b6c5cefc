"""The values that a stopped script holds, and the tokenizer among them."""

import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

import tiktoken
from tokenizers import Tokenizer, processors
from torch import Tensor

from kvport_models import tokenizers
from kvport_models.errors import LoadError
from kvport_models.loaded import Vocabulary
from kvport_models.own.running.process import is_users
from kvport_models.tokenizers import plain

Holdings = list[tuple[str, Any]]
"""Each value under its name, such as `dataset.stoi`. The nearest to the forward pass come first."""

_DEPTH, _MOST, _SMALL_MAPPING = 4, 50_000, 256
_NOT_THE_SCRIPTS = {"torch", "transformers", "kvport", "kvport_models", "kvport_exporter", *sys.stdlib_module_names}
_NAMED_LIKE_SYMBOLS = re.compile(r"(?i)char|vocab|itos|i(d|dx|x)?_?(2|to)_?|alphabet|symbols|letters")


def holdings_of(frames: list[FrameType]) -> Holdings:
    """The variables of the script's frames, and what they hold, breadth first."""
    own = [frame for frame in frames if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_SCRIPTS]
    scopes = [*(frame.f_locals for frame in own), *(frame.f_globals for frame in own)]
    queue = deque((name, value, 1) for scope in scopes for name, value in list(scope.items()))
    found: Holdings = []
    seen = set()
    while queue and len(found) < _MOST:
        name, value, depth = queue.popleft()
        if name.rpartition(".")[2].startswith("__") or (id(value) in seen and type(value) is not int):
            continue
        seen.add(id(value))
        found.append((name, value))
        if depth < _DEPTH and not _is_tokenizer(value):
            queue.extend((f"{name}.{key}", inner, depth + 1) for key, inner in _parts(value))
    return found


def find_tokenizer(holdings: Holdings, width: int) -> Vocabulary | None:
    """A tokenizer object that fits a model of `width` logits; else a table of symbols; the closest in size."""
    mappings_first = sorted(holdings, key=lambda holding: not isinstance(holding[1], dict))
    tables = [(name, ids) for name, value in mappings_first if (ids := _table(name, value, width))]
    objects = [(name, value) for name, value in holdings if _is_tokenizer(value)]
    for candidates in (objects, tables):
        fitting = []
        for name, value in candidates:
            with suppress(LoadError):
                found = tokenizers.resolve(value)
                if width / 2 < (found.size or 0) <= width + width // 1000:
                    fitting.append(replace(found, origin=f"the script's `{name}`, {found.origin}"))
        if fitting:
            return min(fitting, key=lambda vocabulary: abs((vocabulary.size or 0) - width))
    return None


def with_start_token(vocabulary: Vocabulary, first_ids: list[int]) -> Vocabulary:
    """A script's own `encode` may put a start token first, where the tokenizer inside it does not."""
    start = vocabulary.start_ids
    if vocabulary.spec["kind"] != "tokenizers" or set(first_ids) != set(start) or set(start) <= set(vocabulary.eos_ids):
        return vocabulary
    tokenizer = Tokenizer.from_str(vocabulary.spec["json"])
    if tokenizer.encode("").ids:
        return vocabulary
    name = tokenizer.id_to_token(start[0])
    tokenizer.post_processor = processors.TemplateProcessing(f"{name} $A", special_tokens=[(name, start[0])])
    origin = f"{vocabulary.origin}, with {name} first as in the script's call"
    return replace(vocabulary, spec={**vocabulary.spec, "json": tokenizer.to_str()}, origin=origin)


def _is_tokenizer(value: Any) -> bool:
    kinds = {kind.__name__ for kind in type(value).__mro__}
    is_known = isinstance(value, tiktoken.Encoding | Tokenizer)
    return is_known or not kinds.isdisjoint({"PreTrainedTokenizerBase", "SentencePieceProcessor"})


def _table(name: str, value: Any, width: int) -> dict[str, int] | None:
    """A list or a string could be any text, so its name and its exact size must speak for it too."""
    if type(value) in (list, tuple, str):
        is_symbols = len(value) == width and _NAMED_LIKE_SYMBOLS.search(name.rpartition(".")[2])
        ids = plain.ids_in(list(value)) if is_symbols else None
        return ids if ids and len(ids) == width else None
    # A subclass of dict may do anything when it is asked for a key.
    fits = isinstance(value, dict) and width / 2 < dict.__len__(value) <= width
    if not fits or (ids := plain.ids_in(dict(dict.items(value)))) is None:
        return None
    return ids if len(set(ids.values())) == len(ids) and 0 <= min(ids.values()) <= max(ids.values()) < width else None


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Read without calling anything: a property may download, or compute."""
    if isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # Not yet assigned.
                yield name, cell.cell_contents
        return
    if isinstance(value, Tensor) or (isinstance(value, ModuleType) and not is_users(vars(value).get("__file__"))):
        return
    if isinstance(value, type) and not is_users(getattr(sys.modules.get(value.__module__), "__file__", None)):
        return
    parts: Mapping[Any, Any] = {}
    with suppress(AttributeError):
        parts = (
            dict(islice(dict.items(value), _SMALL_MAPPING + 1))
            if isinstance(value, dict)
            else object.__getattribute__(value, "__dict__")
        )
    if len(parts) <= _SMALL_MAPPING:
        yield from ((key, inner) for key, inner in list(parts.items()) if isinstance(key, str))
