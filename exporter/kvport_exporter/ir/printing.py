"""Prints a graph as text, one line for each node."""

import os
from itertools import count
from pathlib import Path
from typing import Any

from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, scalar_value
from kvport_exporter.ir.sizes import BATCH, LENGTH, SPAN, TOTAL, is_symbolic, resolve, symbol

_SHORT_NAMES = {BATCH: symbol("B"), LENGTH: symbol("T"), SPAN: symbol("S"), TOTAL: symbol("total")}
_NUMBERS = count()


def as_text(output: Node) -> str:
    """Return the graph as text. Constants are shown where they are used, and a scan's body is indented."""
    nodes = [node for node in walk(output) if not isinstance(node, Constant)]
    names = {node: f"%{index}" for index, node in enumerate(nodes)}

    def shown(value: Any) -> str:
        if isinstance(value, Constant):
            return f"weight{shown(value.shape)}" if (number := scalar_value(value)) is None else f"{number:g}"
        if isinstance(value, tuple):
            return f"[{', '.join(map(shown, value))}]"
        if is_symbolic(value):
            return str(resolve(value, _SHORT_NAMES))
        return names[value] if isinstance(value, Node) else str(value).removeprefix("torch.")

    def line(node: Node) -> str:
        fields = zip(node.field_names, node.field_values, strict=True)
        call = ", ".join(f"{name}={shown(value)}" for name, value in fields if value is not None)
        text = f"{'  ' if node.unbound else ''}{names[node]}: {shown(node.shape)} = {type(node).__name__}({call})"
        return f"{text}  # {node.origin}" if node.origin else text

    return "\n".join(map(line, nodes)) + "\n"


def dump_graph(name: str, output: Node) -> Node:
    """Write the graph into the folder that KVPORT_DEBUG names, if it names one, and return the graph."""
    if folder := os.environ.get("KVPORT_DEBUG"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        (Path(folder) / f"{next(_NUMBERS):02}-{name}.txt").write_text(as_text(output), encoding="utf-8")
    return output
