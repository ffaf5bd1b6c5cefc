"""Learns how a script takes its arguments, so that a refusal can name the script's own flag."""

import argparse
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from kvport_models.user_code.evidence.module_settings import Values, is_plain
from kvport_models.user_code.running.patching import replaced
from kvport_models.user_code.running.process import is_users


class Flags:
    """Records a script's `argparse` arguments, or that it sets its globals from `sys.argv`."""

    def __init__(self) -> None:
        self.actions: dict[str, list[argparse.Action]] = {}
        self.variables: Collection[str] = ()
        """The script's globals."""
        self.namespaces: list[Any] = []
        self._reads_argv = False
        self._typed: list[str] = []

    @contextmanager
    def recording(self) -> Iterator["Flags"]:
        """Watch the script read its arguments in this block. Enter it once `sys.argv` is the script's."""
        flags = self

        class Argv(list[str]):
            def __getitem__(self, index: Any) -> Any:
                flags._reads_argv |= isinstance(index, slice) and _called_by_user()
                return super().__getitem__(index)

        sys.argv, self._typed = Argv(sys.argv), sys.argv[1:]
        with replaced(argparse.ArgumentParser, "parse_known_args", self._parse):
            yield self

    @property
    def parsed(self) -> Values:
        """The parsed arguments as the script has left them: it may have replaced some by a checkpoint's."""
        found: Values = {}
        for namespace in self.namespaces:
            found |= {name: [value] for name, value in vars(namespace).items() if is_plain(value)}
        return found

    def spelling(self, name: str) -> str:
        """Return the longest flag of the argument `name`."""
        return max(self.actions[name][0].option_strings, key=len)

    def is_given(self, name: str) -> bool:
        """Return whether the argument was typed, or has got another value than its default in some other way."""
        flags = [flag for action in self.actions[name] for flag in action.option_strings]
        is_typed = any(
            word.partition("=")[0] in flags or (word[:2] in flags and word[1] != "-") for word in self._typed
        )
        default = self.actions[name][0].default
        return is_typed or str(self.parsed.get(name, [default])[0]) != str(default)

    def that_give(self, name: str, value: Any) -> tuple[str, ...]:
        """Return the command-line words that give the setting this value, or none if they are unknown."""
        for action in self.actions.get(name, ()):
            flag = next((flag for flag in action.option_strings if flag.startswith("--")), action.option_strings[0])
            if isinstance(action, argparse.BooleanOptionalAction):
                return (flag if value else f"--no-{flag[2:]}",)
            if action.nargs == 0:
                if action.const == value:
                    return (flag,)
            elif isinstance(value, list | tuple):
                return (flag, *map(str, value))
            elif value is not None:
                typed = "" if action.type is bool and not value else int(value) if action.type is int else value
                return (f"{flag}={typed}",) if flag.startswith("--") else (flag, str(typed))
        sets_globals = self._reads_argv and not self.actions and name in self.variables  # As nanoGPT's scripts do.
        return (f"--{name}={value}",) if sets_globals else ()

    def _parse(self, original: Any, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        namespace, rest = original(parser, *args, **kwargs)
        self.namespaces.append(namespace)
        for action in parser._actions:
            if action.option_strings:
                self.actions.setdefault(action.dest, []).append(action)
        return namespace, rest


def _called_by_user() -> bool:
    """Return whether the caller is the user's code. Code that a script passes to `exec` has no file."""
    file = sys._getframe(2).f_code.co_filename
    return file == "<string>" or is_users(file)
