"""Records the progress of a retraining, so that a new process can roll it back or resume it."""

from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import shapely

from qulymph.data.annotations import Annotation
from qulymph.filesystem import compute_digest, write_atomically
from qulymph.qupath.entries import ProjectEntry, get_analysed_plane
from qulymph.training.classifier_scores import CellClassifierScores
from qulymph.workspace.base import SlideTask
from qulymph.workspace.slide import WorkspaceSlide

_STATE_FILE = "state.json"
_TASK_DIRECTORY = "tasks"


class RetrainingState(msgspec.Struct):
    """The completed steps that a resumed retraining must not repeat."""

    model_directory: str | None = None
    """The latest staged model."""
    scores: CellClassifierScores | None = None
    unmatched_count: int | None = None
    needs_refit: bool = True
    """Whether the subtype classifier is still to be refitted, given a cohort."""
    is_reverted: bool = False


class TaskRecord(msgspec.Struct):
    """A started `SlideTask`. A kill can remove the summary that its options were read from."""

    mpp_override: float | None
    region_wkb_hex: str | None
    use_existing_nuclei: bool
    annotations: list[tuple[str, str]]
    """Each annotation's hexadecimal WKB and class name."""
    region_types: tuple[str, ...]
    z_index: int | None
    model_id: tuple[str, str] | None
    """The key and name of the model that the task applies."""
    is_finished: bool = False
    has_crashed: bool = False
    """Whether the process died during the task, which is therefore never run again."""
    error: str | None = None

    def to_task(self, slide: WorkspaceSlide) -> SlideTask:
        """Return the recorded task for `slide`."""
        if isinstance(slide.source, ProjectEntry):
            slide = replace(slide, source=replace(slide.source, z_index=self.z_index))
        return SlideTask(
            slide,
            self.mpp_override,
            shapely.from_wkb(self.region_wkb_hex),
            self.use_existing_nuclei,
            [Annotation(shapely.from_wkb(wkb_hex), name) for wkb_hex, name in self.annotations],
            self.region_types,
        )


@dataclass(frozen=True)
class RetrainingJournal:
    """The journal in a staging directory. Every write is atomic."""

    directory: Path

    def read_state(self) -> RetrainingState:
        """Return the last written state, or the initial one."""
        path = self.directory / _STATE_FILE
        if not path.exists():
            return RetrainingState()
        return msgspec.json.decode(path.read_bytes(), type=RetrainingState)

    def write_state(self, state: RetrainingState) -> None:
        """Replace the state."""
        write_atomically(self.directory / _STATE_FILE, msgspec.json.encode(state))

    def read_record(self, slide: WorkspaceSlide) -> TaskRecord | None:
        """Return the record of the slide's latest task, or None if none has started."""
        path = self._get_record_path(slide)
        return msgspec.json.decode(path.read_bytes(), type=TaskRecord) if path.exists() else None

    def record_start(self, task: SlideTask, model_id: tuple[str, str] | None) -> None:
        """Record `task` before it changes any file."""
        record = TaskRecord(
            task.mpp_override,
            task.region_px.wkb_hex if task.region_px else None,
            task.use_existing_nuclei,
            [(area.area_px.wkb_hex, area.class_name) for area in task.annotations],
            task.region_types,
            get_analysed_plane(task.slide.summary),
            model_id,
        )
        write_atomically(self._get_record_path(task.slide), msgspec.json.encode(record))

    def record_finish(self, slide: WorkspaceSlide, error: str | None) -> None:
        """Record that the slide's started task has ended, with `error` if it failed."""
        record = self.read_record(slide)
        assert record
        record.is_finished = True
        record.error = error
        write_atomically(self._get_record_path(slide), msgspec.json.encode(record))

    def record_crash(self) -> bool:
        """Mark the unfinished task as the cause of a crash. Returns False if there is none."""
        for path in (self.directory / _TASK_DIRECTORY).glob("*.json"):
            record = msgspec.json.decode(path.read_bytes(), type=TaskRecord)
            if not record.is_finished:
                record.is_finished = True
                record.has_crashed = True
                record.error = "qulymph's Python stopped on this image, perhaps out of memory."
                write_atomically(path, msgspec.json.encode(record))
                return True
        return False

    def _get_record_path(self, slide: WorkspaceSlide) -> Path:
        name = compute_digest(str(slide.results_directory))
        return self.directory / _TASK_DIRECTORY / f"{name}.json"
