"""Ends a refusal with the command to try next: the user's own, changed as the error's remedy says."""

import json
import os
import shlex
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kvport_common.errors import KvportError, Remedy
from kvport_exporter.options import split_options

_FLAGS = {"overrides": "--set", "defaults": "--default"}
_DISPLACES = {
    "script": ("model", "model_config", "config", "overrides", "qconfig", "trust_remote_code"),
    "model": ("script", "script_args", "qconfig", "trust_remote_code"),
}
"""A model is built in one way, so naming one way removes the options of the others."""


@contextmanager
def ending_with_next_command(source: object, out: object, options: Mapping[str, Any]) -> Iterator[None]:
    """Add a "Next:" line to an error that has a remedy. A live module has no command line."""
    try:
        yield
    except KvportError as error:
        if error.remedy and isinstance(source, str | os.PathLike):
            command = next_command(os.fspath(source), str(out), options, error.remedy)
            error.args = (f"{error}\nNext: {command}",) if command else error.args
        raise


def next_command(source: str, out: str, options: Mapping[str, Any], remedy: Remedy) -> str | None:
    """Return the command with the remedy applied, or None if that changes nothing or gives options that conflict."""
    changed = dict(options)
    for name, value in remedy.options.items():
        if value is not None:
            changed |= dict.fromkeys(_DISPLACES.get(name, ()))
    changed |= {name: _merged(name, changed.get(name), value) for name, value in remedy.options.items()}
    try:
        split_options(changed)
    except KvportError:
        return None
    command = _command(remedy.source or source, out, changed)
    return None if command == _command(source, out, options) else command


def shell_command(words: list[str]) -> str:
    """Join words as this system's shell reads them. Windows' does not know single quotes."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _merged(name: str, given: Any, added: Any) -> Any:
    """Combine a remedy's value with the user's. In a mapping, None removes the key."""
    if isinstance(added, Mapping):
        kept = {key: value for key, value in (given or {}).items() if key not in added or added[key] is not None}
        return kept | {key: value for key, value in added.items() if value is not None}
    if isinstance(added, tuple):
        return (*_values(name, given), *added)
    return added


def _command(source: str, out: str, options: Mapping[str, Any]) -> str:
    words = ["kvport", "export", source, out]
    for name, given in options.items():
        flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
        for value in _values(name, given) if name != "script_args" else ():
            words += [flag] if value is True else [flag, _typed(value)]
    script_args = [str(value) for value in _values("script_args", options.get("script_args"))]
    return shell_command([*words, "--", *script_args] if script_args else words)


def _values(name: str, given: Any) -> list[Any]:
    """List an option's values, one for each time that its flag is typed."""
    if given is None or given is False:
        return []
    if isinstance(given, Mapping):
        return [f"{key}={_spelled(value)}" for key, value in given.items()]
    if name == "script_args" and isinstance(given, str):
        return shlex.split(given)
    return list(given) if isinstance(given, list | tuple) and name != "tokenizer" else [given]


def _spelled(value: Any) -> str:
    """Spell the VALUE of KEY=VALUE so that the command line reads it back: as JSON, or else as plain text."""
    if isinstance(value, str) and value not in ("True", "False", "None"):
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            return value
    return json.dumps(value, default=str, ensure_ascii=False)


def _typed(value: object) -> str:
    """Spell a value as it is typed. A tokenizer object has no spelling, so it gets a placeholder."""
    return str(value) if isinstance(value, str | int | float | os.PathLike) else "FILE"
