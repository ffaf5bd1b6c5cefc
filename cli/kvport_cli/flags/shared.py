"""The options that several commands share."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

Command = Callable[..., Any]


class AliasedOption(click.Option):
    """An option with further spellings, which --help does not show."""

    def __init__(self, *args: Any, aliases: tuple[str, ...] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._shown = self.opts
        self.opts = [*self.opts, *aliases]

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        accepted, self.opts = self.opts, self._shown
        try:
            return super().get_help_record(ctx)
        finally:
            self.opts = accepted

    def get_error_hint(self, ctx: click.Context | None) -> str:
        return f"'{self._shown[-1]}'"


def option(*names: str, aliases: tuple[str, ...] = (), **attributes: Any) -> Callable[[Command], Command]:
    return click.option(*names, cls=AliasedOption, aliases=aliases, **attributes)


def read_pairs(ctx: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)


def read_values(ctx: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    return {key: _value(text) for key, text in read_pairs(ctx, parameter, pairs).items()}


def _value(text: str) -> Any:
    """JSON, or Python's spelling of its three words, or else the text itself."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text


_MODEL: dict[str, dict[str, Any]] = {
    "device": {"default": "auto", "show_default": True, "help": "auto, cpu, cuda or cuda:N."},
    "threads": {"type": int, "help": "CPU threads.  [default: one for each core]"},
    "provider": {"metavar": "NAME", "help": "An ONNX Runtime execution provider, in place of --device."},
    "provider_options": {
        "flag": "--provider-option",
        "multiple": True,
        "metavar": "KEY=VALUE",
        "callback": read_pairs,
        "help": "An option of the provider. Repeatable.",
    },
}

_DRAFT: dict[str, dict[str, Any]] = {
    "draft": {
        "type": click.Path(path_type=Path),
        "callback": lambda ctx, parameter, path: path and path.absolute(),  # A Ray worker starts in another folder.
        "metavar": "FILE",
        "help": "A faster exported model with the same vocabulary, for speculative decoding. The output is the same.",
    }
}


def model_options(command: Command) -> Command:
    """Add the flags that say where to run. The command gets `placement`, a dict of `kvport.load`'s arguments."""
    return gathered(command, "placement", _MODEL)


def generating_model_options(command: Command) -> Command:
    """`model_options`, and --draft."""
    return gathered(command, "placement", _MODEL | _DRAFT)


def gathered(command: Command, parameter: str, table: Mapping[str, dict[str, Any]]) -> Command:
    @functools.wraps(command)
    def gathering(*args: Any, **values: Any) -> Any:
        given = {name: value for name in table if (value := values.pop(name)) not in (None, (), {})}
        return command(*args, **values, **{parameter: given})

    decorated: Command = gathering
    for name, entry in reversed(list(table.items())):
        attributes = dict(entry)
        flag = attributes.pop("flag", "--" + name.replace("_", "-"))
        if opposite := attributes.pop("opposite", None):
            flag, attributes["default"] = f"{flag}/{opposite}", None
        decorated = option(*flag.split(), name, **attributes)(decorated)
    return decorated
