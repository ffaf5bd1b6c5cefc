"""Derives the flags for the sampling settings from the fields of `Settings`."""

import json
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click

from kvport.settings import CONSTRAINTS, USES, Settings
from kvport_cli.flags.shared import Command, flag_of, gathered, read_pairs, read_values
from kvport_cli.inputs import read_input
from kvport_cli.output.terminal import note
from kvport_common.errors import KvportError

_METAVARS = {int: "N", float: "X"}


def sampling_options(function: Command) -> Command:
    """Add a flag for each setting. The function gets those that were given as one dict, `settings`."""
    return gathered(function, "settings", {name: _flag(name) for name in Settings.model_fields}, "Sampling")


def note_unused_draft(settings: dict[str, Any], placement: dict[str, Any]) -> None:
    """Tell the user that --seed switches --draft off."""
    if "seed" in settings and "draft" in placement:
        note("The draft is not used with --seed, since its rounding could change the text.")


def _flag(name: str) -> dict[str, Any]:
    """Build the arguments of `click.option` for one setting."""
    field, use = Settings.model_fields[name], USES[name]
    kind = _bare(field.annotation)
    parsing = _from_file(kind) if use.metavar == "FILE" else _from_words(name, kind)
    described = f"{field.description} Repeatable." if parsing.get("multiple") else field.description
    section = {"section": "Structured output"} if name in CONSTRAINTS else {}
    flags = [use.flag or flag_of(name), *use.aliases]
    metavar = use.metavar or _METAVARS.get(kind)
    return {"flags": flags, "help": described, "metavar": metavar} | section | parsing


def _bare(kind: Any) -> Any:
    """Strip the constraints and the `| None` from a type."""
    if get_origin(kind) in (Annotated, Union, UnionType):
        return _bare(next(one for one in get_args(kind) if one is not NoneType))
    return kind


def _from_words(name: str, kind: Any) -> dict[str, Any]:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is bool:
        return {"flags": [f"{flag_of(name)}/{flag_of('no_' + name)}"], "default": None}
    if origin is Literal:
        return {"type": click.Choice(arguments)}
    if origin is dict:
        return {"multiple": True, "callback": read_values if arguments[1] is Any else read_pairs}
    if origin is tuple:
        item = _bare(arguments[0])
        return {"multiple": True} | ({"callback": _read_lists} if get_origin(item) is tuple else {"type": item})
    return {"type": kind}


def _from_file(kind: Any) -> dict[str, Any]:
    def read(ctx: click.Context, parameter: click.Parameter, path: Path | None) -> Any:
        if path is None:
            return None
        return read_input(path) if kind is str else _read_object(path)

    return {"type": click.Path(path_type=Path), "callback": read}


def _read_lists(ctx: click.Context, parameter: click.Parameter, lists: tuple[str, ...]) -> tuple[list[str], ...]:
    return tuple(text.replace(",", " ").split() for text in lists)


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_input(path))
    except (ValueError, RecursionError) as error:
        raise KvportError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise KvportError(f'{path} must hold a JSON object, such as {{"type": "string"}}.')
    return value
