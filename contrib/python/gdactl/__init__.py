"""Collectives, sends and windows on NumPy, PyTorch, CuPy and DLPack arrays. See docs/python.md."""

from ._comm import Comm, create_job_id, join
from ._errors import (
    AbortedError,
    Error,
    InvalidError,
    MismatchError,
    TimedOutError,
    UnreachableError,
    UnsupportedError,
)
from ._library import PREFIX, lib
from ._window import Window

__version__: str = lib.gda_version().decode()
__all__ = [
    "PREFIX",
    "AbortedError",
    "Comm",
    "Error",
    "InvalidError",
    "MismatchError",
    "TimedOutError",
    "UnreachableError",
    "UnsupportedError",
    "Window",
    "create_job_id",
    "join",
]
