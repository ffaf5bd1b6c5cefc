"""Builds models whose code is the user's: run by their script, named by --model, or alive in their program.

`from_script`, `from_class` and `from_module` each get hold of a module. `building` then loads its weights, checks it
against the `evidence`, and has `calling` wrap it so that it takes ids and returns logits.
"""

from pathlib import Path

from kvport_common.model_calls import declare_wrappers

declare_wrappers(Path(__file__).parent)
