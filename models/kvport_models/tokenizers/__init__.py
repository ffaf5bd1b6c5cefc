"""Puts tokenizers of every origin into the form that an exported file stores (docs/tokenizers.md).

`lookup` sends a name, a path or an object to its reader, and `choosing` fits the result to the model. For a tokenizer
that the user wrote, `candidates` makes guesses and `matching` tests them.
"""

from kvport_models.tokenizers.characters import code_points
from kvport_models.tokenizers.huggingface import from_pretrained
from kvport_models.tokenizers.lookup import find, is_library_object, names_code, resolve

__all__ = ["code_points", "find", "from_pretrained", "is_library_object", "names_code", "resolve"]
