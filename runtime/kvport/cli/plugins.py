"""What the exporter adds to the command line. Each piece is an entry point, so that neither imports the other."""

from typing import Any

from kvport.cli import describe, terminal
from kvport.cli.source_options import script_options, source_options
from kvport.errors import KvportError

GROUP = "kvport.exporter"


class Host:
    """What the command line lends to the exporter's commands."""

    source_options = staticmethod(source_options)
    script_options = staticmethod(script_options)
    summary = staticmethod(describe.summary)
    write = staticmethod(terminal.write)
    note = staticmethod(terminal.note)
    as_json = staticmethod(terminal.as_json)


def plugin(name: str) -> Any:
    from importlib.metadata import entry_points

    for entry in entry_points(group=GROUP, name=name):
        return entry.load()
    raise KvportError(f"This installation of kvport lacks the entry point {GROUP}:{name}. Install kvport again.")
