"""Implements `kvport chat`, a conversation in the terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

import click

from kvport.settings import Settings
from kvport.text_input import piped_lines
from kvport_cli.flags.placement import generating_model_options
from kvport_cli.flags.prompts import at_most_one, prompt_options
from kvport_cli.flags.sampling import note_unused_draft, sampling_options
from kvport_cli.flags.shared import command, model_argument, option
from kvport_cli.loading import load_model
from kvport_cli.output.terminal import note, write
from kvport_common.errors import KvportError

if TYPE_CHECKING:
    from kvport.conversation import Conversation

_INPUT_PROMPT = "> "


@command(
    'kvport chat model.onnx --system "Answer in one sentence."', "kvport chat owner/name:int8.onnx --temperature 0"
)
@model_argument
@prompt_options
@option("--system", help="The system message, for a model with a chat template.", section="Prompt")
@sampling_options
@generating_model_options
def chat(
    name: str, prompts: list[str], system: str | None, settings: dict[str, Any], placement: dict[str, Any]
) -> None:
    """Talk with MODEL. A model with no chat template continues the text after each line that you add.

    exit, quit or Ctrl-D leaves, /reset forgets the conversation, and Ctrl-C ends the current reply.
    """
    note_unused_draft(settings, placement)
    talk(name, placement, prompts, system, settings)


def talk(
    name: str, placement: dict[str, Any], prompts: list[str], system: str | None, settings: dict[str, Any]
) -> None:
    """Load the model, and answer the prompt if there is one, then each line of standard input."""
    first = at_most_one(prompts)
    Settings.resolve({}, **settings)  # Refuse a bad value before the wait for the model.
    model = load_model(name, placement)
    from kvport.conversation import converse

    conversation = converse(model, system, **settings)
    templated = model.info.chat_template is not None
    if sys.stdin.isatty():
        note("exit leaves, /reset forgets, Ctrl-C ends a reply.")
    if first is not None:
        _answer(conversation, first)
    for line in _typed_lines() if sys.stdin.isatty() else piped_lines():
        word = line.strip().lower()
        if word in ("exit", "quit"):
            return
        if word == "/reset":
            conversation.reset()
            note("Forgotten.")
        elif word or not templated:  # An empty line lets a plain text go on.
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
        return input(_INPUT_PROMPT)
    click.echo(_INPUT_PROMPT, nl=False, err=True)
    return input()
