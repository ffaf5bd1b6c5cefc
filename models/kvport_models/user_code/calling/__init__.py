"""Gives a user's module the one calling convention: ids [batch, length] in, logits [batch, length, width] out.

`search` tries the calls that `arguments` proposes, `logits` picks the output, and `simplifying` makes the call
traceable. The result is a `Convention`, which a `Wrapper` follows.
"""

from kvport_models.user_code.calling.arguments import FirstCall, forward_parameters
from kvport_models.user_code.calling.search import wrap
from kvport_models.user_code.calling.wrapper import Wrapper

__all__ = ["FirstCall", "Wrapper", "forward_parameters", "wrap"]
