"""Reading the plain data in a pickle, without running any of its code."""

import io
import pickle
import pickletools
from typing import Any

from kvport_models.errors import LoadError

MAX_NESTING = 64
FILLS = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}


class Inert(dict[Any, Any]):
    """Stands in for every class and function that a pickle names. It keeps items, as an OrderedDict's."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    def append(self, item: object) -> None:
        pass


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Inert", (Inert,), {})


def load_plain(data: bytes, origin: str) -> object:
    try:
        check_nesting(data)
        return PlainUnpickler(io.BytesIO(data)).load()
    except Exception as error:  # A damaged pickle can raise anything.
        raise LoadError(f"{origin} cannot be read as a pickle ({error}). Copy or prepare it again.") from error


def check_nesting(data: bytes) -> None:
    """Follow the unpickler's stack with each object's depth in its place: hashing a deep tuple crashes Python."""
    frames: list[list[int]] = [[]]
    memo: dict[Any, int] = {}
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "MARK":
            frames.append([])
        elif opcode.name.endswith("GET"):
            frames[-1].append(memo[argument])
        elif opcode.name.endswith("PUT") or opcode.name == "MEMOIZE":
            slot = len(memo) if argument is None else argument
            if slot > len(data):  # The unpickler would allocate every slot up to this one.
                raise ValueError("its memo is larger than the file")
            memo[slot] = frames[-1][-1]
        else:
            _apply(opcode, frames)


def _apply(opcode: pickletools.OpcodeInfo, frames: list[list[int]]) -> None:
    wanted, taken = len(opcode.stack_before), []
    if pickletools.markobject in opcode.stack_before:
        wanted, taken = opcode.stack_before.index(pickletools.markobject), frames.pop()
    taken = [frames[-1].pop() for _ in range(wanted)][::-1] + taken
    if opcode.name in FILLS:
        taken[0] -= 1
    depth = 1 + max(taken, default=0)
    if depth > MAX_NESTING:
        raise ValueError(f"it nests deeper than {MAX_NESTING} levels")
    frames[-1] += [depth] * len(opcode.stack_after)
