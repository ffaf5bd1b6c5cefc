"""Writing a file whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvport.errors import KvportError


@contextmanager
def written_whole(path: str | os.PathLike[str], *, folder: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same name. On success it, and all that was written beside it, moves into place.

    The named file moves last, so it never appears before a file that it refers to.
    """
    target = Path(os.path.abspath(path))
    if target.exists() and target.is_dir() != folder:
        raise KvportError(f"Cannot write {path}: it is a {'file' if folder else 'folder'}. Give another name.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".kvport-", dir=target.parent) as staging:
            draft = Path(staging, target.name)
            yield draft
            files = sorted((file for file in Path(staging).rglob("*") if file.is_file()), key=draft.__eq__)
            for file in files:
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
            for file in files:
                place = target.parent / file.relative_to(staging)
                place.parent.mkdir(parents=True, exist_ok=True)
                file.replace(place)
    except OSError as error:
        raise KvportError(f"Cannot write {path}: {error.strerror or error}.") from error
