"""The exceptions of the public API."""


class ModelError(ValueError):
    """The file is damaged, uses something unsupported, or is past a limit."""


class ModelNotFoundError(ModelError, FileNotFoundError):
    """There is no file at the path. Either base class catches it."""


class BackendError(RuntimeError):
    """The named back end or device is not available."""
