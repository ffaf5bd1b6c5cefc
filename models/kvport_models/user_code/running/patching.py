"""Replaces a library's function for a while."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, substitute: Callable[..., Any], *also_in: Any) -> Iterator[None]:
    """Send the calls of `owner.name` in this block to `substitute(original, *args, **kwargs)`.

    Code that ran `from owner import name` meanwhile keeps the replacement, which afterwards is the original again.
    `also_in` are other modules that hold the same function. They get the same replacement, as pickle requires.
    """
    original, active = getattr(owner, name), True

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return substitute(original, *args, **kwargs) if active else original(*args, **kwargs)

    for holder in (owner, *also_in):
        setattr(holder, name, replacement)
    try:
        yield
    finally:
        active = False
        for holder in (owner, *also_in):
            setattr(holder, name, original)


def nothing(*args: Any, **kwargs: Any) -> None:
    """Do nothing, as a substitute that leaves the call out."""
