"""Finds the Python modules that a model's code lives in, before it has run."""

import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

Namespace = dict[str, Any]
_NOT_THE_MODELS = sys.stdlib_module_names | {"torch", "kvport", "kvport_common", "kvport_exporter"}


def namespaces_of(module: nn.Module) -> list[Namespace]:
    """Return the globals of the files that define the module's parts, and of the user's own files that they import."""
    parts = list(module.modules())
    pending = list(_defining([*set(map(type, parts)), *(value for part in parts for value in vars(part).values())]))
    found: dict[int, Namespace] = {}
    while pending:
        names = pending.pop()
        if id(names) not in found and str(names.get("__name__")).partition(".")[0] not in _NOT_THE_MODELS:
            found[id(names)] = names
            pending += filter(_is_the_users, _defining(list(names.values())))
    return list(found.values())


def _defining(values: Iterable[Any]) -> Iterator[Namespace]:
    """Yield the globals behind the modules, functions and classes among the values, with no lazy attribute read."""
    for value in values:
        if issubclass(type(value), ModuleType):
            yield vars(value)
        elif type(value) is FunctionType:
            yield value.__globals__
            yield from _defining([vars(value).get("__wrapped__")])
        elif issubclass(type(value), type):
            members = (member for base in value.__mro__ for member in vars(base).values())
            yield from _defining(member for member in members if type(member) is FunctionType)


def _is_the_users(names: Namespace) -> bool:
    file = str(names.get("__file__"))
    return "site-packages" not in file and "dist-packages" not in file
