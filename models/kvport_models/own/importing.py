"""Imports the source that the user names. This is the only way that a checkpoint's code ever runs."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from kvport_models.errors import LoadError, explained, nearest


def import_named(reference: str, flag: str) -> Callable[..., Any]:
    """The class or function that FILE.py:Name or package.module:Name refers to."""
    place, _, name = reference.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise LoadError(f"{flag} {reference} must have the form FILE.py:Name or package.module:Name.")
    _make_importable(Path.cwd())
    with explained(f"{flag}: {place} cannot be imported", "What it imports must be installed, or on PYTHONPATH."):
        module = _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise LoadError(f"{flag}: {place} has no class or function {name}{nearest(name, vars(module))}.")
    return found


def _make_importable(folder: Path) -> None:
    """The folder stays on the path, since a forward pass may import too."""
    if str(folder) in sys.path:
        sys.path.remove(str(folder))
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _import_file(given: Path) -> ModuleType:
    path = given.expanduser().resolve()
    if not path.is_file():
        raise LoadError(f"There is no file {given}. Check the path.")
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    _make_importable(root)  # Above any package that the file is in, so that its relative imports work.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Last, so that a package's tokenizers.py hides no library.
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if "." not in path.stem:
        module = importlib.import_module(name)
        if _comes_from(module, path):
            return module
    return _import_apart(path)


def _comes_from(module: ModuleType, path: Path) -> bool:
    return os.path.realpath(getattr(module, "__file__", None) or "") == str(path)


def _import_apart(path: Path) -> ModuleType:
    """Import a file whose name is taken by another module, as a second model.py is."""
    name = "kvport_own_" + os.fsencode(path).hex()
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)  # Dataclasses look their module up as they are made.
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
