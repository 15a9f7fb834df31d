"""The exceptions that stand for gda_status values."""

from ._library import lib


class Error(RuntimeError):
    """A call failed. The message gives the cause."""


class InvalidError(Error, ValueError):
    """An argument was bad, and nothing was done."""


class UnreachableError(Error):
    """No allowed path leads to a peer."""


class UnsupportedError(Error):
    """This machine or this build cannot do it."""


class TimedOutError(Error, TimeoutError):
    """A wait timed out."""


class AbortedError(Error):
    """A rank aborted the communicator, or died."""


class MismatchError(Error):
    """The ranks did not make the same call."""


BY_STATUS = {
    2: InvalidError,
    3: UnreachableError,
    4: UnsupportedError,
    7: TimedOutError,
    8: AbortedError,
    9: MismatchError,
}


def check(status: int) -> None:
    if status:
        raise BY_STATUS.get(status, Error)(lib.gda_last_error().decode(errors="replace"))
