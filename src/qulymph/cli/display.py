"""Terminal output: progress bars, warnings and results."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click
import rich.progress
from rich.console import Console

import qulymph
from qulymph.progress import BATCH_STAGES, Progress

if TYPE_CHECKING:
    from qulymph.commands.corrections import CorrectionList
    from qulymph.commands.predict import FilePrediction
    from qulymph.storage.corrections import Correction
    from qulymph.subtyping.prediction import CaseResult

_RESEARCH_NOTICE = "For research only. Not for diagnosis."


class _WarningHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.WARNING)
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        # Other libraries log problems that qulymph reports with its own messages.
        if record.name.startswith("qulymph"):
            self._console.out(f"Note: {record.getMessage()}", highlight=False)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a progress callback, and print logged warnings, on standard error.

    A terminal shows a bar for each running stage; piped output gets one line per stage, or one per
    step of the `BATCH_STAGES`.
    """
    console = Console(stderr=True)
    progress_bars = rich.progress.Progress(
        "{task.description}",
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
        "left",
        console=console,
        transient=True,
        speed_estimate_period=3600,
        disable=not console.is_terminal,
    )
    task_ids: dict[str, rich.progress.TaskID] = {}
    printed_stages: set[str] = set()

    def report_progress(stage: str, done: int, total: int) -> None:
        if stage not in task_ids:
            task_ids[stage] = progress_bars.add_task(stage)
        progress_bars.update(task_ids[stage], completed=done, total=total)
        if done >= total:
            progress_bars.remove_task(task_ids.pop(stage))
        if console.is_terminal:
            return
        if stage in BATCH_STAGES:
            console.out(f"{stage}: {done} of {total} done")
        elif stage not in printed_stages:
            console.out(stage)
            printed_stages.add(stage)

    handler = _WarningHandler(console)
    logging.getLogger().addHandler(handler)
    try:
        with progress_bars:
            yield report_progress
    finally:
        logging.getLogger().removeHandler(handler)


def _format_result(result: qulymph.Result) -> str:
    summary = result.summary
    if not summary:
        return "FAILED"
    if "no_cells" in summary:
        text = "no cells"
    else:
        text = f"{summary['cells']:,} cells in {summary['tissue_mm2']:.2f} mm2"
    if summary.get("warnings"):
        text += " (UNRELIABLE)"
    if subtype := summary.get("subtype"):
        text += f"; {subtype} ({summary['probabilities'][subtype]:.0%})"
    elif summary.get("no_call"):
        text += f"; no call: {summary['no_call']}"
    if summary["synthetic"]:
        text += " [synthetic]"
    if result.skipped:
        text += " [already current]"
    return text


def _format_call(result: CaseResult | FilePrediction) -> str:
    if result.subtype:
        return f"{result.subtype} ({result.probabilities[result.subtype]:.0%})"
    return f"no call: {result.no_call}"


def show_results(results: list[qulymph.Result]) -> None:
    """Print the result of each slide, and then that of each case."""
    name_width = max((len(result.name) for result in results), default=0)
    indent = " " * name_width
    for result in results:
        click.echo(f"{result.name:<{name_width}}  {_format_result(result)}")
        if result.note:
            click.echo(f"{indent}  {result.note}")
        if result.report:
            click.echo(f"{indent}  Report: {result.report}")
    for case in qulymph.case_results(results):
        call = _format_call(case)
        click.echo(f"Case {case.case}, {case.slides} slide(s): {call} {case.disagreement}".strip())
        if case.model_notes:
            click.echo(f"  {case.model_notes}")
    if any(result.summary for result in results):
        click.echo(_RESEARCH_NOTICE)


def show_file_predictions(predictions: list[FilePrediction]) -> None:
    """Print the subtype of each feature file."""
    name_width = max((len(prediction.file.name) for prediction in predictions), default=0)
    for prediction in predictions:
        click.echo(f"{prediction.file.name:<{name_width}}  {_format_call(prediction)}")
    click.echo(_RESEARCH_NOTICE)


def _format_label(correction: Correction) -> str:
    label = correction.label or "no label"
    timestamp = time.strftime("%Y-%m-%d %H:%M", time.localtime(correction.time))
    return f"{label} ({correction.source}, {timestamp}, id {correction.id[:10]})"


def _format_position(correction: Correction) -> str:
    return f"{correction.slide_name} at {correction.x:.0f}, {correction.y:.0f}"


def show_corrections(correction_list: CorrectionList, list_each: bool) -> None:
    """Print the conflicts and the total, preceded by every active correction if `list_each`."""
    if list_each:
        for correction in (*correction_list.active, *correction_list.areas):
            click.echo(f"{_format_position(correction)}: {_format_label(correction)}")
    for conflict in correction_list.conflicts:
        earlier, later = sorted(conflict, key=lambda correction: correction.time)
        click.echo(
            f"Conflict on {_format_position(later)}: "
            f"{_format_label(later)} wins over {_format_label(earlier)}"
        )
    total = f"{len(correction_list.active):,} corrections"
    if area_count := len(correction_list.areas):
        total = (
            f"{len(correction_list.active) + area_count:,} corrections ({area_count:,} of areas)"
        )
    if correction_list.imported_count:
        total += f", {correction_list.imported_count:,} of them newly imported"
    if correction_list.merged_count:
        total += f", {correction_list.merged_count:,} of them newly merged"
    click.echo(f"{total}.")
