"""`kvport chat`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kvport.text_input import piped_lines
from kvport_cli.flags.prompts import at_most_one, prompt_options
from kvport_cli.flags.sampling import note_unused_draft, sampling_options
from kvport_cli.flags.shared import generating_model_options, option
from kvport_cli.loading import load_model
from kvport_cli.output.terminal import note, write
from kvport_common.errors import KvportError

if TYPE_CHECKING:
    from kvport.conversation import Conversation
    from kvport.model import Model

CUE = "> "


@click.command()
@click.argument("path", metavar="MODEL", type=click.Path(path_type=Path))
@prompt_options
@option("--system", help="The system message, for a model with a chat template.")
@sampling_options
@generating_model_options
def chat(
    path: Path, prompts: list[str], system: str | None, settings: dict[str, Any], placement: dict[str, Any]
) -> None:
    """Talk with MODEL. One that has no chat template continues the text, after each line that you add to it.

    exit, quit or Ctrl-D leaves, /reset forgets the conversation, and Ctrl-C ends the current reply.
    """
    note_unused_draft(settings, placement)
    talk(load_model(path, placement), at_most_one(prompts), system, settings)


def talk(model: Model, first: str | None, system: str | None, settings: dict[str, Any]) -> None:
    from kvport.conversation import converse

    conversation = converse(model, system, **settings)
    templated = model.info.chat_template is not None
    if sys.stdin.isatty():
        note("exit leaves, /reset forgets, Ctrl-C ends a reply.")
    if first is not None:
        _answer(conversation, first)
    for line in _typed_lines() if sys.stdin.isatty() else piped_lines():
        command = line.strip().lower()
        if command in ("exit", "quit"):
            return
        if command == "/reset":
            conversation.reset()
            note("Forgotten.")
        elif command or not templated:  # An empty line lets a plain text go on.
            _answer(conversation, line)


def _answer(conversation: Conversation, text: str) -> None:
    notices = []
    try:
        with suppress(KeyboardInterrupt), closing(conversation.reply(text)) as events:
            for event in events:
                write(event.text)
                notices += [event.notice] if event.notice else []
    except KvportError as error:
        if not sys.stdin.isatty():  # A script cannot type the line again.
            raise
        note(f"Error: {error}")
        return
    write("\n")
    for notice in notices:
        note(notice)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  Gives input() line editing and history. Windows' console has its own.
    while True:
        try:
            yield _ask()
        except KeyboardInterrupt:
            note("")
        except EOFError:
            note("")
            return


def _ask() -> str:
    if sys.stdout.isatty():
        return input(CUE)
    click.echo(CUE, nl=False, err=True)
    return input()
