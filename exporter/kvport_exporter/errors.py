"""Why an export stops, or steps down."""

from kvport.errors import KvportError


class ExportError(KvportError):
    """The model cannot be exported as asked."""


class ParityError(ExportError):
    """The written file disagrees with the original."""


class Unsupported(ExportError):
    """This way of exporting cannot express the model. A slower way may."""
