"""Unpickles safely: every import and call that a pickle asks for is recorded, and none is made."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar

from kvport_common.errors import KvportError
from kvport_models.checkpoints.limits import MAX_NESTING, MAX_VALUES


@dataclass(eq=False, repr=False)
class Pickled:
    """Stands for the class or function `name`, or, once it has `args`, for the result of calling it."""

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    def __call__(self, *args: Any) -> "Pickled":
        return Pickled(self.name, args)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        """Record an element, for a pickled subclass of list."""
        self.elements.append(value)


def check_extent(depth: int, values: int) -> None:
    """Refuse a value that would overflow the stack, or take for ever, when it is hashed or printed."""
    if depth > MAX_NESTING:
        raise KvportError(f"The checkpoint is nested past the limit of {MAX_NESTING} levels. Save its weights alone.")
    if values > MAX_VALUES:
        raise KvportError(f"The checkpoint holds more than the limit of {MAX_VALUES:,} values. Save its weights alone.")


def _measured(build: Callable[[Any], None]) -> Callable[[Any], None]:
    """Make a tuple's opcode check the tuple's size, since it can be hashed while the pickle is still being read."""

    def load(self: "Unpickler") -> None:
        build(self)
        made = self.stack[-1]
        inner = [self.tuples.get(id(item), (0, 1, item)) for item in made]
        depth, values = 1 + max((item[0] for item in inner), default=0), 1 + sum(item[1] for item in inner)
        check_extent(depth, values)
        self.tuples[id(made)] = (depth, values, made)

    return load


class Unpickler(pickle._Unpickler):
    """Loads a pickle as plain values and `Pickled` records.

    It extends the pure-Python unpickler, since the C one lets no opcode be replaced.
    """

    stack: list[Any]

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")
        self.tuples: dict[int, tuple[int, int, Any]] = {}
        self.storages: list[Pickled] = []

    def find_class(self, module: str, name: str) -> Pickled:
        """Return a record of the name, in place of importing it."""
        return Pickled(f"{module}.{name}".replace("__builtin__.", "builtins."))

    def persistent_load(self, pid: Any) -> Any:
        """Return a record of the storage that torch.save refers to by `pid`."""
        if pid[0] == "module":  # The old format wraps a module's class with its source text.
            return pid[1]
        self.storages.append(Pickled("storage", tuple(pid[1:])))
        return self.storages[-1]

    def _build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Pickled):
            raise pickle.UnpicklingError("state for something that is not an object")
        self.stack[-1].state = state

    def _new_with_keywords(self) -> None:
        keywords = self.stack.pop()
        self.dispatch[pickle.REDUCE[0]](self)
        self.stack[-1].state = keywords

    def _refuse(self) -> None:
        raise pickle.UnpicklingError("an opcode that torch.save does not write")

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        **{
            code[0]: _measured(pickle._Unpickler.dispatch[code[0]])
            for code in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
        },
        **dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse),
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]],  # Allocates only what is there.
        pickle.BUILD[0]: _build,
        pickle.NEWOBJ[0]: pickle._Unpickler.dispatch[pickle.REDUCE[0]],
        pickle.NEWOBJ_EX[0]: _new_with_keywords,
    }
