"""The optional parts of the installation."""

from importlib.util import find_spec

from kvport.errors import KvportError

MODULES = {
    "export": ("torch", "onnx", "safetensors", "sentencepiece"),  # Those of `export-core`. Loading asks for the rest.
    "serve": ("fastapi", "uvicorn", "prometheus_client"),
    "charts": ("matplotlib",),
    "ray": ("ray",),
}


def require(extra: str, purpose: str) -> None:
    if missing := [module for module in MODULES[extra] if find_spec(module) is None]:
        raise KvportError(
            f"{purpose} needs the `{extra}` extra ({missing[0]} is not installed). "
            f'In a clone of kvport, run: pip install ".[{extra}]"'
        )
