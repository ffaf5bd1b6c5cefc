"""Finds the state dicts among all that a trainer saved, and chooses one."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from kvport_common.errors import KvportError, Remedy, listed
from kvport_models.checkpoints.values import Opaque

StateDict = dict[str, Tensor]

STATE_DICT_KEYS = ("model_state_dict", "state_dict", "model", "model_state", "module", "net", "weights")
OPTIMIZER = re.compile(r"optim|^opt$")
JOIN_SHARDS = (
    "Join the ranks' shards first: save from torch.distributed.checkpoint.state_dict.get_model_state_dict(model, "
    "options=StateDictOptions(full_state_dict=True)), or with torch.distributed.checkpoint.save and give its folder."
)
_AVERAGED = re.compile(r"(?i)(?<![a-z])(ema|swa|avg|averaged|shadow)(?![a-z])")
_AVERAGING_COUNTERS = ("n_averaged", "initted", "step", "num_updates", "decay")
_DEPTH = 4


def choose_state_dict(contents: dict[Any, Any], key: str | None, path: Path) -> tuple[str, StateDict, list[str]]:
    """Return the chosen state dict's key, its tensors, and a note if the file holds others like it."""
    _refuse_one_shard(contents, path)
    found = {name: part for outer, whole in _state_dicts(contents, ()) for name, part in _split_averages(outer, whole)}
    if not found:
        return "", {}, []
    chosen = _named(found, key, path) if key else _likeliest(found, path)
    weights = found[chosen]
    if _AVERAGED.search(chosen):
        weights = {name: tensor for name, tensor in weights.items() if name not in _AVERAGING_COUNTERS}
    others = [name for name in found if name != chosen and 2 * _size(found[name]) > _size(weights)]
    note = f"The weights are those under {_shown(chosen)}. The file also holds {listed([*map(_shown, others)])}"
    return chosen, weights, [f"{note}, which --weights KEY chooses."] if others else []


def _state_dicts(values: dict[Any, Any], keys: tuple[str, ...]) -> Iterator[tuple[str, StateDict]]:
    """Yield each state dict with its dotted key. Those under the usual keys come first."""
    if "_modules" in values:
        yield from [(".".join(keys), weights)] if _has_matrix(weights := dict(_module_tensors(values))) else ()
        return
    if "param_groups" in values or len(keys) > _DEPTH:
        return
    inner = {str(key): value for key, value in values.items() if isinstance(value, dict)}
    for key in (key for key in STATE_DICT_KEYS if key in inner):
        yield from _state_dicts(inner[key], (*keys, key))
    tensors = {name: value for name, value in values.items() if isinstance(name, str) and isinstance(value, Tensor)}
    is_adapter = any(name.startswith("base_model.") for name in tensors)  # Some kinds have only vectors.
    if _has_matrix(tensors) or is_adapter:
        yield ".".join(keys), tensors
    for key in (key for key in inner if key not in STATE_DICT_KEYS and not OPTIMIZER.search(key)):
        yield from _state_dicts(inner[key], (*keys, key))


def _has_matrix(tensors: StateDict) -> bool:
    """Return whether these may be weights. A loss or a random generator's state is a tensor too."""
    return any(tensor.ndim > 1 for tensor in tensors.values())


def _module_tensors(module: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield what state_dict() would give for a module that was pickled whole."""
    transient = module.get("_non_persistent_buffers_set")
    for kind in ("_parameters", "_buffers", "_modules"):
        for name, value in module[kind].items() if isinstance(module.get(kind), dict) else ():
            if isinstance(value, dict):
                yield from _module_tensors(value, f"{prefix}{name}.")
            elif isinstance(value, Tensor) and not (isinstance(transient, tuple) and name in transient):
                yield f"{prefix}{name}", value


def _split_averages(key: str, weights: StateDict) -> Iterator[tuple[str, StateDict]]:
    """Split a state dict that holds a model and its average side by side, as `model.*` and `ema.*`."""
    groups: dict[str, StateDict] = {}
    for name, tensor in weights.items():
        owner, _, inner = name.partition(".")
        groups.setdefault(owner, {})[inner] = tensor
    large = [owner for owner, group in groups.items() if 3 * _size(group) >= _size(weights) and "" not in group]
    averaged = [owner for owner in large if _AVERAGED.search(owner) and len(groups[owner]) > 2]
    if not averaged:
        yield key, weights
        return
    rest = {name: tensor for name, tensor in weights.items() if name.partition(".")[0] not in averaged}
    plain = [owner for owner in large if owner not in averaged]
    if _has_matrix(rest) and not (plain and _AVERAGED.search(key)):
        yield key, rest
        plain = []
    for owner in (*plain, *averaged):
        yield from _split_averages(f"{key}.{owner}".lstrip("."), groups[owner])


def _named(found: dict[str, StateDict], key: str, path: Path) -> str:
    matches = [key] if key in found else [name for name in found if f".{key}." in f".{name}."]
    if len(matches) != 1:
        raise KvportError(
            f"{path} holds weights under {listed([*map(_shown, found)])}. Name one with --weights KEY.",
            Remedy(weights="KEY"),
        )
    return matches[0]


def _likeliest(found: dict[str, StateDict], path: Path) -> str:
    """Choose the first under a usual key, or else the largest, and a plain one before an average."""
    if usual := [name for name in found if all(part in ("", *STATE_DICT_KEYS) for part in name.split("."))]:
        return usual[0]
    ranks = {name: (not _AVERAGED.search(name), _size(weights)) for name, weights in found.items()}
    best = [name for name in found if ranks[name] == max(ranks.values())]
    if len(best) > 1:
        raise KvportError(
            f"{path} holds several sets of weights: {listed(best)}. Name one with --weights KEY.", Remedy(weights="KEY")
        )
    return best[0]


def _refuse_one_shard(values: dict[Any, Any], path: Path, depth: int = 0) -> None:
    """Refuse a sharded FSDP state dict, known by its DTensors, ShardedTensors or flat parameters."""
    for key, value in values.items():
        sharded = isinstance(value, Opaque) and re.search(r"_rebuild_wrapper_subclass|ShardedTensor|DTensor", value)
        if sharded or str(key).endswith("_flat_param"):
            raise KvportError(f"{path} holds one rank's shard of the weights. {JOIN_SHARDS}")
        if isinstance(value, dict) and key in STATE_DICT_KEYS and depth < _DEPTH:
            _refuse_one_shard(value, path, depth + 1)


def _size(weights: StateDict) -> int:
    return sum(tensor.numel() for tensor in weights.values())


def _shown(key: str) -> str:
    return key or "the top level"
