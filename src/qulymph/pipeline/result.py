"""The result of annotating one slide: its summary, or an error message."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from qulymph.errors import OutOfMemoryError, QulymphError, is_out_of_memory
from qulymph.storage.summary import SlideSummary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """The result of one slide. Its field names are part of the public API."""

    name: str
    folder: Path | None = None
    """The slide's results directory."""
    summary: SlideSummary | None = None
    """The content of summary.json; None if there is an `error`."""
    error: str | None = None
    skipped: bool = False
    """Whether the stored results were already current, and were not written again."""
    note: str = ""
    """The slide's warnings, joined with spaces."""
    case: str = ""
    outdated: bool = False
    """With an `error`: whether the slide has results whose inputs have changed since."""

    @property
    def report(self) -> Path | None:
        """The path of the slide's HTML report."""
        return self.folder / "report.html" if self.folder else None


class SlidesFailed(QulymphError):
    """At least one slide failed. `results` has every slide's result, including the failures."""

    def __init__(self, results: list[Result]) -> None:
        super().__init__("\n".join(result.error for result in results if result.error))
        self.results = results


def capture_error[T](name: str, function: Callable[[], T]) -> T | Result:
    """Return `function()`, or a failed Result for the slide `name`, so that a batch continues."""
    try:
        return function()
    except Exception as error:
        if is_out_of_memory(error):
            return Result(name, error=str(OutOfMemoryError(name)))
        if isinstance(error, QulymphError):
            return Result(name, error=str(error))
        logger.debug("%s failed", name, exc_info=True)
        reason = getattr(error, "strerror", None) or repr(error)
        return Result(name, error=f"{name} failed ({reason}); check it with 'qulymph doctor'.")
