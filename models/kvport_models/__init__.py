"""Turns a source into a `torch.nn.Module`, its settings and its tokenizer.

`loading.load` is the way in. Data meets the folders in this order: `checkpoints` reads the files, `settings` finds the
model's settings in them, `families` or `user_code` builds the module, `weights` fills it, `adapters` merges a LoRA into
it, and `tokenizers` gives it its tokenizer.
"""

from kvport_models.dump import quantization_data, write_dump
from kvport_models.inspection import describe
from kvport_models.loading import load
from kvport_models.options import LoadOptions
from kvport_models.results import LoadedModel, Vocabulary
from kvport_models.user_code.custom_tokenizer import read_tokenizer
from kvport_models.user_code.running.isolation import isolated, runs_user_code

__all__ = [
    "LoadOptions",
    "LoadedModel",
    "Vocabulary",
    "describe",
    "isolated",
    "load",
    "quantization_data",
    "read_tokenizer",
    "runs_user_code",
    "write_dump",
]
