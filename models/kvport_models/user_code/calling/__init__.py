"""Gives a user's module the one calling convention: ids [batch, length] in, logits [batch, length, width] out."""

from kvport_models.user_code.calling.arguments import FirstCall, forward_parameters
from kvport_models.user_code.calling.search import wrap
from kvport_models.user_code.calling.wrapper import Wrapper

__all__ = ["FirstCall", "Wrapper", "forward_parameters", "wrap"]
