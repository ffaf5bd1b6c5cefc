"""Defines the options with which a source is loaded."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from kvport_common.errors import KvportError, Remedy

_FLAGS = {"overrides": "--set", "defaults": "--default", "script_args": "What follows --"}
_FOR_EVERY_SOURCE = {"tokenizer", "context", "bos_token_id", "eos_token_id", "defaults", "chat_template"}
FILE_OPTIONS = frozenset({"weights", "revision", "subfolder"})
"""The options that say which weights to read, whatever their family."""


@dataclass(frozen=True)
class LoadOptions:
    """The loading flags of `kvport export`, under the same names. `overrides` is --set and `defaults` is --default."""

    tokenizer: str | Path | object | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    model_config: str | None = None
    config: str | Path | None = None
    context: int | None = None
    base_model: str | Path | None = None
    qconfig: str | Path | None = None
    allow_missing: tuple[str, ...] = ()
    ignore_key: tuple[str, ...] = ()
    bos_token_id: int | None = None
    eos_token_id: tuple[int, ...] = ()
    defaults: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    script: str | Path | None = None
    script_args: tuple[str, ...] = ()
    weights: str | None = None
    revision: str | None = None
    subfolder: str | None = None
    chat_template: str | None = None
    """The template's text."""
    family: str | None = None
    logits: str | None = None
    ignore_setting: tuple[str, ...] = ()

    def ignores(self, setting: str) -> bool:
        """Return whether --ignore-setting lets this stored setting, or stored loss, disagree with the model."""
        return any(fnmatchcase(setting, glob) for glob in self.ignore_setting)

    def require_only(self, accepted: Collection[str], source: str) -> None:
        """Refuse the options that would have no effect on `source`."""
        for name in (f.name for f in fields(self)):
            if getattr(self, name) and name not in accepted and name not in _FOR_EVERY_SOURCE:
                flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
                raise KvportError(f"{flag} does not apply to {source}. Leave it out.", Remedy(**dict.fromkeys([name])))
