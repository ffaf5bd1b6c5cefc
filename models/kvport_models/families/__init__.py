"""Lists the built-in families. Each builds a plain torch forward pass, and knows its trainer's conventions."""

from kvport_models.families import cognet, nanogpt, openmythos, reallm
from kvport_models.families.huggingface import neural_compressor, pretrained

FAMILIES = (
    neural_compressor.FAMILY,
    pretrained.FAMILY,
    nanogpt.FAMILY,
    reallm.FAMILY,
    cognet.FAMILY,
    openmythos.FAMILY,
)
