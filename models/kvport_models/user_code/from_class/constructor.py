"""Calls a user's constructor with the settings that its signature names."""

import dataclasses
import enum
import inspect
import sys
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from kvport_common.errors import KvportError, Remedy, explained
from kvport_models.checkpoints.values import Opaque, Record
from kvport_models.settings.names import affects_logits, canonical_name, synonym

_CONFIG_NAMES = ("config", "cfg", "conf", "args", "params", "hparams", "model_config", "model_args")
_LIBRARIES = ("builtins", "typing", "types", "collections", "torch", "pathlib", "numpy")


class Construction:
    """One call of a constructor and of its config classes. `taken` collects the settings that they named."""

    def __init__(self, overrides: Mapping[str, Any]) -> None:
        self.overrides = overrides
        self.taken: set[str] = set()
        self.passed: dict[str, list[Any]] = {}
        """The settings that went to a parameter, as they were stored."""

    def model(self, make: Callable[..., Any], config: Callable[..., Any] | None, settings: dict[str, Any]) -> Any:
        """Call `make(config(**settings))`, or with no `config`, `make(**settings)` or what its signature asks for."""
        settings = _on_the_cpu(settings)
        parameters = _parameters(make)
        holder = _config_parameter(parameters, settings, named=config is not None)
        if holder is None:
            if config is not None:
                raise KvportError(
                    f"{_name(make)} takes no config, so --model-config does not apply. Leave it out.",
                    Remedy(model_config=None),
                )
            return self._call(make, {**settings, **self.overrides})
        # Lightning stores a constructor's arguments, so the config is one of them.
        inner = _on_the_cpu(settings[holder]) if isinstance(settings.get(holder), dict) else settings
        kind = config or _config_class(parameters[holder].annotation) or getattr(make, "config_class", None)
        value = self._config(kind, {**inner, **self.overrides})
        return self._call(make, {**settings, **self.overrides}, {holder: value})

    def _config(self, kind: Callable[..., Any] | None, settings: dict[str, Any]) -> Any:
        if kind is None:
            self.taken.update(settings)
            record = _Settings(settings, device="cpu")
            object.__setattr__(record, "__dict__", record)  # For code that reads vars(config).
            return record
        config = self._call(kind, settings)
        if not _parameters(kind) and not _takes_any_keyword(kind):  # A plain class, whose settings are attributes.
            given = {**settings, "device": "cpu"}
            fields = {*vars(type(config)), *getattr(config, "__dict__", ())}
            for name in fields:
                stored = _stored_as(name, given, fields)
                if stored and not isinstance(getattr(type(config), name, None), property):
                    setattr(config, name, self._converted(stored, given[stored], None))
                    self.taken.update((name, stored))
        return config

    def _call(self, make: Callable[..., Any], settings: dict[str, Any], fixed: dict[str, Any] | None = None) -> Any:
        parameters = _parameters(make)
        arguments = dict(fixed or {})
        if not parameters and _takes_any_keyword(make):
            arguments = {**settings, **({"device": "cpu"} if "device" in settings else {})}
        for name, parameter in parameters.items():
            if name == "device":
                arguments[name] = "cpu" if _is_text(parameter) else torch.device("cpu")
            elif name not in arguments and (
                stored := _stored_as(name, settings, parameters, parameter.default is parameter.empty)
            ):
                arguments[name] = self._converted(stored, settings[stored], parameter.annotation)
                self.taken.add(stored)
        self.taken.update(parameters, arguments)
        if missing := [name for name, p in parameters.items() if p.default is p.empty and name not in arguments]:
            raise KvportError(
                f"{_name(make)} needs {', '.join(missing)}, which the checkpoint's settings do not give. "
                "Use --set KEY=VALUE or --config FILE.json, or name a config class with --model-config.",
                Remedy(overrides=dict.fromkeys(missing, "VALUE")),
            )
        ordered = [arguments.pop(name, p.default) for name, p in parameters.items() if p.kind == p.POSITIONAL_ONLY]
        with explained(
            f"{_name(make)} cannot be built from the settings",
            "See --set, --config and --model-config.",
            Remedy(script="SCRIPT.py"),
        ):
            return make(*ordered, **arguments)

    def _converted(self, name: str, value: Any, annotation: Any) -> Any:
        """Restore, from the annotation, the class that a setting had before it was stored."""
        if isinstance(value, Opaque):
            raise KvportError(
                f"The setting {name} is a pickled {value}, and a checkpoint's code is never run. "
                "Replace it with --set, or let --model name a function that supplies it.",
                Remedy(overrides={name: "VALUE"}),
            )
        self.passed.setdefault(name, []).append(value)
        if name.endswith("dtype") and str(value).removeprefix("torch.") in ("float16", "bfloat16"):
            return torch.float32 if isinstance(value, torch.dtype) else "float32"
        kind = _config_class(annotation)
        if kind and issubclass(kind, enum.Enum):
            return next((member for member in kind if value in (member.name, member.value)), value)
        if kind and isinstance(value, dict):
            inner = Construction({})
            inner.passed = self.passed
            return inner._call(kind, value)
        return value


class _Settings(Record):
    """Answers for a setting under its other usual names too, so that no `getattr` falls back on its default."""

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(_stored_as(name, self, ()) or name)

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(_stored_as(name, self, ()) or name, default)


def _stored_as(
    name: str, settings: Mapping[str, Any], parameters: Collection[str], required: bool = False
) -> str | None:
    """Return the name of the setting for a parameter: the same, or a synonym that no other parameter has.

    A default for the longest text stays, since a buffer may have that size whatever length was trained.
    """
    if name in settings:
        return name
    if name.startswith("_") or sum(canonical_name(other) == canonical_name(name) for other in parameters) > 1:
        return None
    is_wanted = required or affects_logits(name)
    return synonym(name, [other for other in settings if isinstance(other, str)]) if is_wanted else None


def _on_the_cpu(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replace a stored `init_device` or its like, which may be a GPU, or the meta device, with the CPU."""
    return {
        name: "cpu" if str(name).endswith("_device") and isinstance(value, str) else value
        for name, value in settings.items()
    }


def _parameters(make: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the named parameters, with those of the base classes that `**kwargs` is passed on to."""
    with explained(f"The signature of {_name(make)} cannot be read", "Let --model name a plain function."):
        found = inspect.signature(make).parameters.values()
    named = {
        p.name: p.replace(annotation=_evaluated(p.annotation, make))
        for p in found
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    if isinstance(make, type) and _takes_any_keyword(make) and _is_users(make.__mro__[1]):
        inherited = _parameters(make.__mro__[1])
        return {**(inherited if not named else {n: p.replace(default=None) for n, p in inherited.items()}), **named}
    return named


def _evaluated(annotation: Any, make: Callable[..., Any]) -> Any:
    """Evaluate an annotation that was left as text, if its module can resolve it."""
    if not isinstance(annotation, str):
        return annotation
    owner = make.__init__ if isinstance(make, type) else make  # type: ignore[misc]
    module = sys.modules.get(getattr(owner, "__module__", None) or make.__module__)
    try:
        return typing.get_type_hints(Record(__annotations__={"it": annotation}), vars(module))["it"]
    except Exception:  # Such as a name that is imported only for type checkers.
        return inspect.Parameter.empty


def _config_parameter(parameters: dict[str, inspect.Parameter], settings: dict[str, Any], named: bool) -> str | None:
    """Return the parameter that takes the whole config, if one does."""
    names = [name for name in parameters if name != "device"]
    for name in names:
        kind = _config_class(parameters[name].annotation)
        is_config = kind is not None and not issubclass(kind, enum.Enum)
        if name in _CONFIG_NAMES and (is_config or named or parameters[name].default is inspect.Parameter.empty):
            return name
        if name == names[0] and is_config and (name not in settings or len(names) == 1):
            return name
    return names[0] if named and names else None


def _config_class(annotation: Any) -> type | None:
    """Return the user's class that an annotation names, alone or as optional."""
    optional = type(None) in typing.get_args(annotation)
    kinds = typing.get_args(annotation) if optional else [annotation]
    return next((kind for kind in kinds if isinstance(kind, type) and _is_users(kind)), None)


def _is_users(kind: type) -> bool:
    library = kind.__module__.partition(".")[0]
    return dataclasses.is_dataclass(kind) or library not in (*_LIBRARIES, "inspect", "argparse", "pydantic")


def _takes_any_keyword(make: Callable[..., Any]) -> bool:
    if isinstance(make, type) and make.__init__ is torch.nn.Module.__init__:  # type: ignore[misc]
        return False
    return any(p.kind == p.VAR_KEYWORD for p in inspect.signature(make).parameters.values())


def _is_text(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.default, str) or str in (parameter.annotation, *typing.get_args(parameter.annotation))


def _name(make: Callable[..., Any]) -> str:
    return getattr(make, "__name__", repr(make))
