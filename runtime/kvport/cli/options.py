"""The options that several commands share."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from kvport.cli.inputs import read_input
from kvport.errors import KvportError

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


def _read_schema(ctx: click.Context, parameter: click.Parameter, path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return None
    try:
        schema = json.loads(read_input(path))
    except (ValueError, RecursionError) as error:
        raise KvportError(f"The schema in {path} is not valid JSON: {error}.") from error
    if not isinstance(schema, dict):
        raise KvportError(f'The schema in {path} must be a JSON object, such as {{"type": "string"}}.')
    return schema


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


def _read_words(ctx: click.Context, parameter: click.Parameter, words: tuple[str, ...]) -> tuple[list[str], ...]:
    return tuple(word.replace(",", " ").split() for word in words)


_SAMPLING: dict[str, dict[str, Any]] = {
    "max_new_tokens": {"type": int, "aliases": ("--max_new_tokens", "--max-tokens"), "help": "The most to generate."},
    "temperature": {"type": float, "help": "Higher is more varied; 0 is greedy."},
    "top_k": {"type": int, "aliases": ("--top_k",), "help": "Draw from this many best tokens; 0 is all."},
    "top_p": {"type": float, "help": "Draw from the best tokens that together hold this probability."},
    "min_p": {"type": float, "help": "Leave out tokens less likely than this share of the best."},
    "repetition_penalty": {"type": float, "help": "Above 1, discourages tokens seen so far."},
    "presence_penalty": {"type": float, "help": "Taken from the logit of a token already generated."},
    "frequency_penalty": {"type": float, "help": "Taken from it once for each time it was generated."},
    "seed": {"type": int, "help": "Makes the output repeatable."},
    "stop": {"multiple": True, "aliases": ("--stop_string",), "help": "End just before this text. Repeatable."},
    "ignore_eos": {"opposite": "--no-ignore-eos", "help": "Go on past the model's end tokens."},
    "overflow": {
        "type": click.Choice(["slide", "shift", "stop", "continue"]),
        "help": "Past the context: rerun the last window, drop its older half, end, or go on if the model can.",
    },
    "speculate": {"opposite": "--no-speculate", "help": "Check repeated text several tokens at a time."},
    "json_schema": {
        "type": click.Path(path_type=Path),
        "metavar": "FILE",
        "callback": _read_schema,
        "help": "Write JSON that fits this schema.",
    },
    "regex": {"metavar": "PATTERN", "help": "Write a text that matches this regular expression."},
    "choices": {"multiple": True, "aliases": ("--choice",), "help": "Write one of these texts. Repeat it for each."},
    "grammar": {
        "type": click.Path(path_type=Path),
        "metavar": "FILE",
        "callback": lambda ctx, parameter, path: path and read_input(path),
        "help": "Write a text of this grammar, in llguidance's form of Lark.",
    },
    "logit_bias": {
        "multiple": True,
        "metavar": "ID=BIAS",
        "callback": read_pairs,
        "help": "Add -100 to 100 to a token's logit. Repeatable.",
    },
    "suppress_tokens": {"type": int, "multiple": True, "metavar": "ID", "help": "Never write this token. Repeatable."},
    "bad_words_ids": {
        "multiple": True,
        "metavar": "ID,ID,...",
        "callback": _read_words,
        "help": "Never write these tokens in succession. Repeatable.",
    },
    "no_repeat_ngram_size": {"type": int, "help": "Never repeat a run of this many tokens; 0 allows any."},
    "min_new_tokens": {"type": int, "help": "Allow no end token before this many."},
    "stop_token_ids": {"type": int, "multiple": True, "metavar": "ID", "help": "A further end token. Repeatable."},
    "chat_template_kwargs": {
        "flag": "--template-var --chat-template-kwargs",
        "multiple": True,
        "metavar": "KEY=VALUE",
        "callback": read_values,
        "help": "A switch of the chat template. The value is JSON, or else text. Repeatable.",
    },
}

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
        "help": "A faster exported model with the same vocabulary, whose guesses MODEL checks. The output is the same.",
    }
}


def sampling_options(command: Command) -> Command:
    """Add a flag for each setting. The command gets those that were given as one dict, `settings`."""
    return gathered(command, "settings", _SAMPLING)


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
