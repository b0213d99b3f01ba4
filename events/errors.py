"""The errors that admitq raises on purpose. Each message is one line, fit to show a user."""


class AdmitqError(Exception):
    """Base of every error below."""


class InputError(AdmitqError, ValueError):
    """A config, option, name or file that cannot be used as given."""


class RejectedError(AdmitqError):
    """The pool refused a request."""


class WaitTimeoutError(AdmitqError, TimeoutError):
    """A request was not granted or answered in time."""


class UnavailableError(AdmitqError):
    """Redis or the scheduler cannot serve a request now."""


class LogError(AdmitqError):
    """Stored history is damaged, incomplete, or of a newer format."""


class DamagedError(LogError):
    """A part of the history is not as it was written. `seq` is the first such event, if it is known."""

    def __init__(self, message: str, seq: int | None = None) -> None:
        super().__init__(message)
        self.seq = seq
