"""Reads weights that arrive quantized.

Each format has one reader, which yields integer codes or dequantized weights.
"""

from kvport_models.weights.quantized.bnb import require_no_live_layers
from kvport_models.weights.quantized.formats import Unpacked, dumped, read
from kvport_models.weights.quantized.layers import as_float_layers, keep_codes, placeholders

__all__ = ["Unpacked", "as_float_layers", "dumped", "keep_codes", "placeholders", "read", "require_no_live_layers"]
