"""Collects the settings that a module was built with: its constructors' arguments, its attributes and its configs."""

import dis
import enum
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from types import CodeType, FrameType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

Values = dict[str, list[Any]]
"""Each name with all the values that it has."""
_MOST_FIELDS = 1000


class Constructors:
    """The arguments of every module that is built while `recording` is active."""

    def __init__(self) -> None:
        self._calls: dict[int, tuple[nn.Module, list[dict[str, Any]]]] = {}

    @contextmanager
    def recording(self) -> Iterator["Constructors"]:
        """Record the constructor calls that are made in this block."""
        with (
            register_module_module_registration_hook(self._note),
            register_module_parameter_registration_hook(self._note),
        ):
            yield self

    def of(self, module: nn.Module) -> list[dict[str, Any]]:
        """Return the arguments of each `__init__` on the way to the module's base class, its own class's first."""
        return self._calls.get(id(module), (module, []))[1]

    def _note(self, module: nn.Module, name: str, value: Any) -> None:
        """Read the arguments from the stack: a module registers its first layer from inside its constructor."""
        if id(module) in self._calls or _is_torchs(module):
            return
        calls = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code.co_name == "__init__":
                names, _, keywords, values = inspect.getargvalues(frame)
                if not names or values.get(names[0]) is not module:
                    break
                calls.append(
                    {name: values[name] for name in names[1:] if name in values} | values.get(keywords or "", {})
                )
            frame = frame.f_back
        self._calls[id(module)] = module, calls[::-1]


def settings_of(model: nn.Module, constructors: Constructors) -> Values:
    """Return every plain value that the model's modules hold, or were constructed with, by name."""
    found: Values = defaultdict(list)
    seen: set[int] = set()
    for module in model.modules():
        if not _is_torchs(module):
            for place in (vars(module), *constructors.of(module)):
                for name, value in plain_values(place, seen):
                    found[name].append(value)
    found.pop("training", None)
    return dict(found)


def plain_values(place: Mapping[Any, Any], seen: set[int], depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Yield the numbers, strings, booleans and lists of those in `place`, and in the configs that it holds."""
    for name, value in list(place.items()):
        if not isinstance(name, str) or (name.startswith("_") and name != "_hparams"):
            continue
        if is_plain(value):
            yield name, value
        elif depth and id(value) not in seen:
            seen.add(id(value))
            yield from plain_values(fields_of(value), seen, depth - 1)


def fields_of(config: Any) -> Mapping[Any, Any]:
    """Return the fields of a config that is a mapping, an object or a class. Anything else has none."""
    fields: Mapping[Any, Any] = {}
    with suppress(Exception):  # A mapping of the user's may raise anything.
        if isinstance(config, Mapping):
            fields = dict(config) if len(config) <= _MOST_FIELDS else {}
        elif hasattr(config, "_asdict") and isinstance(config, tuple):
            fields = dict(zip(getattr(config, "_fields", ()), config, strict=True))
        elif isinstance(config, type):
            fields = {} if issubclass(config, nn.Module) else vars(config)
        elif not isinstance(config, nn.Module | Tensor | ModuleType) and not callable(config):
            slots = {name: getattr(config, name) for name in getattr(type(config), "__slots__", ())}
            fields = {**vars(type(config)), **slots, **getattr(config, "__dict__", {})}
    return fields


def is_plain(value: Any) -> bool:
    """Return whether this is a number, a string, an enum's member, None, or a list of scalars."""
    if isinstance(value, list | tuple):
        return not hasattr(value, "_asdict") and all(isinstance(item, int | float | str | None) for item in value)
    return isinstance(value, int | float | str | enum.Enum | None)


def names_read(model: nn.Module) -> set[str]:
    """Return the attributes and globals that the forward passes name, also in the functions that they name."""
    names: set[str] = set()
    seen: set[CodeType] = set()
    kinds = {type(module) for module in model.modules() if not type(module).__module__.startswith("torch.")}
    pending: list[tuple[type, Any]] = [(kind, kind.forward) for kind in kinds]
    while pending:
        kind, function = pending.pop()
        function = inspect.unwrap(function)
        if (code := getattr(function, "__code__", None)) is None or code in seen:
            continue
        seen.add(code)
        names.update(code.co_names)
        named = (vars(kind).get(name) or function.__globals__.get(name) for name in code.co_names)
        pending += [(kind, one) for one in named if inspect.isfunction(one) and one.__module__ == function.__module__]
    return names


def words_compared(model: nn.Module, own: str) -> list[str]:
    """Return the other values that a string setting, now `own`, may have, as the model's code shows them.

    They are the keys of a table that has `own`, and the words that the model's classes compare anything with.
    """
    found: list[Any] = []
    for kind in dict.fromkeys(type(module) for module in model.modules()):
        functions = [] if kind.__module__.startswith("torch.") else filter(inspect.isfunction, vars(kind).values())
        for function in map(inspect.unwrap, functions):
            code = function.__code__
            tables = [*code.co_consts, *map(function.__globals__.get, code.co_names)]
            found += [key for table in tables if isinstance(table, dict | tuple) and own in table for key in table]
            found += [
                one.argval
                for one, following in pairwise(dis.get_instructions(code))
                if one.opname == "LOAD_CONST" and following.opname == "COMPARE_OP"
            ]
    return [word for word in found if isinstance(word, str)]


def _is_torchs(module: nn.Module) -> bool:
    """Return whether this is a plain layer of torch's, whose `dim`, `eps` or `bias` is no setting of the model."""
    is_attention = isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
    return type(module).__module__.startswith("torch.") and not is_attention
