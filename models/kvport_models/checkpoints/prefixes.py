"""Removes the prefixes that compilers, parallel wrappers and trainers put before the names of weights."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")
_PREFIXES = re.compile(r"^((module|_orig_mod)\.)+|(?<![^.])(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
_MAX_WRAPPERS = 8


def clean_name(name: str) -> str:
    """Return a tensor's name without what torch.compile and the parallel wrappers add."""
    return _PREFIXES.sub("", name)


def dropped_prefixes(names: Collection[str]) -> list[str]:
    """Return the prefixes that `clean_name` drops from these names."""
    return sorted({match[0] for name in names for match in _PREFIXES.finditer(name)})


def shared_prefixes(names: Collection[str]) -> list[str]:
    """Return the prefixes that most names have, from the empty one to the longest: "", "net.", "net.module."."""
    paths = [name.split(".", _MAX_WRAPPERS)[:-1] for name in names]
    counts = Counter(".".join(path[:depth]) + "." for path in paths for depth in range(1, len(path) + 1))
    return ["", *sorted((prefix for prefix, count in counts.items() if 2 * count > len(names)), key=len)]


def without_prefix(weights: Mapping[str, T], prefix: str, added: str = "") -> dict[str, T]:
    """Replace `prefix` with `added` in the names that have it. If two names would become one, none changes."""
    renamed = {
        added + clean_name(name.removeprefix(prefix)) if name.startswith(prefix) else name: value
        for name, value in weights.items()
    }
    return renamed if len(renamed) == len(weights) else dict(weights)


def align_names(weights: Mapping[str, T], wanted: Collection[str]) -> dict[str, T]:
    """Return the weights under the prefix that makes the most of their names `wanted`.

    A trainer may have saved a wrapper around the model, or the model inside the wrapper that it trained.
    """
    best, most = dict(weights), sum(name in wanted for name in weights)
    for added in shared_prefixes(wanted) if most < len(weights) else ():
        for prefix in shared_prefixes(weights):
            renamed = without_prefix(weights, prefix, added)
            if (matches := sum(name in wanted for name in renamed)) > most:
                best, most = renamed, matches
    return best
