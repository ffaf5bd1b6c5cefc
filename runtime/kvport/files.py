"""Writing a file whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvport.errors import KvportError


@contextmanager
def written_whole(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same name. On success it, and all that was written beside it, moves into place.

    The named file moves last, so it never appears before a file that it refers to.
    """
    target = Path(path)
    if target.is_dir():
        raise KvportError(f"Cannot write {target}: it is a folder. Give a file name.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".kvport-", dir=target.parent) as folder:
            draft = Path(folder, target.name)
            yield draft
            for written in sorted(Path(folder).iterdir(), key=lambda file: file == draft):
                with written.open("r+b") as stream:
                    os.fsync(stream.fileno())
                written.replace(target.with_name(written.name))
    except OSError as error:
        raise KvportError(f"Cannot write {target}: {error.strerror or error}.") from error
