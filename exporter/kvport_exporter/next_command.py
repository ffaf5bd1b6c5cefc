"""Ends a refusal with the command to try next: the same one, with the flag that the refusal names first."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kvport.errors import KvportError

_PLACEHOLDERS = {
    "--allow-missing": "GLOB",
    "--base-model": "NAME_OR_FOLDER",
    "--config": "FILE",
    "--context": "N",
    "--ignore-key": "GLOB",
    "--max-kl": "LIMIT",
    "--model": "FILE.py:Name",
    "--model-config": "FILE.py:Config",
    "--precision": "fp32",
    "--qconfig": "qconfig.json",
    "--script": "train.py",
    "--set": "KEY=VALUE",
    "--tokenizer": "FILE",
    "--trust-remote-code": "",
    "--weights": "KEY",
}
_FLAGS = {"overrides": "--set", "defaults": "--default"}
_FLAG = re.compile(r"(--[a-z][a-z-]*)(?: (int8|fp16|fp32|\w+=N\b))?( does not apply)?")
_MEND_AND_REPEAT = re.compile(r"again\.|Check the (path|name)|pip install|git lfs|Unpack it|Correct it, ")
_NEEDS_ANOTHER_SOURCE = re.compile(
    r"Name the one to use|Name the checkpoint|shard|float original|kvport takes|made from"
)


@contextmanager
def ending_with_next_command(source: object, out: object, options: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except KvportError as error:
        if isinstance(source, str | os.PathLike):
            error.args = (f"{error}{_ending(str(error), os.fspath(source), str(out), options)}",)
        raise


def _ending(message: str, source: str, out: str, options: Mapping[str, Any]) -> str:
    if message.rpartition("\n")[2].startswith("kvport export "):
        return ""
    flags, script_args = _flags(options), options.get("script_args") or ()

    def command(source: str, flags: Mapping[str, list[str]]) -> str:
        words = [word for flag, values in flags.items() for value in values for word in (flag, value) if word]
        args = shlex.split(script_args) if isinstance(script_args, str) else map(str, script_args)
        return shlex.join(["kvport", "export", source, out, *words, *(["--", *args] if script_args else [])])

    is_script = source.lower().endswith(".py")
    kept = {flag: values for flag, values in flags.items() if flag not in ("--model", "--model-config", "--set")}
    with_script = command(source, {**kept, "--script": ["train.py"]})
    named = next((one for one in _FLAG.finditer(message) if one[3] or one[1] in _PLACEHOLDERS), None)
    if _NEEDS_ANOTHER_SOURCE.search(message):
        following = command("SOURCE", flags)
    elif named and named[3]:
        following = command(source, {flag: values for flag, values in flags.items() if flag != named[1]})
    elif _MEND_AND_REPEAT.search(message) or "failed before its first forward pass" in message:
        following = command(source, flags)
    elif named and named[1] == "--model":
        others = {flag: values for flag, values in flags.items() if flag != "--script"}
        script_args = ()
        following = command("CHECKPOINT" if is_script else source, {**others, "--model": [_PLACEHOLDERS["--model"]]})
    elif named and named[1] != "--script":
        earlier = flags.get(named[1], []) if named[1] in ("--set", "--ignore-key", "--allow-missing") else []
        following = command(source, {**flags, named[1]: [*earlier, named[2] or _PLACEHOLDERS[named[1]]]})
    else:
        following = command(source, flags) if is_script or "--script" in flags else with_script
    if is_script or "--script" in flags or following == with_script:
        return f"\nNext: {following}"
    return f"\nYour own script can build the model instead: {with_script}\nNext: {following}"


def _flags(options: Mapping[str, Any]) -> dict[str, list[str]]:
    """The options as they are typed. A switch has one empty value."""
    flags = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            value = [f"{key}={inner}" for key, inner in value.items()]
        values = value if isinstance(value, list | tuple) else [value]
        typed = [_typed(one) for one in values if one is not None and one is not False]
        if typed and name != "script_args":
            flags[_FLAGS.get(name, "--" + name.replace("_", "-"))] = typed
    return flags


def _typed(value: object) -> str:
    """A tokenizer object has no spelling."""
    return "" if value is True else str(value) if isinstance(value, str | int | float | os.PathLike) else "FILE"
