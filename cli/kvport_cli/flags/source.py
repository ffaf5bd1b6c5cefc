"""The flags that say how to load a checkpoint. Only commands with the `export` extra act on them."""

import functools
from pathlib import Path
from typing import Any

import click

from kvport_cli.flags.shared import Command, gathered, read_values

_FILE = {"type": click.Path(path_type=Path), "metavar": "FILE"}
_PAIRS = {"multiple": True, "metavar": "KEY=VALUE", "callback": read_values}
_SOURCE: dict[str, dict[str, Any]] = {
    "tokenizer": {"help": "A tokenizer file or folder, a hub name, a tiktoken encoding, bytes, or none."},
    "overrides": {"flag": "--set", **_PAIRS, "help": "Override a setting of the model. Repeatable."},
    "context": {"type": int, "help": "The context length, where no setting gives it, or to lower it."},
    "model": {"metavar": "FILE.py:Name", "help": "Your model's class or function; also package.module:Name."},
    "model_config": {"metavar": "FILE.py:Name", "help": "The config class that it takes."},
    "config": {**_FILE, "help": "Its settings, as JSON or YAML."},
    "allow_missing": {"multiple": True, "metavar": "GLOB", "help": "Tensors that the checkpoint may lack."},
    "ignore_key": {"multiple": True, "metavar": "GLOB", "help": "Tensors of the checkpoint that may go unused."},
    "ignore_setting": {
        "multiple": True,
        "metavar": "GLOB",
        "help": "Stored settings or losses that may disagree with the model.",
    },
    "family": {"metavar": "NAME", "help": "The built-in family, for weights that lack their trainer's marks."},
    "logits": {"metavar": "KEY", "help": "Which output of your model is the logits: its position or its name."},
    "weights": {"metavar": "KEY", "help": "Which set of weights to take, where a file holds several, such as ema."},
    "revision": {"help": "The branch, tag or commit of a hub model."},
    "subfolder": {"help": "The folder inside a hub model's repository."},
    "base_model": {
        "metavar": "NAME_OR_FOLDER",
        "help": "The transformers model that an adapter, a fine-tuned state dict or quantized weights belong to.",
    },
    "qconfig": {**_FILE, "help": "Neural Compressor's qconfig.json, if that is not beside the weights."},
    "chat_template": {**_FILE, "help": "A Jinja chat template, in place of the tokenizer's."},
    "bos_token_id": {"type": int, "help": "The id that an empty prompt becomes."},
    "eos_token_id": {"type": int, "multiple": True, "help": "An id that ends the text. Repeatable."},
    "defaults": {"flag": "--default", **_PAIRS, "help": "A sampling default to store. Repeatable."},
    "trust_remote_code": {"is_flag": True, "default": None, "help": "Run a hub model's own code."},
}


def source_options(command: Command) -> Command:
    """The command gets those that were given as one dict, `loading`."""
    return gathered(command, "loading", _SOURCE)


def convention_options(command: Command) -> Command:
    """Those that change no weight. The command gets them as `changes`."""
    names = ("defaults", "bos_token_id", "eos_token_id", "chat_template")
    return gathered(command, "changes", {name: _SOURCE[name] for name in names})


def script_options(command: Command) -> Command:
    """The same, with --script and the script's own arguments."""

    @functools.wraps(command)
    def gathering(*args: Any, script: Path | None, script_args: tuple[str, ...], **values: Any) -> Any:
        if script_args and not script and not str(values["source"]).lower().endswith(".py"):
            raise click.UsageError(f"Got unexpected extra arguments ({' '.join(script_args)}).")
        given = {name: value for name, value in {"script": script, "script_args": script_args}.items() if value}
        return command(*args, **{**values, "loading": values["loading"] | given})

    decorated = click.argument("script_args", nargs=-1, metavar="[-- SCRIPT_ARGS]")(source_options(gathering))
    purpose = "Your script that builds the model. It is stopped after its first forward pass."
    return click.option("--script", type=click.Path(path_type=Path), metavar="FILE.py", help=purpose)(decorated)
