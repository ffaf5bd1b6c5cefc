"""Holds what the loader and the tracer both need when they call a model's own code."""

import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

_wrapper_folders: tuple[str, ...] = ()


def declare_wrappers(folder: Path) -> None:
    """Declare that the code in this folder only wraps a model, so that messages name the model's lines instead."""
    global _wrapper_folders
    _wrapper_folders += (f"{folder}{os.sep}",)


def is_wrapper(file_name: str) -> bool:
    """Return whether the source file is in a folder that was passed to `declare_wrappers`."""
    return file_name.startswith(_wrapper_folders)


@contextmanager
def preserved(module: "nn.Module") -> Iterator[None]:
    """Undo whatever the block stores on the module, such as a cache or a position, so that every call starts alike.

    It restores the attributes of each submodule, and the entries of those that are dicts or lists. Parameters and
    buffers are such entries. The values inside tensors are not restored.
    """
    attributes = [(vars(part), dict(vars(part))) for part in module.modules()]
    containers = [
        (value, copy(value))
        for _, saved in attributes
        for value in saved.values()
        if type(value) in (dict, OrderedDict, list)
    ]
    try:
        yield
    finally:
        for container, contents in [*attributes, *containers]:
            container.clear()
            if isinstance(container, dict):
                container.update(contents)
            else:
                container.extend(contents)
