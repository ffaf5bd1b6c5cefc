"""Defines the flags that say where a model runs."""

from pathlib import Path
from typing import Any

import click

from kvport_cli.flags.shared import Command, gathered, read_pairs

_SECTION = "Where it runs"


def _find_draft(ctx: click.Context, parameter: click.Parameter, name: str | None) -> Path | None:
    if name is None:
        return None
    from kvport.hub import local_path

    return local_path(name).absolute()  # A Ray worker starts in another folder.


_PLACEMENT: dict[str, dict[str, Any]] = {
    "device": {"default": "auto", "show_default": True, "metavar": "NAME", "help": "auto, cpu, cuda or cuda:N."},
    "threads": {"type": int, "metavar": "N", "help": "CPU threads.  [default: one for each core]"},
    "provider": {"metavar": "NAME", "help": "An ONNX Runtime execution provider, in place of --device."},
    "provider_options": {
        "flags": ["--provider-option"],
        "multiple": True,
        "metavar": "KEY=VALUE",
        "callback": read_pairs,
        "help": "An option of the provider. Repeatable.",
    },
}
_DRAFT: dict[str, dict[str, Any]] = {
    "draft": {
        "callback": _find_draft,
        "metavar": "MODEL",
        "help": "A faster model with the same vocabulary, for speculative decoding. The output is the same.",
    }
}


def model_options(function: Command) -> Command:
    """Add the flags that say where to run. The function gets `placement`, a dict of `kvport.load`'s arguments."""
    return gathered(function, "placement", _PLACEMENT, _SECTION)


def generating_model_options(function: Command) -> Command:
    """Add the flags of `model_options`, and --draft."""
    return gathered(function, "placement", _PLACEMENT | _DRAFT, _SECTION)
