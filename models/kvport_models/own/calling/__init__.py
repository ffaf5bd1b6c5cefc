"""Gives a user's module the one calling convention: ids [batch, length] in, logits [batch, length, width] out."""

from kvport_models.own.calling.adapter import Adapter
from kvport_models.own.calling.arguments import FirstCall, forward_parameters
from kvport_models.own.calling.search import adapt

__all__ = ["Adapter", "FirstCall", "adapt", "forward_parameters"]
