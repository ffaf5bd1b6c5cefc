"""Declares commands and flags, with a `--help` that groups the flags into sections and ends with examples."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import click

Command = Callable[..., Any]

MODEL_HELP = "MODEL is an exported file or folder, or a hub repository: owner/name[@revision][:file.onnx]."


class _Option(click.Option):
    def __init__(self, *args: Any, section: str, **attributes: Any) -> None:
        super().__init__(*args, **attributes)
        self.section = section


class _Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "section", "Options"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=36)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if any(parameter.metavar == "MODEL" for parameter in self.params):
            formatter.write_paragraph()
            formatter.write_text(MODEL_HELP)
        with formatter.section("Examples"):
            formatter.write("".join(f"  {line}\n" for line in (self.epilog or "").splitlines()))


def command(*examples: str) -> Callable[[Command], click.Command]:
    """Declare a command, with the command lines that its help shows as examples."""
    return click.command(cls=_Command, epilog="\n".join(examples))


def option(*names: str, section: str = "Options", **attributes: Any) -> Callable[[Command], Command]:
    """Declare a flag, which the help lists under `section`."""
    return click.option(*names, cls=_Option, section=section, **attributes)


model_argument = click.argument("name", metavar="MODEL")
"""A string, since a `Path` would lose the ./ that tells a folder from a hub name, and one slash of a URL."""


def read_pairs(ctx: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    """Parse a repeated KEY=VALUE flag into a dict of strings."""
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)


def read_values(ctx: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    """Parse a repeated KEY=VALUE flag whose values are JSON, or else text."""
    return {key: _value(text) for key, text in read_pairs(ctx, parameter, pairs).items()}


def _value(text: str) -> Any:
    """Parse JSON, or Python's True, False and None. Anything else stays text."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text


def gathered(
    function: Command, parameter: str, table: Mapping[str, dict[str, Any]], section: str = "Options"
) -> Command:
    """Add a flag for each entry of `table`. The function gets those that were given as one dict, `parameter`.

    An entry holds the arguments of `option`. Its `flags` replace the flag that its key implies.
    """

    @functools.wraps(function)
    def gathering(*args: Any, **values: Any) -> Any:
        given = {name: value for name in table if (value := values.pop(name)) not in (None, (), {})}
        return function(*args, **values, **{parameter: given})

    decorated: Command = gathering
    for name, entry in reversed(list(table.items())):
        attributes: dict[str, Any] = {"section": section, **entry}
        flags = attributes.pop("flags", [flag_of(name)])
        decorated = option(*flags, name, **attributes)(decorated)
    return decorated


def flag_of(name: str) -> str:
    """Spell a Python name as a flag."""
    return "--" + name.replace("_", "-")
