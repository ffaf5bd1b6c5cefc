"""A model's settings: those stored in the checkpoint or given by --config, and then --set."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvport_models.checkpoint import Checkpoint
from kvport_models.errors import LoadError, nearest
from kvport_models.limits import MAX_LAYERS, MAX_SIZE
from kvport_models.options import LoadOptions
from kvport_models.reading.formats import read_settings

Size = Annotated[int, Field(gt=0, le=MAX_SIZE)]
Count = Annotated[int, Field(ge=0, le=MAX_LAYERS)]
Layers = Annotated[int, Field(gt=0, le=MAX_LAYERS)]

_PLACES = ("config.model", "model_args", "model_config", "config", "cfg", "hyper_parameters", "hparams", "args")


class Settings(BaseModel):
    """The base of a family's typed settings."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False, defer_build=True)


S = TypeVar("S", bound=Settings)


def stored_settings(checkpoint: Checkpoint, options: LoadOptions) -> dict[str, Any]:
    """The settings before --set."""
    if options.config:
        given = read_settings(Path(options.config))
        return _at(given, "model") or _at(given, "model_args") or given
    return next(filter(None, (_at(checkpoint.contents, place) for place in _PLACES)), {})


def parse(kind: type[S], stored: dict[str, Any], overrides: dict[str, Any]) -> S:
    """Typed settings, or an error that names each one that is missing or impossible."""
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
        raise LoadError(f"The settings cannot work: {'; '.join(problems)}. Use --set KEY=VALUE.") from error


def check_names(overrides: Collection[str], known: Collection[str]) -> None:
    """Refuse a --set that would change nothing."""
    for name in overrides:
        if name not in known:
            raise LoadError(f"--set {name}: this model has no such setting{nearest(name, known)}.")


def require(condition: object, problem: str) -> None:
    """Refuse settings that contradict each other."""
    if not condition:
        raise LoadError(f"The settings cannot work: {problem}.")


def _at(values: Any, place: str) -> dict[str, Any]:
    for key in place.split("."):
        values = values.get(key) if isinstance(values, dict) else None
    return {str(name): value for name, value in values.items()} if isinstance(values, dict) else {}
