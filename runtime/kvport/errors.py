"""The errors that a user's mistake raises."""


class KvportError(Exception):
    """A mistake that the user can mend. The message names the cause and the way out."""


class ModelFileError(KvportError):
    """The file is not a usable kvport model."""


class DeviceError(KvportError):
    """The device or execution provider cannot be used."""
