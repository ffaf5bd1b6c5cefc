"""Loads weights strictly: every tensor is used or known to be ignorable, and none is missing."""

from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from kvport_common.errors import KvportError, Remedy, listed, nearest
from kvport_common.mapped import copy_on_disk, is_large
from kvport_models.checkpoints.checkpoint import tensor_identity
from kvport_models.checkpoints.limits import size_limit
from kvport_models.checkpoints.prefixes import align_names, clean_name
from kvport_models.options import LoadOptions

M = TypeVar("M", bound=nn.Module)
_SHOWN = 6
_SCRIPT_FLAG = Remedy(script_args=("--FLAG=VALUE",))


def assemble(make: Callable[[], M], weights: dict[str, Tensor], options: LoadOptions) -> tuple[M, list[str]]:
    """Build a built-in family's module around `weights`, with no initialisation. Returns it with the notes."""
    with torch.device("meta"), size_limit(weights):
        module = make()
    expected = module.state_dict()
    refuse_quantized(weights, expected)
    unused = [name for name in weights if name not in expected and not is_mask(name, weights[name])]
    notes = check_keys([name for name in expected if name not in weights], unused, weights, expected, options)
    check_shapes((name, weights[name].shape, tensor.shape) for name, tensor in expected.items())
    module.load_state_dict(as_parameters({name: weights[name] for name in expected}), assign=True)
    return module.eval().requires_grad_(False), notes


def copy_weights_into(module: nn.Module, weights: dict[str, Tensor], options: LoadOptions) -> list[str]:
    """Copy `weights` into a module that the user's code has built. Returns the notes for the report."""
    expected = {name: value for name, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    own_names = {clean_name(name): name for name in expected}
    weights = {own_names.get(name, name): tensor for name, tensor in align_names(weights, own_names).items()}
    weights = {name: tensor for name, tensor in weights.items() if not _is_stale(module, expected, name, tensor)}
    refuse_quantized(weights, expected)
    shared = [name for name in expected if name in weights and not nn.parameter.is_lazy(expected[name])]
    check_shapes(((name, weights[name].shape, expected[name].shape) for name in shared), bool(options.script))
    filled = _check_ties(expected, weights)
    result = module.load_state_dict(weights, strict=False)
    missing = [name for name in result.missing_keys if name in expected and id(expected[name]) not in filled]
    missing = [
        name
        for name in missing
        if not (_is_mask_buffer(name, expected[name]) or _is_cache_buffer(name, expected[name]))
    ]
    return check_keys(missing, result.unexpected_keys, weights, expected, options)


def check_keys(
    missing: Iterable[str],
    unused: Iterable[str],
    stored: Collection[str],
    wanted: Collection[str],
    options: LoadOptions,
) -> list[str]:
    """Refuse the missing and unused tensors that no option allows, and return notes on those that one does."""
    allowed, missing = _split(missing, options.allow_missing)
    ignored, unused = _split(unused, options.ignore_key)
    if missing or unused:
        lines = ["The checkpoint does not fit the model."]
        lines += _lines("Missing", missing, unused or stored) + _lines("Unused", unused, missing or wanted)
        remedy = None if options.base_model else Remedy(script="SCRIPT.py")
        if options.script:
            lines.append("Give the script the flags of the training run, after --.")
            remedy = _SCRIPT_FLAG
        elif options.model:
            lines.append("Check the settings (--set), or let the training script build the model (--script).")
        else:
            lines.append(
                "Check the settings (--set), or name the code that wrote the checkpoint (--script or --model)."
            )
        if missing:
            lines.append("With your own code, --allow-missing GLOB keeps the initial values of missing tensors.")
        if unused:
            lines.append("--ignore-key GLOB skips unused tensors.")
        raise KvportError("\n".join(lines), remedy)
    notes = {"--allow-missing left these at their initial values": allowed, "--ignore-key skipped": ignored}
    return [f"{what}: {listed(names, 200)}." for what, names in notes.items() if names]


def refuse_quantized(weights: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Refuse integer codes, and 8-bit floats beside scales, where the model has floats.

    A cast would lose the scales.
    """
    scaled = any("scale" in name for name in weights if name not in expected)
    for name, tensor in weights.items():
        coded = tensor.itemsize == 1 and scaled if tensor.is_floating_point() else not tensor.is_complex()
        wants_floats = expected[name].is_floating_point() if name in expected else name.endswith(".weight")
        if coded and wants_floats and tensor.ndim and not is_mask(name, tensor):
            raise KvportError(
                f"{name} is stored as {tensor.dtype}, where the model has floats, so the checkpoint is quantized. "
                "Export the float original, with --precision int8 or int4 for a small file.",
                Remedy(source="FLOAT_ORIGINAL"),
            )


def check_shapes(tensors: Iterable[tuple[str, Any, Any]], by_script: bool = False) -> None:
    """Refuse each (name, stored shape, wanted shape) whose shapes differ."""
    wrong = [f"{name} is {list(has)} and should be {list(wants)}" for name, has, wants in tensors if has != wants]
    if wrong:
        way_out = "Give the script the flags of the training run, after --" if by_script else "Correct them with --set"
        remedy = _SCRIPT_FLAG if by_script else Remedy(overrides={"KEY": "VALUE"})
        raise KvportError(f"The checkpoint does not fit the settings: {listed(wrong, 3)}. {way_out}.", remedy)


def tied(weights: dict[str, Tensor], *names: str) -> dict[str, Tensor]:
    """Return the weights with a tied tensor under each of its `names`. A safetensors file keeps only one of them."""
    stored = next((weights[name] for name in names if name in weights), None)
    return weights if stored is None else {**dict.fromkeys(names, stored), **weights}


def is_mask(name: str, tensor: Tensor) -> bool:
    """Return whether this is a causal mask, which some versions of a model store and others make as they go."""
    if name.endswith(".masked_bias"):
        return tensor.numel() == 1
    if name.endswith("weight") or tensor.ndim < 2 or not 1 < tensor.shape[-1] ** 2 == tensor.numel():
        return False
    square = tensor.reshape(tensor.shape[-1], -1)
    below = torch.ones_like(square, dtype=torch.bool).tril()
    seen, hidden = square[0, 0], square[0, -1]
    return bool(seen != hidden) and bool(seen == 0 or hidden == 0) and torch.equal(square, seen.where(below, hidden))


def as_parameters(weights: Mapping[str, Tensor]) -> dict[str, nn.Parameter]:
    """Return float32 copies that no longer depend on the file, which a trainer may overwrite at any time.

    Equal matrices become one parameter: a cast or a move between devices before saving unties tied weights.
    """
    made: dict[Any, nn.Parameter] = {}
    alike: dict[Any, list[nn.Parameter]] = {}
    large = is_large(weights.values())
    for name, tensor in weights.items():
        if tensor_identity(tensor) in made:
            continue
        if not tensor.is_floating_point():
            raise KvportError(f"{name} is stored as {tensor.dtype}, where the model has floats. Give float weights.")
        copy = copy_on_disk(tensor) if large else tensor.to(torch.float32, copy=True).contiguous()
        value = nn.Parameter(copy, requires_grad=False)
        if not value.sum().isfinite():
            raise KvportError(
                f"{name} holds NaN or infinite values. Use a checkpoint from before the training diverged."
            )
        twins = alike.setdefault((value.shape, *value.flatten()[:8].tolist()), []) if value.ndim > 1 else []
        twins.append(value)
        made[tensor_identity(tensor)] = _first_equal(twins)
    return {name: made[tensor_identity(tensor)] for name, tensor in weights.items()}


def _first_equal(twins: list[nn.Parameter]) -> nn.Parameter:
    """Return the first of `twins` that equals the last. If that is an earlier one, the last is dropped."""
    first = next(twin for twin in twins if twin is twins[-1] or torch.equal(twin, twins[-1]))
    if first is not twins[-1]:
        twins.pop()
    return first


def _is_cache_buffer(name: str, tensor: Tensor) -> bool:
    """Return whether this is an empty KV cache, which a sampling script adds to the model that was trained."""
    return not isinstance(tensor, nn.Parameter) and "cache" in name and not tensor.any()


def _is_mask_buffer(name: str, tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and is_mask(name, tensor)


def _is_stale(module: nn.Module, expected: dict[str, Tensor], name: str, tensor: Tensor) -> bool:
    """Return whether a stored tensor is a mask or a table that the module has made for itself."""
    if name in expected:
        return _is_mask_buffer(name, expected[name]) and tensor.shape != expected[name].shape and is_mask(name, tensor)
    try:
        own = module.get_buffer(name)
    except AttributeError:
        own = None
    if own is not None and own.shape == tensor.shape and torch.allclose(own.to(tensor.dtype), tensor, atol=1e-6):
        return True
    return is_mask(name, tensor)


def _check_ties(expected: dict[str, Tensor], weights: dict[str, Tensor]) -> Collection[int]:
    """Refuse two values for one tied tensor. Returns the ids of the module's tensors that have a value."""
    first: dict[int, str] = {}
    for name in (name for name in expected if name in weights):
        other = first.setdefault(id(expected[name]), name)
        if (
            tensor_identity(weights[other]) != tensor_identity(weights[name])
            and not (weights[other] == weights[name]).all()
        ):
            raise KvportError(f"The model ties {name} to {other}, but their stored values differ. Check its settings.")
    return first


def _split(names: Iterable[str], globs: Collection[str]) -> tuple[list[str], list[str]]:
    matched = {name: any(fnmatchcase(name, glob) for glob in globs) for name in sorted(names)}
    return [name for name in matched if matched[name]], [name for name in matched if not matched[name]]


def _lines(title: str, names: list[str], others: Collection[str]) -> list[str]:
    lines = [f"  {title}: {name}{nearest(name, others)}" for name in names[:_SHOWN]]
    return [*lines, f"  {title}: {len(names) - _SHOWN} more"] if len(names) > _SHOWN else lines
