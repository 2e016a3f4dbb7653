"""The limits and row type that text tables and workbooks share."""

from pathlib import Path

from qulymph.errors import QulymphError

MAX_ROWS = 100_000
MAX_COLUMNS = 256
MAX_BYTES = 50_000_000
UNCALCULATED = "\0"
"""The text of a formula cell that has no stored result."""

type NumberedRows = list[tuple[int, list[str]]]
"""The 1-based line number and the cell texts of each row."""


def create_size_error(table: Path, excess: str = "") -> QulymphError:
    """Return the error for a `table` that has `excess`, by default too many rows or bytes."""
    excess = excess or f"over {MAX_ROWS:,} rows or {MAX_BYTES // 10**6} MB, the limits"
    return QulymphError(
        f"{table} has {excess} for a table; "
        "copy the rows and columns that are needed into a new one."
    )
