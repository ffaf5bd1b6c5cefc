"""Defines the flags that give a command its prompts."""

import functools
import sys
from pathlib import Path
from typing import Any

import click

from kvport_cli.flags.shared import Command, option
from kvport_cli.inputs import read_input


def prompt_options(function: Command) -> Command:
    """Add --prompt and --prompt-file. The function gets `prompts`, the texts that were given."""

    @functools.wraps(function)
    def gathering(prompt: tuple[str, ...], start: tuple[str, ...], prompt_file: tuple[Path, ...], **rest: Any) -> Any:
        started = [read_input(Path(text.removeprefix("FILE:"))) if text.startswith("FILE:") else text for text in start]
        return function(prompts=[*prompt, *started, *map(read_input, prompt_file)], **rest)

    options = (
        option("--prompt", multiple=True, help="The text to start from.", section="Prompt"),
        option("--start", multiple=True, hidden=True),  # sample.py's, which reads a file after FILE:
        option(
            "--prompt-file",
            multiple=True,
            type=click.Path(path_type=Path),
            metavar="FILE",
            help="A UTF-8 file that holds the prompt.",
            section="Prompt",
        ),
    )
    decorated: Command = gathering
    for decorate in reversed(options):
        decorated = decorate(decorated)
    return decorated


def or_piped(prompts: list[str]) -> list[str]:
    """Return the prompts. With none, return what is piped in, or else the empty prompt."""
    return prompts or ["" if sys.stdin.isatty() else read_input(Path("-"))]


def at_most_one(prompts: list[str]) -> str | None:
    """Return the only prompt, or None."""
    if len(prompts) > 1:
        raise click.UsageError(f"Give one prompt here, not {len(prompts)}.")
    return prompts[0] if prompts else None
