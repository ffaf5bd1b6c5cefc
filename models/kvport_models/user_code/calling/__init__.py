"""Gives a user's module the one calling convention: ids [batch, length] in, logits [batch, length, width] out."""

from kvport_models.user_code.calling.arguments import FirstCall, forward_parameters
from kvport_models.user_code.calling.search import adapt
from kvport_models.user_code.calling.wrapper import Adapter

__all__ = ["Adapter", "FirstCall", "adapt", "forward_parameters"]
