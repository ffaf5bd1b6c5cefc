"""Defines the flags that say how to load a checkpoint. Only commands with the `export` extra act on them."""

import functools
from pathlib import Path
from typing import Any

import click

from kvport_cli.flags.shared import Command, gathered, option, read_values

_FILE: dict[str, Any] = {"type": click.Path(path_type=Path), "metavar": "FILE"}
_PAIRS: dict[str, Any] = {"multiple": True, "metavar": "KEY=VALUE", "callback": read_values}
_GLOBS: dict[str, Any] = {"multiple": True, "metavar": "GLOB"}


def _section(title: str, **flags: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: entry | {"section": title} for name, entry in flags.items()}


_OWN_CODE = "Your own model code"
_CLASS = _section(
    _OWN_CODE,
    model={"metavar": "FILE.py:Name", "help": "Your model's class or function; also package.module:Name."},
    model_config={"metavar": "FILE.py:Name", "help": "The config class that --model takes."},
    config={**_FILE, "help": "The settings for --model, as JSON or YAML."},
    logits={"metavar": "KEY", "help": "Which output of your model is the logits: its position or its name."},
)
_CHECKPOINT = _section(
    "Reading the checkpoint",
    overrides={"flags": ["--set"], **_PAIRS, "help": "Override a setting of the model. Repeatable."},
    context={"type": int, "metavar": "N", "help": "The context length, where no setting gives it, or to lower it."},
    family={"metavar": "NAME", "help": "The built-in family, for bare weights that do not show their trainer."},
    weights={"metavar": "KEY", "help": "Which set of weights to take from a file that has several, such as ema."},
    allow_missing={**_GLOBS, "help": "Tensors that the checkpoint may lack. Repeatable."},
    ignore_key={**_GLOBS, "help": "Tensors of the checkpoint that may go unused. Repeatable."},
    ignore_setting={**_GLOBS, "help": "Stored settings or losses that may disagree with the model. Repeatable."},
)
_HUB = _section(
    "Hub models and fine-tunes",
    revision={"metavar": "NAME", "help": "The branch, tag or commit of a hub model."},
    subfolder={"metavar": "FOLDER", "help": "The folder inside a hub model's repository."},
    trust_remote_code={"is_flag": True, "default": None, "help": "Run a hub model's own code."},
    base_model={
        "metavar": "NAME_OR_FOLDER",
        "help": "The transformers model that an adapter, a fine-tuned state dict or quantized weights belong to.",
    },
    qconfig={**_FILE, "help": "Neural Compressor's qconfig.json, if that is not beside the weights."},
)
_TEXT = _section(
    "Tokenizer and defaults",
    tokenizer={
        "metavar": "SOURCE",
        "help": "A tokenizer file or folder, FILE.py:Name, a hub name, a tiktoken encoding, bytes, or none.",
    },
    chat_template={**_FILE, "help": "A Jinja chat template, in place of the tokenizer's."},
    bos_token_id={"type": int, "metavar": "ID", "help": "The token that an empty prompt becomes."},
    eos_token_id={"type": int, "metavar": "ID", "multiple": True, "help": "A token that ends the text. Repeatable."},
    defaults={"flags": ["--default"], **_PAIRS, "help": "A sampling default to store. Repeatable."},
)


def source_options(function: Command) -> Command:
    """Add the flags that say how to load a checkpoint. The function gets those that were given as `loading`."""
    return gathered(function, "loading", _CLASS | _CHECKPOINT | _HUB | _TEXT)


def text_options(function: Command) -> Command:
    """Add only the flags that change no weight. The function gets those that were given as `changes`."""
    return gathered(function, "changes", _TEXT)


def script_options(function: Command) -> Command:
    """Add the flags of `source_options`, and --script with the script's own arguments."""

    @functools.wraps(function)
    def gathering(*args: Any, script: Path | None, script_args: tuple[str, ...], **values: Any) -> Any:
        if script_args and not script and not str(values["source"]).lower().endswith(".py"):
            raise click.UsageError(f"Got unexpected extra arguments ({' '.join(script_args)}).")
        given = {name: value for name, value in {"script": script, "script_args": script_args}.items() if value}
        return function(*args, **{**values, "loading": values["loading"] | given})

    decorated = click.argument("script_args", nargs=-1, metavar="[-- SCRIPT_ARGS]")(source_options(gathering))
    purpose = "Your training or sampling script. It runs only until it has built and called the model."
    return option("--script", type=click.Path(path_type=Path), metavar="FILE.py", help=purpose, section=_OWN_CODE)(
        decorated
    )
