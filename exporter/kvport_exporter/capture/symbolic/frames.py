"""Where in the model's own code the tracer is."""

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
    frame = sys._getframe(1)
    while frame.f_back and _is_library(frame.f_code):
        frame = frame.f_back
    return frame


def asking_frame() -> FrameType | None:
    """The frame that is working with a size, unless it is torch's or the tracer's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename in _SIZE_ARITHMETIC:
        frame = frame.f_back
    return frame if _is_the_models(frame.f_code) else None


def is_recursive(frame: FrameType) -> bool:
    """Whether the function was called by itself, and not by the same method of another module."""
    caller = frame.f_back
    while caller and caller.f_code.co_name.startswith("<"):  # A comprehension or a lambda.
        caller = caller.f_back
    return bool(caller and caller.f_code is frame.f_code and caller.f_locals.get("self") is frame.f_locals.get("self"))


def source_line() -> str:
    frame = user_frame()
    return f"{_file_name(frame.f_code.co_filename)}:{frame.f_lineno}"


def failing_line(error: BaseException | None) -> str:
    """Return the innermost line of the model's code in the error's traceback, as `file.py:12`."""
    steps = list(walk_tb(error.__traceback__)) if error else []
    lines = [f"{_file_name(frame.f_code.co_filename)}:{line}" for frame, line in steps if not _is_library(frame.f_code)]
    return lines[-1] if lines else "the model's forward method"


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


Site = tuple[tuple[CodeType, int], ...]
"""An instruction of the model's code and those that called it, innermost first, each as its code and offset."""


def model_frames() -> list[FrameType]:
    """The running frames of the model's code, innermost first."""
    stack = (frame for frame, _ in walk_stack(sys._getframe(1)))
    inside = takewhile(lambda frame: frame.f_code.co_filename != _EXPLORER, stack)
    return [frame for frame in inside if _is_the_models(frame.f_code)]


def current_site() -> Site:
    return tuple((frame.f_code, frame.f_lasti) for frame in model_frames())


def is_iterated_at_once(frame: FrameType) -> bool:
    """Whether what the frame is calling goes straight into a `for`."""
    return _next_opname(frame.f_code, frame.f_lasti) == "GET_ITER"


@cache
def _next_opname(code: CodeType, offset: int) -> str:
    return next((one.opname for one in dis.get_instructions(code) if one.offset > offset), "")


def raises_at_once(error: BaseException, site: Site) -> bool:
    """Whether the error follows from the answer at this site alone, with no test on a later line between the two."""
    *_, (frame, offset) = (step for step in _steps(error) if _is_the_models(step[0].f_code))
    code, asked_at = site[0]
    between = [one for one in dis.get_instructions(code) if asked_at <= one.offset <= offset]
    lines = {one.positions.lineno for one in between if one.positions and ("_IF_" in one.opname or one is between[0])}
    return frame.f_code is code and asked_at <= offset and len(lines) <= 1


def _steps(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    step = error.__traceback__
    while step:
        yield step.tb_frame, step.tb_lasti
        step = step.tb_next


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
    *_, (frame, _) = _steps(error)
    return [frame] if "isinstance" in frame.f_code.co_names and not _is_library(frame.f_code) else []


def _raised_in(error: BaseException) -> tuple[CodeType, bool]:
    *_, (frame, offset) = _steps(error)
    return frame.f_code, frame.f_code.co_code[offset] == dis.opmap["RAISE_VARARGS"]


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


def _is_the_models(code: CodeType) -> bool:
    """Whether the code is the model's own, or that of the adapter which calls it."""
    return not _is_library(code) or is_wrapper(code.co_filename)


def _is_library(code: CodeType) -> bool:
    name = code.co_filename
    return (name.startswith(_LIBRARIES) and not name.startswith(_LOOPS)) or is_wrapper(name)


@cache
def _file_name(path: str) -> str:
    return Path(path).name
