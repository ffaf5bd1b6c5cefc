"""The optional parts of the installation."""

from contextlib import suppress
from importlib.util import find_spec

from kvport.errors import KvportError

MODULES = {
    "export": ("torch", "onnx", "safetensors", "sentencepiece"),  # Those of `export-core`. Loading asks for the rest.
    "serve": ("fastapi", "uvicorn", "prometheus_client"),
    "charts": ("matplotlib",),
    "ray": ("ray",),
}
_OTHER_BUILDS = ("onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-openvino")


def require(extra: str, purpose: str) -> None:
    if missing := [module for module in MODULES[extra] if find_spec(module) is None]:
        raise KvportError(
            f"{purpose} needs the `{extra}` extra ({missing[0]} is not installed). "
            f"In a clone of kvport, run: {install_command(extra)}"
        )


def install_command(extra: str) -> str:
    """Installing kvport brings `onnxruntime`, which overwrites the files of another build. So that one is put back."""
    from importlib.metadata import PackageNotFoundError, version

    command = f'pip install ".[{extra}]"'
    for build in _OTHER_BUILDS:
        with suppress(PackageNotFoundError):
            again = f'pip install --force-reinstall --no-deps "{build}=={version(build)}"'
            return f"{command} && pip uninstall -y onnxruntime && {again}"
    return command
