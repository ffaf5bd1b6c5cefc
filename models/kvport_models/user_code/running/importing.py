"""Imports the source that the user names. Call this under `running.guarded`."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.optim import Optimizer

from kvport_common.errors import KvportError, Remedy, explained, nearest
from kvport_models.user_code.running.stopping import stopping


def import_named(reference: str, flag: str) -> Callable[..., Any]:
    """Import the class or function that FILE.py:Name or package.module:Name refers to."""
    found = import_defined(reference, flag)
    if not callable(found):
        raise KvportError(
            f"{flag} {reference} is a {type(found).__name__}, and not a class or function.", _naming(flag)
        )
    return found


def import_defined(reference: str, flag: str) -> Any:
    """Import whatever FILE.py:Name or package.module:Name refers to."""
    place, _, name = reference.rpartition(":")
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise KvportError(
            f"{flag} {reference} must have the form FILE.py:Name or package.module:Name.",
            _naming(flag, f"{reference}:Name" if reference.endswith(".py") else "FILE.py:Name"),
        )
    _put_first(Path.cwd())
    with explained(f"{flag}: {place} cannot be imported", "What it imports must be installed, or on PYTHONPATH."):
        module = _import_until_training(place, name.partition(".")[0])
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is None:
        raise KvportError(
            f"{flag}: {place} has no class or function {name}{nearest(name, vars(module))}.",
            _naming(flag, f"{place}:Name"),
        )
    return found


def _naming(flag: str, reference: str = "FILE.py:Name") -> Remedy:
    return Remedy(**{flag.removeprefix("--").replace("-", "_"): reference})


def make_importable(path: Path) -> Path:
    """Let a file import its neighbours, its package and what the current folder holds. Returns its package's root."""
    above = path.parents[1:] if path.name == "__main__.py" else path.parents  # `python -m` needs no __init__.py.
    root = next(folder for folder in above if not (folder / "__init__.py").exists())
    _put_first(Path.cwd())
    _put_first(root)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Last, so that a package's tokenizers.py hides no library.
    return root


def _import_until_training(place: str, name: str) -> ModuleType:
    """Import a module. One that trains at its top level is stopped there, and used as far as it is defined."""
    before = set(sys.modules)
    unfinished: dict[str, ModuleType] = {}

    def at_training() -> None:
        new = {key: sys.modules[key] for key in sys.modules.keys() - before}
        unfinished.update({key: module for key, module in new.items() if _is_place(module, place)})

    def at_forward(*_: object) -> bool:
        """Scripts often measure the loss, at length, before their first step."""
        at_training()
        scopes = [vars(module) for module in unfinished.values() if name in vars(module)]
        return any(isinstance(value, Optimizer) for scope in scopes for value in scope.values())

    with stopping(at_forward, at_training):
        return _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    for module in unfinished.values():
        if name in vars(module):
            return module
    raise KvportError(
        f"{place} trains when it is imported, before it defines {name}. Use --script FILE.py.",
        Remedy(script=place) if place.endswith(".py") else None,
    )


def _is_place(module: ModuleType, place: str) -> bool:
    if not place.endswith(".py"):
        return getattr(module, "__dict__", {}).get("__name__") == place
    return _comes_from(module, Path(place).expanduser().resolve())


def _put_first(folder: Path) -> None:
    """Put a folder first on `sys.path`. It stays there, since a forward pass may import too."""
    if str(folder) in sys.path:
        sys.path.remove(str(folder))
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _import_file(given: Path) -> ModuleType:
    path = given.expanduser().resolve()
    if not path.is_file():
        raise KvportError(f"There is no file {given}. Check the path.")
    root = make_importable(path)
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if "." not in path.stem:
        module = importlib.import_module(name)
        if _comes_from(module, path):
            return module
    return _import_apart(path)


def _comes_from(module: ModuleType, path: Path) -> bool:
    return os.path.realpath(getattr(module, "__dict__", {}).get("__file__") or "") == str(path)


def _import_apart(path: Path) -> ModuleType:
    """Import a file whose name is taken by another module, as a second model.py is."""
    name = "_user_file_" + os.fsencode(path).hex()  # Frames of modules named kvport_* are taken for ours.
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
