"""Defines the errors that stop an export, or make it step down to a slower plan."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from kvport_common.errors import KvportError

_LOG = logging.getLogger(__name__)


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


def log_bug(error: BaseException) -> None:
    """Log an exception of kvport's own with its traceback. The tests fail on any such record."""
    _LOG.info("An export met a bug in kvport", exc_info=error)


@contextmanager
def reporting_internal_errors() -> Iterator[None]:
    """Turn the exceptions that only a bug raises into an InternalError, after which the export can step down."""
    try:
        yield
    except (RuntimeError, LookupError, ValueError, TypeError, AttributeError, AssertionError) as error:
        log_bug(error)
        raise InternalError(
            f"it met a bug in kvport ({type(error).__name__}: {error}), which you may report"
        ) from error
