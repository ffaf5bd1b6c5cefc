"""Collects the variables of a stopped script, and the values inside them."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from kvport_models import tokenizers
from kvport_models.user_code.running.process import is_users

Variables = list[tuple[str, Any]]
"""Each value under its name, such as `dataset.stoi`. The nearest to the forward pass come first."""

_DEPTH, _MOST, _SMALL_MAPPING = 4, 50_000, 256
_NOT_THE_SCRIPTS = {
    "torch",
    "transformers",
    "kvport",
    "kvport_common",
    "kvport_models",
    "kvport_exporter",
    "kvport_cli",
    *sys.stdlib_module_names,
}


def variables_of_frames(frames: list[FrameType]) -> Variables:
    """Return the variables of the script's frames, and what they hold."""
    own = [frame for frame in frames if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_SCRIPTS]
    return variables_in([*(frame.f_locals for frame in own), *(frame.f_globals for frame in own)])


def variables_in(scopes: list[dict[str, Any]]) -> Variables:
    """Return the variables of these scopes, and what they hold, breadth first."""
    queue = deque((name, value, 1) for scope in scopes for name, value in list(scope.items()))
    found: Variables = []
    seen = set()
    while queue and len(found) < _MOST:
        name, value, depth = queue.popleft()
        if name.rpartition(".")[2].startswith("__") or (id(value) in seen and type(value) is not int):
            continue
        seen.add(id(value))
        found.append((name, value))
        if depth < _DEPTH and not tokenizers.is_library_object(value):
            queue.extend((f"{name}.{key}", inner, depth + 1) for key, inner in _parts(value))
    return found


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a value holds without calling anything, since a property may download or compute."""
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
