"""Reads a model's settings from the checkpoint or from --config, applies --set, and validates them."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import is_tensor

from kvport_common.errors import KvportError, Remedy, listed, nearest
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.checkpoints.formats import read_settings
from kvport_models.checkpoints.limits import MAX_LAYERS, MAX_SIZE
from kvport_models.options import LoadOptions
from kvport_models.settings.names import affects_logits, canonical_name, is_on, words

Size = Annotated[int, Field(gt=0, le=MAX_SIZE)]
Count = Annotated[int, Field(ge=0, le=MAX_LAYERS)]
Layers = Annotated[int, Field(gt=0, le=MAX_LAYERS)]

_PLACES = (
    *("config.model", "model_args", "model_config", "config", "cfg", "hyper_parameters", "hparams", "args"),
    *("model_cfg", "model_kwargs", "model_params", "hyperparameters", "settings", "params", "opt", "train_args"),
)
_FILES = ("config.json", "model_config.json", "args.json", "params.json", "hparams.json", "hparams.yaml")
_OF_AN_ADAPTER = re.compile(r"(^|_)(rs|q)?lora")
"""An adapter's settings are no sign of a fork: it shows in the tensors, and is merged by those settings."""


class Settings(BaseModel):
    """The base of a family's typed settings."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False, defer_build=True)


S = TypeVar("S", bound=Settings)


def stored_settings(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Any]:
    """Return the model's settings as they are stored, before --set."""
    if options.config:
        given = read_settings(Path(options.config))
        return _at(given, "model") or _at(given, "model_args") or given
    return next(iter(sections(checkpoint, options).values()), {})


def sections(checkpoint: Checkpoint, options: LoadOptions, beside: bool = False) -> dict[str, dict[str, Any]]:
    """Return every stored dict of settings, by its key. The one that `stored_settings` returns is first.

    With `beside`, a checkpoint that holds none may have them in files of usual names in its folders.
    """
    if options.config:
        return {str(options.config): stored_settings(checkpoint, options)}
    found = {place: section for place in _PLACES if (section := _at(checkpoint.contents, place))}
    if not any(map(_gives_sizes, found.values())):
        others = dict(_sections_with_sizes(checkpoint.contents))
        found |= others if len(others) == 1 else {}  # A second one may be a teacher's.
    if beside and not found:
        for file in filter(None, map(checkpoint.beside, _FILES)):
            with suppress(KvportError):  # A file of such a name may have nothing to do with the model.
                if section := stored_settings(checkpoint, replace(options, config=file)):
                    found[file.name] = section
    return found


def top_level_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the numbers, and the strings that may affect the logits, stored directly beside the weights."""
    return {
        str(name): value
        for name, value in checkpoint.contents.items()
        if isinstance(value, int | float) or (isinstance(value, str) and affects_logits(str(name)))
    }


def _gives_sizes(section: dict[str, Any]) -> bool:
    return any(
        type(value) is int and canonical_name(name) in ("heads", "layers", "width") for name, value in section.items()
    )


def _sections_with_sizes(contents: dict[Any, Any], depth: int = 2) -> Iterator[tuple[str, dict[str, Any]]]:
    """Find the model's settings under a key of any name, by the usual names of its sizes."""
    for key in contents:
        section = _at(contents, key) if isinstance(key, str) else {}
        if "_modules" in section:  # A module that was pickled whole.
            continue
        if _gives_sizes(section):
            yield key, section
        elif depth > 1:
            yield from ((f"{key}.{inner}", found) for inner, found in _sections_with_sizes(section, depth - 1))


def is_model_section(place: str) -> bool:
    """Return whether the section of this key holds the model's settings alone, and none of the trainer's."""
    return place == "config.model" or (place in _PLACES and place.startswith("model_"))


def refuse_fork(
    original: str, known: Collection[str], stored: dict[str, dict[str, Any]], options: LoadOptions
) -> dict[str, Any]:
    """Refuse `stored` sections with a setting that is switched on, and that the family's code does not have.

    Returns the --set values, without those that only switch such a setting off.
    """
    unknown = {
        name: value
        for place, section in stored.items()
        for name, value in section.items()
        if name not in known and affects_logits(name, in_model_section=is_model_section(place))
        if not _OF_AN_ADAPTER.search(words(name))
    }
    cleared = {name for name, value in options.overrides.items() if name in unknown and not value}
    on = [name for name, value in unknown.items() if is_on(value) and name not in cleared and not options.ignores(name)]
    if on:
        raise KvportError(
            f"{original} has no setting {listed(on)}, so this checkpoint comes from a fork or another version, whose "
            "forward pass kvport cannot know. Name the code that trained it with --script FILE.py or "
            "--model FILE.py:Name. If a setting changes no logit, give --ignore-setting NAME.",
            Remedy(script="SCRIPT.py"),
        )
    return {name: value for name, value in options.overrides.items() if name not in cleared}


def parse(kind: type[S], stored: dict[str, Any], overrides: dict[str, Any]) -> S:
    """Return typed settings, or raise an error that names each one that is missing or impossible."""
    check_names(overrides, kind.model_fields)
    try:
        return kind.model_validate({**stored, **overrides})
    except ValidationError as error:
        problems = [
            f"{problem['loc'][0]} is not stored in the checkpoint"
            if problem["type"] == "missing"
            else f"{problem['loc'][0]}: {problem['msg'].lower()}"
            for problem in error.errors()[:8]
        ]
        remedy = Remedy(overrides={str(problem["loc"][0]): "VALUE" for problem in error.errors()[:8]})
        raise KvportError(f"The settings cannot work: {'; '.join(problems)}. Use --set KEY=VALUE.", remedy) from error


def check_names(overrides: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuse a --set that would change nothing."""
    for name in overrides:
        if name not in known:
            meant = dict.fromkeys(get_close_matches(name[:200], list(known), n=1, cutoff=0.8), overrides[name])
            raise KvportError(
                f"--set {name}: this model has no such setting{nearest(name, known)}.",
                Remedy(overrides={name: None, **meant}),
            )


def require(condition: object, problem: str, *settings: str) -> None:
    """Refuse settings that contradict each other. The remedy offers --set for those named in `settings`."""
    if not condition:
        remedy = Remedy(overrides=dict.fromkeys(settings, "N")) if settings else None
        raise KvportError(f"The settings cannot work: {problem}.", remedy)


def _at(values: Any, place: str) -> dict[str, Any]:
    for key in place.split("."):
        values = values.get(key) if isinstance(values, dict) else None
    if not isinstance(values, dict) or "param_groups" in values or (values and all(map(is_tensor, values.values()))):
        return {}  # An optimizer's state or weights may have one of these keys too.
    return {str(name): value for name, value in values.items()}
