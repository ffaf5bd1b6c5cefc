"""Inspects the Python stack and tracebacks, to find where in the model's own code something happened.

Frames are told apart by their files: torch's, the exporter's, the loader's wrappers, and all others, which are the
model's. The constants below name some of the tracer's own files, and must follow them if they move.
"""

import contextlib
import dis
import functools
import os
import sys
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from kvport_common.model_calls import is_wrapper

_TORCH, _HERE = Path(torch.__file__).parent, Path(__file__).parent
_EXPORTER = f"{_HERE.parent.parent}{os.sep}"
_LIBRARIES = (
    f"{_TORCH}{os.sep}",
    _EXPORTER,
    contextlib.__file__,
    functools.__file__,
    "<frozen",
)
_EXPLORER = str(_HERE.parent / "control_flow" / "branches.py")
_LOOPS = f"{_TORCH / '_higher_order_ops'}{os.sep}"
"""torch's own scans loop and recurse in Python, as a model would."""
_SIZE_ARITHMETIC = {
    str(_TORCH / "__init__.py"),
    str(_TORCH / "fx" / "experimental" / "sym_node.py"),
    *(str(_HERE / f"{name}.py") for name in ("sym_numbers", "guards", "patched_builtins", "frames")),
}


def user_frame() -> FrameType:
    """Return the innermost running frame of the model's own code."""
    frame = sys._getframe(1)
    while frame.f_back and _is_library(frame.f_code):
        frame = frame.f_back
    return frame


def asking_frame() -> FrameType | None:
    """Return the frame that is working with a symbolic size, or None if it is torch's or the tracer's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename in _SIZE_ARITHMETIC:
        frame = frame.f_back
    return frame if _is_the_models(frame.f_code) else None


def is_recursive(frame: FrameType) -> bool:
    """Return whether the function was called by itself, and not by the same method of another module."""
    caller = frame.f_back
    while caller and caller.f_code.co_name.startswith("<"):  # A comprehension or a lambda.
        caller = caller.f_back
    return bool(caller and caller.f_code is frame.f_code and caller.f_locals.get("self") is frame.f_locals.get("self"))


def source_line() -> str:
    """Return the line of the model's code that is running, as `file.py:12`, or else that of its wrapper."""
    frame = sys._getframe(1)
    wrapper: FrameType | None = None
    while (caller := frame.f_back) and _is_library(frame.f_code):
        if wrapper and frame.f_code.co_filename == _EXPLORER:
            frame = wrapper
            break
        if not wrapper and is_wrapper(frame.f_code.co_filename):
            wrapper = frame
        frame = caller
    return f"{_file_name(frame.f_code.co_filename)}:{frame.f_lineno}"


def failing_line(error: BaseException | None) -> str:
    """Return the innermost line of the model's code in the error's traceback, as `file.py:12`."""
    entries = list(walk_tb(error.__traceback__)) if error else []
    lines = [
        f"{_file_name(frame.f_code.co_filename)}:{line}" for frame, line in entries if not _is_library(frame.f_code)
    ]
    return lines[-1] if lines else "the model's forward method"


def numbers_near(frame: FrameType) -> set[int]:
    """Return the integers that the frame's code could compare a length with: its constants and variables."""
    own = getattr(frame.f_locals.get("self"), "__dict__", {})
    named = [frame.f_globals.get(name) for name in frame.f_code.co_names]
    values: list[Any] = [*frame.f_code.co_consts, *frame.f_locals.values(), *own.values(), *named]
    held = [one for value in values if type(value) in _CONTAINERS and len(value) <= 64 for one in value]
    return {value for value in [*values, *held] if type(value) is int}


_CONTAINERS = (set, frozenset, tuple, list, dict)


def was_raised_on_purpose(error: BaseException) -> bool:
    """Return whether a `raise` or `assert` of the model's caused the error, or a `torch._check`.

    A division by zero in the model's code counts too: its numbers are concrete, so the original raises it as well.
    """
    if error.__traceback__ is None:
        return False
    code, is_raise = _raised_in(error)
    if isinstance(error, ZeroDivisionError):
        return _is_the_models(code)
    is_check = code.co_filename.startswith(f"{_TORCH}{os.sep}") and code.co_name.startswith(("_check", "_assert"))
    return is_raise and (is_check or not _is_library(code))


Site = tuple[tuple[CodeType, int], ...]
"""An instruction of the model's code and those that called it, innermost first, each as its code and offset."""


def model_frames() -> list[FrameType]:
    """Return the running frames of the model's code, innermost first."""
    stack = (frame for frame, _ in walk_stack(sys._getframe(1)))
    inside = takewhile(lambda frame: frame.f_code.co_filename != _EXPLORER, stack)
    return [frame for frame in inside if _is_the_models(frame.f_code)]


def current_site() -> Site:
    """Return the running instruction of the model's code, with those that called it."""
    return tuple((frame.f_code, frame.f_lasti) for frame in model_frames())


def is_iterated_at_once(frame: FrameType) -> bool:
    """Return whether the result of the frame's current call goes straight into a `for`."""
    return _next_opname(frame.f_code, frame.f_lasti) == "GET_ITER"


@cache
def _next_opname(code: CodeType, offset: int) -> str:
    return next((one.opname for one in dis.get_instructions(code) if one.offset > offset), "")


def raises_at_once(error: BaseException, site: Site) -> bool:
    """Return whether the error follows from the branch at this site alone, with no later test between the two."""
    *_, (frame, offset) = (entry for entry in _traceback_entries(error) if _is_the_models(entry[0].f_code))
    code, asked_at = site[0]
    between = [one for one in dis.get_instructions(code) if asked_at <= one.offset <= offset]
    lines = {one.positions.lineno for one in between if one.positions and ("_IF_" in one.opname or one is between[0])}
    return frame.f_code is code and asked_at <= offset and len(lines) <= 1


def _traceback_entries(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    entry = error.__traceback__
    while entry:
        yield entry.tb_frame, entry.tb_lasti
        entry = entry.tb_next


def was_raised_by_a_slip(error: BaseException) -> bool:
    """Return whether a line of the exporter broke with a kind of error that only a programming mistake causes.

    Rules may be given what torch refuses, which raises other kinds. `__torch_function__` only hands calls on.
    """
    if error.__traceback__ is None or not isinstance(error, TypeError | AttributeError | KeyError | NameError):
        return False
    code, is_raise = _raised_in(error)
    return not is_raise and code.co_filename.startswith(_EXPORTER) and code.co_name != "__torch_function__"


def was_caught_by_the_model(error: BaseException) -> bool:
    """Return whether an `except` in the model's code stopped the error, which is where its traceback then begins."""
    return error.__traceback__ is not None and not _is_library(error.__traceback__.tb_frame.f_code)


def failed_type_checks(error: BaseException | None) -> list[FrameType]:
    """Return the frame that raised the error on purpose, if it may have done so after an `isinstance`."""
    if error is None or not was_raised_on_purpose(error):
        return []
    *_, (frame, _) = _traceback_entries(error)
    return [frame] if "isinstance" in frame.f_code.co_names and not _is_library(frame.f_code) else []


def _raised_in(error: BaseException) -> tuple[CodeType, bool]:
    """Return the code in which the error arose, and whether it did so at a `raise` statement."""
    *_, (frame, offset) = _traceback_entries(error)
    return frame.f_code, frame.f_code.co_code[offset] == dis.opmap["RAISE_VARARGS"]


class Loop(NamedTuple):
    """A `for` or `while` statement in a function's source."""

    last_line: int
    is_while: bool


@cache
def loops_in(code: CodeType) -> dict[int, Loop]:
    """Return the loops of a function by their first lines, as its backward jumps show them."""
    instructions = list(dis.get_instructions(code))
    loops: dict[int, Loop] = {}
    for jump in instructions:
        if "BACKWARD" in jump.opname:
            inside = [one for one in instructions if jump.argval <= one.offset <= jump.offset]
            lines = [one.positions.lineno for one in inside if one.positions and one.positions.lineno]
            first = next(one for one in inside if one.opname != "EXTENDED_ARG")
            loops[min(lines)] = Loop(max(lines), first.opname != "FOR_ITER")
    return loops


def _is_the_models(code: CodeType) -> bool:
    """Return whether the code is the model's own, or that of a wrapper which calls it."""
    return not _is_library(code) or is_wrapper(code.co_filename)


def _is_library(code: CodeType) -> bool:
    name = code.co_filename
    return (name.startswith(_LIBRARIES) and not name.startswith(_LOOPS)) or is_wrapper(name)


@cache
def _file_name(path: str) -> str:
    return Path(path).name
