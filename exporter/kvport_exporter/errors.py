"""Why an export stops, or steps down."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from kvport_common.errors import KvportError


class ExportError(KvportError):
    """The model cannot be exported as asked."""


class ParityError(ExportError):
    """The written file disagrees with the original."""


class PathDiffers(ParityError):
    """The file is wrong only at a length where the model's code takes another path."""


class InternalError(ExportError):
    """A bug in kvport. A slower way of exporting has fewer passes, and may not meet it."""


class Unsupported(ExportError):
    """This way of exporting cannot express the model. A slower way may."""


class LooksAhead(Unsupported):
    """On some texts, which the probe did not meet, later tokens change earlier logits."""


def bugs_are_fatal() -> bool:
    """Under the tests, a mistake of kvport's own must not turn into a slower file."""
    return bool(os.environ.get("KVPORT_STRICT"))


@contextmanager
def reporting_internal_errors() -> Iterator[None]:
    """Turn the exceptions that only a bug raises into an InternalError, after which the export can step down."""
    try:
        yield
    except (RuntimeError, LookupError, ValueError, TypeError, AttributeError, AssertionError) as error:
        if bugs_are_fatal():
            raise
        raise InternalError(
            f"it met a bug in kvport ({type(error).__name__}: {error}), which you may report"
        ) from error
