"""Extends jinja2's immutable sandbox with limits on the work that one rendering may do."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, Template, TemplateError, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SOURCE = 256 << 10
MAX_STEPS = 1_000_000
"""Loop iterations, calls, filters and operators."""
MAX_VALUE = 16 << 20
"""The length of the result, and of any text or list on the way to it."""
MAX_BUILT = 512 << 20
"""The lengths of all of those together."""
MAX_INTEGER_BITS = 4096

# The filters and methods that build a value as long as a number among their arguments says. To any other, a number is
# data, such as a timestamp in a tool call.
_TAKE_A_WIDTH = frozenset("batch center expandtabs indent ljust rjust round slice to_bytes tojson zfill".split())
_COMPUTED_WIDTH = re.compile(r"%[-+ #0-9.]{0,20}\*|:[^{}]{0,20}\{")  # As in "%*d" and "{:{}}".
_WRITTEN_WIDTH = re.compile(r"(?:%[-+ #.]{0,5}|:.?[<>^=]?[-+ #.]{0,3})(\d{8,20})")


@dataclass
class _Work:
    steps: int = 0
    built: int = 0


_work: ContextVar[_Work] = ContextVar("template work")


def _check_length(length: int) -> None:
    if length > MAX_VALUE:
        raise TemplateError(f"it builds a value longer than the limit of {MAX_VALUE:,}")


def _charged(value: Any) -> Any:
    """Count one step that made `value`."""
    work, length = _work.get(), len(value) if isinstance(value, str | list | tuple) else 0
    work.steps += 1
    work.built += length
    _check_length(length)
    if work.steps > MAX_STEPS or work.built > MAX_BUILT:
        raise TemplateError(f"it passed the limit of {MAX_STEPS:,} steps or {MAX_BUILT:,} characters of work")
    return value


def _check_call(name: str, arguments: list[Any]) -> None:
    """Refuse beforehand what could fill the memory in one step: a vast width, or a long text put in many places.

    The first argument is the value that is filtered, or the object whose method is called.
    """
    texts = [value for value in arguments if isinstance(value, str)]
    if name in _TAKE_A_WIDTH:
        _check_widths(arguments[1:])
    elif name == "format" and isinstance(arguments[0], str):
        _check_format(arguments[0], arguments[1:])
    elif name == "replace" and len(texts) == 3:
        _check_length(texts[0].count(texts[1]) * len(texts[2]))
    elif name == "join" and len(lengths := [len(value) for value in arguments if isinstance(value, Sized)]) == 2:
        _check_length(lengths[0] * lengths[1])


def _check_widths(values: Iterable[Any]) -> None:
    _check_length(max((value for value in values if isinstance(value, int)), default=0))


def _check_format(form: str, values: Iterable[Any]) -> None:
    """Refuse a format string that pads a value to a vast width."""
    _check_widths(map(int, _WRITTEN_WIDTH.findall(form)))
    if _COMPUTED_WIDTH.search(form):
        _check_widths(values)


def _check_operator(operator: str, left: Any, right: Any) -> None:
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
        if bits > MAX_INTEGER_BITS:
            raise TemplateError(f"it computes a number of over {MAX_INTEGER_BITS} bits")
    elif operator == "*" and (isinstance(left, Sized) or isinstance(right, Sized)):
        _check_length(len(left) * right if isinstance(left, Sized) else left * len(right))
    elif operator == "%" and isinstance(left, str):
        _check_format(left, right if isinstance(right, tuple) else ())


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        own = (value for value in args if not isinstance(value, Context | Environment | nodes.EvalContext))
        _check_call(name, [*own, *kwargs.values()])
        return _charged(function(*args, **kwargs))

    return metered


@pass_context  # Keeps jinja2 from running it while it compiles.
def _metered_loop(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _charged(None)
        yield item


class _Meters(NodeTransformer):
    """Puts a filter where the sandbox has no hook: on loops, on `~`, and on what a block writes."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "metered_loop")
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(node, "metered_value")

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_filtered(child, "metered_value") for child in node.nodes]
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    """A sandbox that counts work. Compile with `bounded_template`, and render with `render`."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(**options)
        self.filters = {name: _metered_filter(name, function) for name, function in (self.filters | filters).items()}
        self.filters["metered_loop"] = _metered_loop
        self.filters["metered_value"] = pass_context(lambda context, value: _charged(value))
        del self.globals["lipsum"]

    def bounded_template(self, source: str) -> Template:
        """Compile a template so that its work is counted."""
        if len(source) > MAX_SOURCE:
            raise TemplateError(f"it is longer than the limit of {MAX_SOURCE:,} characters")
        _work.set(_Work())  # Filters on constants run while it compiles.
        return self.from_string(_Meters().visit(self.parse(source)).set_environment(self))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = [value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")]
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        _check_call(getattr(method, "__name__", ""), [getattr(method, "__self__", None), *args, *own])
        return _charged(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _check_operator(operator, left, right)
        return _charged(super().call_binop(context, operator, left, right))


def render(template: Template, variables: dict[str, Any]) -> str:
    """Render a template from `bounded_template`, with a fresh budget of work."""
    _work.set(_Work())
    pieces, length = [], 0
    for piece in template.generate(variables):
        length += len(piece)
        _check_length(length)
        pieces.append(piece)
    return "".join(pieces)
