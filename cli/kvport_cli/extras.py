"""Checks that an optional extra is installed, and says how to install it."""

import re
from contextlib import suppress
from importlib.util import find_spec

from kvport_common.errors import KvportError

MODULES = {
    "export": ("torch", "onnx", "safetensors", "sentencepiece"),  # Those of `export-core`. Loading asks for the rest.
    "serve": ("fastapi", "uvicorn", "prometheus_client", "markdown_it"),
    "charts": ("matplotlib",),
    "ray": ("ray",),
}
_OTHER_BUILDS = ("onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-openvino")


def require(extra: str, purpose: str) -> None:
    """Refuse to go on without an extra. `purpose` is the subject of the message."""
    if missing := [module for module in MODULES[extra] if find_spec(module) is None]:
        lighter = "\nThe extra `export-core` is lighter, without transformers and peft." if extra == "export" else ""
        raise KvportError(
            f"{purpose} needs the `{extra}` extra ({missing[0]} is not installed). "
            f"Run: {packages_command(extra)}\nOr, in a clone of kvport: {install_command(extra)}{lighter}"
        )


def packages_command(extra: str) -> str:
    """Return a command that installs the extra's own packages. It works wherever kvport came from."""
    from importlib.metadata import requires

    listed = (requirement.partition(";") for requirement in requires("kvport") or ())
    wanted = [name.strip() for name, _, marker in listed if re.search(f"extra == .{extra}.$", marker)]
    return "pip install " + " ".join(f'"{name}"' for name in wanted)


def install_command(extra: str) -> str:
    """Return a command that installs the extra from a clone.

    That brings `onnxruntime`, which overwrites the files of any other build, so the command puts that build back.
    """
    from importlib.metadata import PackageNotFoundError, version

    command = f'pip install ".[{extra}]"'
    for build in _OTHER_BUILDS:
        with suppress(PackageNotFoundError):
            again = f'pip install --force-reinstall --no-deps "{build}=={version(build)}"'
            return f"{command} && pip uninstall -y onnxruntime && {again}"
    return command
