"""Tests the settings that no checkpoint stores, by building the model with other values for them.

Trained weights predict best under the settings that they were trained with. If another number of heads, or a switch
the other way, does clearly better on the script's own batch, then the script lacks a flag of the training run.
"""

import copy
from collections.abc import Collection, Iterator, MutableMapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvport_models.errors import LoadError, Remedy, listed
from kvport_models.limits import budget
from kvport_models.options import LoadOptions
from kvport_models.own.calling import Adapter
from kvport_models.own.held import fields_of
from kvport_models.own.replica import replica
from kvport_models.own.script.flags import Flags
from kvport_models.setting_names import concerns_model, meaning, synonym
from kvport_models.stored_loss import Batch, token_losses

_TOKENS = 1024
_MOST_WORK = 1 << 39
"""Weights times tokens, of all the trials together."""
_MOST_TRIALS = 40
_GAIN, _GAIN_OF_A_NUMBER, _STANDARD_ERRORS = 0.02, 0.25, 5
"""In nats. A scale or a size may do a little better by chance, in a model that has not trained for long."""


class _Rival(NamedTuple):
    holder: str | None
    """The constructor's argument that holds the setting, if that is a config."""
    name: str
    value: Any
    own: Any


def check(
    adapter: Adapter,
    arguments: dict[str, Any],
    flags: Flags,
    stored: Collection[str],
    batch: Batch,
    options: LoadOptions,
) -> list[str]:
    """Refuse a model that does clearly better with another value among its constructor's `arguments`.

    `stored` are the meanings of the settings that have other evidence. Call this under `running.guarded`.
    """
    length = min(batch.ids.shape[1], _TOKENS // 2)
    batch = replace(
        batch, ids=batch.ids[: _TOKENS // length, :length], targets=batch.targets[: _TOKENS // length, :length]
    )
    work = batch.ids.numel() * sum(weight.numel() for weight in adapter.parameters())
    rivals = [
        one for one in _rivals(arguments, flags) if meaning(one.name) not in stored and not options.ignores(one.name)
    ]
    rivals = sorted(rivals, key=lambda one: (meaning(one.name) != "heads", _is_number(one)))
    rivals = rivals[: min(_MOST_TRIALS, _MOST_WORK // max(work, 1))]
    if not rivals or len(own := _losses(adapter, batch)) < 16:
        return []
    results = [(one, losses) for one in rivals if len(losses := _trial(adapter, arguments, one, batch)) == len(own)]
    # A model that does no better than the tokens' frequencies has learned nothing that a setting could spoil.
    counts = batch.targets[batch.targets >= 0].unique(return_counts=True)[1]
    untrained = float(torch.special.entr(counts / counts.sum()).sum())
    better = [(one, losses) for one, losses in results if losses.mean() < untrained and _is_better(one, own - losses)]
    if better:
        best, losses = min(better, key=lambda result: float(result[1].mean()))
        given = flags.that_give(synonym(best.name, flags.actions) or best.name, best.value)
        way_out = f"{' '.join(given)} after --" if given else "the flags of the training run"
        raise LoadError(
            f"The model is not built as it was trained: on the script's first batch its loss is {own.mean():.2f} with "
            f"{best.name}={best.own!r}, and {losses.mean():.2f} with {best.name}={best.value!r}. Give the script "
            f"{way_out}, or give --ignore-setting {best.name} if {best.own!r} is meant.",
            Remedy(script_args=given) if given else None,
        )
    tried = list(dict.fromkeys(one.name for one, losses in results if not torch.allclose(losses, own)))
    if not tried or own.mean() >= untrained:
        return []
    return [f"On the script's first batch, other values of {listed(tried)} do not predict clearly better."]


def _rivals(arguments: dict[str, Any], flags: Flags) -> Iterator[_Rival]:
    places = {None: arguments, **{name: fields_of(value) for name, value in arguments.items()}}
    for holder, place in places.items():
        for name, own in place.items():
            if isinstance(name, str) and not name.startswith("_") and concerns_model(name):
                action = next(iter(flags.actions.get(synonym(name, flags.actions) or "", ())), None)
                others = _other_values(name, own, getattr(action, "choices", None), action is not None)
                yield from (_Rival(holder, name, value, own) for value in others if value != own)


def _other_values(name: str, own: Any, choices: Any, has_flag: bool) -> list[Any]:
    if isinstance(own, bool):
        return [not own]
    if choices is not None and isinstance(own, int | float | str):
        return [choice for choice in islice(choices, 8) if type(choice) is type(own)]
    if type(own) is int and meaning(name) == "heads":
        return (
            sorted((1, 2, 3, 4, 6, 8, 12, 16, 32), key=lambda heads: max(heads / own, own / heads)) if own > 0 else []
        )
    if type(own) in (int, float) and own > 0 and has_flag and meaning(name) not in ("width", "layers"):
        factors = (0.01, 0.1, 10, 100) if meaning(name) == "rope_base" else (0.25, 0.5, 2, 4)
        return [type(own)(own * factor) for factor in factors]
    return []


def _is_number(rival: _Rival) -> bool:
    return type(rival.own) in (int, float) and meaning(rival.name) != "heads"


def _trial(adapter: Adapter, arguments: dict[str, Any], rival: _Rival, batch: Batch) -> Tensor:
    """The losses of the same weights in the rival model. Empty, if they do not fit it."""
    model = adapter.model
    with suppress(Exception, SystemExit), budget(model.state_dict()):  # The model's own code may raise anything.
        changed = {
            rival.holder or rival.name: _changed(arguments[rival.holder], rival) if rival.holder else rival.value
        }
        other: nn.Module = replica(type(model)(**arguments | changed))
        other.load_state_dict(model.state_dict())
        return _losses(Adapter(other.eval(), adapter.convention), batch)
    return torch.zeros(0)


def _changed(config: Any, rival: _Rival) -> Any:
    if isinstance(config, type):
        return type(config.__name__, (config,), {rival.name: rival.value})
    if isinstance(config, tuple):
        return config._replace(**{rival.name: rival.value})  # type: ignore[attr-defined]
    config = copy.deepcopy(config)
    if isinstance(config, MutableMapping):
        config[rival.name] = rival.value
    else:
        object.__setattr__(config, rival.name, rival.value)
    return config


def _losses(adapter: Adapter, batch: Batch) -> Tensor:
    return torch.cat([torch.zeros(0), *token_losses(adapter, batch)])


def _is_better(rival: _Rival, gains: Tensor) -> bool:
    noise = _STANDARD_ERRORS * float(gains.std()) / len(gains) ** 0.5
    return float(gains.mean()) > max(noise, _GAIN_OF_A_NUMBER if _is_number(rival) else _GAIN)
