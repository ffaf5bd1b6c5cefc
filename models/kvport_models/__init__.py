"""Turns files into a `torch.nn.Module`, its settings and its tokenizer."""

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
