"""Where in the model's own code the tracer is."""

import contextlib
import dis
import functools
import os
import sys
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

import kvport_models.own

_TORCH, _HERE = Path(torch.__file__).parent, Path(__file__).parent
_WRAPPERS = f"{Path(kvport_models.own.__file__).parent}{os.sep}"
_LIBRARIES = (
    f"{_TORCH}{os.sep}",
    f"{_HERE.parent}{os.sep}",
    _WRAPPERS,
    contextlib.__file__,
    functools.__file__,
    "<frozen",
)
_LOOPS = f"{_TORCH / '_higher_order_ops'}{os.sep}"
"""torch's own scans loop and recurse in Python, as a model would."""
_SIZE_ARITHMETIC = {
    str(_TORCH / "__init__.py"),
    str(_TORCH / "fx" / "experimental" / "sym_node.py"),
    *(str(_HERE / f"{name}.py") for name in ("symbols", "guards", "shadows", "frames")),
}


def user_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and _is_library(frame.f_code):
        frame = frame.f_back
    return frame


def asking_frame() -> FrameType | None:
    """The frame that is working with a size, unless it is torch's or the tracer's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename in _SIZE_ARITHMETIC:
        frame = frame.f_back
    return None if _is_library(frame.f_code) and not frame.f_code.co_filename.startswith(_WRAPPERS) else frame


def is_recursive(frame: FrameType) -> bool:
    """Whether the function was called by itself, and not by the same method of another module."""
    caller = frame.f_back
    while caller and caller.f_code.co_name.startswith("<"):  # A comprehension or a lambda.
        caller = caller.f_back
    return bool(caller and caller.f_code is frame.f_code and caller.f_locals.get("self") is frame.f_locals.get("self"))


def source_line() -> str:
    frame = user_frame()
    return f"{_file_name(frame.f_code.co_filename)}:{frame.f_lineno}"


def numbers_near(frame: FrameType) -> set[int]:
    """The whole numbers that the code there could compare a length with."""
    own = getattr(frame.f_locals.get("self"), "__dict__", {})
    named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
    values: list[Any] = [*frame.f_code.co_consts, *frame.f_locals.values(), *own.values(), *named]
    held = [one for value in values if type(value) in _CONTAINERS and len(value) <= 64 for one in value]
    return {value for value in [*values, *held] if type(value) is int}


_CONTAINERS = (set, frozenset, tuple, list, dict)


def was_raised_on_purpose(error: BaseException) -> bool:
    """By a `raise` or an `assert` of the model's, or by torch's own form of them, and not by a call that broke."""
    if error.__traceback__ is None:
        return False
    code, is_raise = _raised_in(error)
    return is_raise and (not _is_library(code) or code.co_name.startswith(("_check", "_assert")))


def is_our_bug(error: BaseException) -> bool:
    """A slip in the tracer's own code. Its hooks only hand calls on, and its rules may be given what torch refuses."""
    code, is_raise = _raised_in(error)
    is_slip = isinstance(error, TypeError | AttributeError | KeyError | NameError) and not is_raise
    return is_slip and code.co_filename.startswith(str(_HERE.parent)) and code.co_name != "__torch_function__"


def _raised_in(error: BaseException) -> tuple[CodeType, bool]:
    last = error.__traceback__
    assert last is not None
    while last.tb_next:
        last = last.tb_next
    return last.tb_frame.f_code, last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]


class Loop(NamedTuple):
    last_line: int
    is_while: bool


@cache
def loops_in(code: CodeType) -> dict[int, Loop]:
    """By their first lines."""
    instructions = list(dis.get_instructions(code))
    loops: dict[int, Loop] = {}
    for jump in instructions:
        if "BACKWARD" in jump.opname:
            inside = [one for one in instructions if jump.argval <= one.offset <= jump.offset]
            lines = [one.positions.lineno for one in inside if one.positions and one.positions.lineno]
            first = next(one for one in inside if one.opname != "EXTENDED_ARG")
            loops[min(lines)] = Loop(max(lines), first.opname != "FOR_ITER")
    return loops


def _is_library(code: CodeType) -> bool:
    return code.co_filename.startswith(_LIBRARIES) and not code.co_filename.startswith(_LOOPS)


@cache
def _file_name(path: str) -> str:
    return Path(path).name
