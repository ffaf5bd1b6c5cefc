"""What these commands need of the command line that shows them."""

from collections.abc import Callable
from typing import Any, Protocol

from kvport.format.manifest import Facts

Command = Callable[..., Any]


class Host(Protocol):
    def source_options(self, command: Command) -> Command:
        """Add the loading flags. The command gets those that were given as one dict, `loading`."""

    def script_options(self, command: Command) -> Command:
        """The same, with --script and the arguments after `--`."""

    def summary(self, facts: Facts) -> str: ...

    def write(self, text: str) -> None: ...

    def note(self, message: str) -> None: ...

    def as_json(self, record: Any) -> str: ...
