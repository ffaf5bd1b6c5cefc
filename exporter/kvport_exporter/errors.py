"""Why an export stops, or steps down."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from kvport.errors import KvportError
from kvport_models import LoadError, Remedy


class ExportError(KvportError):
    """The model cannot be exported as asked."""

    def __init__(self, message: str, remedy: Remedy | None = None) -> None:
        super().__init__(message)
        self.remedy = remedy


class ParityError(ExportError):
    """The written file disagrees with the original."""


class Unsupported(ExportError):
    """This way of exporting cannot express the model. A slower way may."""


class LooksAhead(Unsupported):
    """On some texts, which the probe did not meet, later tokens change earlier logits."""


def bugs_are_fatal() -> bool:
    """Under the tests, a mistake of kvport's own must not turn into a slower file."""
    return bool(os.environ.get("KVPORT_STRICT"))


@contextmanager
def as_export_errors() -> Iterator[None]:
    """Loading knows nothing of the runtime, and so nothing of KvportError."""
    try:
        yield
    except LoadError as error:
        raise ExportError(str(error), error.remedy) from error
