"""Exceptions whose messages are written for users."""

import errno
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_MAX_LISTED_ERRORS = 20
# OpenCV, torch, OpenVINO, the image codecs and Java raise their own types on a failed allocation.
_ALLOCATION_FAILURE_MESSAGES = (
    "insufficient memory",
    "allocate memory",
    "not enough memory",
    "failed to allocate",
    "bad_alloc",
    "bad allocation",
    "java heap space",
    "outofmemoryerror",
    "can't start new thread",
)


class QulymphError(Exception):
    """An error in the input or installation. Its message names the file, reason and remedy."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle without `__init__`, whose parameters in a subclass are not the message."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class OutOfMemoryError(QulymphError):
    """An allocation of RAM failed while `subject` was being processed."""

    def __init__(self, subject: object) -> None:
        super().__init__(
            f"There was not enough memory for {subject}; close other programs and run again."
        )


class NewerFormatError(QulymphError):
    """The file at `path` has a format version that this release does not support."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} was made by a newer qulymph; upgrade qulymph to use it.")


def raise_all(messages: Iterable[str]) -> None:
    """Raise one QulymphError with a line for each distinct message, if there is any."""
    lines = list(dict.fromkeys(messages))
    if (omitted_count := len(lines) - _MAX_LISTED_ERRORS) > 0:
        lines[_MAX_LISTED_ERRORS:] = [f"Further problems: {omitted_count:,}."]
    if lines:
        raise QulymphError("\n".join(lines))


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error`, or any error that caused it, is a failed allocation of RAM."""
    if isinstance(error, MemoryError | OutOfMemoryError):
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    message = "" if isinstance(error, QulymphError) else str(error).lower()
    if any(text in message for text in _ALLOCATION_FAILURE_MESSAGES):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)
