"""The built-in families. Each adds a plain torch forward pass and its file conventions."""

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
