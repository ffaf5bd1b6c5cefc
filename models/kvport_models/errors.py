"""The error that loading raises."""


class LoadError(Exception):
    """A source cannot be loaded. The message names the cause and the way out."""
