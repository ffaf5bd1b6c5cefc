"""Tokenizers of every origin, put into the form that an exported file stores (docs/tokenizers.md)."""

from kvport_models.tokenizers.characters import code_points
from kvport_models.tokenizers.huggingface import from_pretrained
from kvport_models.tokenizers.lookup import find, is_library_object, names_code, resolve

__all__ = ["code_points", "find", "from_pretrained", "is_library_object", "names_code", "resolve"]
