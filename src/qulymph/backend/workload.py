"""The work of a menu command, as steps with reference durations, and the timing of those steps.

The reference rates are CPU times on the machine of docs/speed.md. `TimingStore` scales them to this
computer, so they need only be right in proportion to each other.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

from qulymph.pipeline.pipeline import Pipeline
from qulymph.progress import Progress, Stage
from qulymph.qupath.inspection import ImageInspection
from qulymph.runtime.threads import CORE_COUNT, WORKER_COUNT
from qulymph.slides.tiling import PATCH_UM
from qulymph.storage.summary import SlideSummary
from qulymph.storage.timings import TimingStore, is_marked_cached, mark_cached

_NETWORK_STAGE = "Training a network"
_SECONDS_PER_IMAGE = 0.3
_DETECTION_CPU_SECONDS_PER_MM2 = 3.0
_ENCODING_CPU_SECONDS_PER_MM2 = 1.3
_BAG_SECONDS_PER_MM2 = 0.1
_RESULT_SECONDS_PER_MM2 = 0.6
"""Writing the result files, and importing them into QuPath."""
_NETWORK_COUNT = 3
_SMALL_COHORT_SIZE = 54
_SMALL_COHORT_STEPS = 30
"""Training on fewer than `_SMALL_COHORT_SIZE` samples usually stops early."""
_TRAINING_STEPS_PER_SAMPLE = 1.7
_TRAINING_STEP_COSTS = (0.09, 1), (0.26, 128), (0.11, 512)
"""The parts of a step's cost: its seconds, and the bag size in patches at which it saturates."""
_PREDICTION_SECONDS_PER_PATCH = 0.001
_MAX_TRAINING_SPEEDUP = 1.5
"""From further cores. A fold of an evaluation has only one."""


@dataclass(frozen=True)
class WorkStep:
    """One step of the overall progress."""

    title: str
    kind: str
    """The steps of one kind share a measured speed."""
    reference_seconds: float


@dataclass(frozen=True)
class ImageWork:
    """The stages of an image's analysis, and which of them are cached."""

    inspection: ImageInspection
    segmenter_identity: str
    needs_detection: bool
    needs_encoding: bool

    @classmethod
    def from_image(
        cls,
        inspection: ImageInspection,
        summary: SlideSummary | None,
        pipeline: Pipeline,
        uses_encoder: bool,
    ) -> ImageWork:
        """Return the uncached work. `summary` is the image's latest, perhaps from a batch."""
        identity = pipeline.cell_models.segmenter.identity
        settings = summary.get("made_by", {}).get("settings") if summary else None
        is_same_analysis = bool(
            settings
            and settings.get("segmenter") == identity
            and settings.get("nuclei") == "found"
            and tuple(settings["mpp"]) == inspection.mpp
        )
        has_cells = is_same_analysis or is_marked_cached("cells", inspection.key, identity)
        has_embeddings = is_marked_cached("embeddings", inspection.key, identity) or (
            is_same_analysis and "probabilities" in (summary or {})
        )
        return cls(inspection, identity, not has_cells, uses_encoder and not has_embeddings)

    def compute_seconds(self, tissue_mm2: float, output_seconds_per_mm2: float) -> float:
        """Return the reference duration for `tissue_mm2` of the image."""
        cpu_seconds_per_mm2 = (
            self.needs_detection * _DETECTION_CPU_SECONDS_PER_MM2
            + self.needs_encoding * _ENCODING_CPU_SECONDS_PER_MM2
        )
        seconds_per_mm2 = cpu_seconds_per_mm2 / WORKER_COUNT + output_seconds_per_mm2
        return _SECONDS_PER_IMAGE + tissue_mm2 * seconds_per_mm2

    def create_analysis_step(self, is_current: bool = False) -> WorkStep:
        """Return the step that analyses the image, or that only finds its results current."""
        name = self.inspection.entry.name
        if is_current:
            return WorkStep(name, "current", _SECONDS_PER_IMAGE)
        seconds = self.compute_seconds(self.inspection.tissue_mm2, _RESULT_SECONDS_PER_MM2)
        return WorkStep(name, f"analysis {self.needs_detection} {self.needs_encoding}", seconds)

    def mark_completed(self) -> None:
        """Record that the stages of the whole image are now cached."""
        mark_cached("cells", self.inspection.key, self.segmenter_identity)
        if self.needs_encoding:
            mark_cached("embeddings", self.inspection.key, self.segmenter_identity)


def create_bag_steps(samples: Sequence[tuple[ImageWork, float]]) -> list[WorkStep]:
    """Return a step for each sample, given as its image's work and its tissue area in mm²."""
    is_cached = not any(work.needs_detection or work.needs_encoding for work, _ in samples)
    return [
        WorkStep(
            f"Reading the tissue: {number} of {len(samples)}",
            "cached bags" if is_cached else "bags",
            work.compute_seconds(tissue_mm2, _BAG_SECONDS_PER_MM2),
        )
        for number, (work, tissue_mm2) in enumerate(samples, 1)
    ]


def _compute_training_seconds(areas_mm2: Sequence[float], sample_fraction: float) -> float:
    """Return the single-core duration of training a model on `sample_fraction` of the samples."""
    patch_counts = [max(area_mm2 * 1e6 / PATCH_UM**2, 1) for area_mm2 in areas_mm2]
    sample_count = sample_fraction * len(patch_counts)
    is_small = sample_count < _SMALL_COHORT_SIZE
    step_count = _SMALL_COHORT_STEPS if is_small else _TRAINING_STEPS_PER_SAMPLE * sample_count
    step_seconds = fmean(
        sum(seconds * min(patch_count / limit, 1) for seconds, limit in _TRAINING_STEP_COSTS)
        for patch_count in patch_counts
    )
    # A fold predicts its test slides, and a training describes its classes from a few dozen.
    prediction_count = min(len(patch_counts), _SMALL_COHORT_SIZE)
    if sample_fraction < 1:
        prediction_count = math.ceil(len(patch_counts) - sample_count)
    prediction_seconds = prediction_count * fmean(patch_counts) * _PREDICTION_SECONDS_PER_PATCH
    return _NETWORK_COUNT * step_count * step_seconds + prediction_seconds


def create_training_steps(areas_mm2: Sequence[float]) -> list[WorkStep]:
    """Return the steps that train a model on samples with these tissue areas."""
    speedup = min(CORE_COUNT, _MAX_TRAINING_SPEEDUP)
    seconds = _compute_training_seconds(areas_mm2, 1) / speedup / _NETWORK_COUNT
    return [
        WorkStep(f"Training: part {number} of {_NETWORK_COUNT}", "training", seconds)
        for number in range(1, _NETWORK_COUNT + 1)
    ]


def create_fold_steps(areas_mm2: Sequence[float], fold_count: int) -> list[WorkStep]:
    """Return a step for each group of folds that run in parallel."""
    seconds = _compute_training_seconds(areas_mm2, 1 - 1 / fold_count)
    step_count = math.ceil(fold_count / CORE_COUNT)
    return [
        WorkStep(f"Training and testing: part {number} of {step_count}", "folds", seconds)
        for number in range(1, step_count + 1)
    ]


class StepTracker:
    """A `Progress` callback that adds `Stage.STEPS` reports to a training's or an evaluation's.

    `steps` are `sample_count` bag steps, followed by steps that `final_stage` counts.
    """

    def __init__(
        self, steps: Sequence[WorkStep], sample_count: int, final_stage: Stage, progress: Progress
    ) -> None:
        self._steps = steps
        self._sample_count = sample_count
        self._final_stage = final_stage
        self._progress = progress
        self._is_training = False
        self._boundary_times = [time.monotonic()]
        """The start time, followed by the end time of each completed step."""

    def __call__(self, stage: str, done: int, total: int) -> None:
        """Forward a report, unless it is one of those that the steps replace."""
        if stage == Stage.SLIDES:
            self._advance_to(min(done, self._sample_count))
        elif stage == self._final_stage:
            self._is_training = True
            final_count = len(self._steps) - self._sample_count
            # The last step also covers the saving that follows it.
            completed_count = min(math.floor(done / total * final_count + 0.5), final_count - 1)
            self._advance_to(self._sample_count + completed_count)
        elif stage != Stage.MEMBERS:
            # The trainer's titles name experts and gates, which mean nothing to the menu's users.
            self._progress(_NETWORK_STAGE if self._is_training else stage, done, total)

    def _advance_to(self, completed_count: int) -> None:
        # An evaluation can read the slides again for each fold, which restarts their count.
        new_count = completed_count + 1 - len(self._boundary_times)
        if new_count > 0:
            self._boundary_times += [time.monotonic()] * new_count
            self._progress(Stage.STEPS, completed_count, len(self._steps))

    def record_durations(self, timings: TimingStore) -> None:
        """End the last step, and store the total duration of each kind of step."""
        self._advance_to(len(self._steps))
        start_index = 0
        for kind, group in groupby(self._steps, lambda step: step.kind):
            durations = [step.reference_seconds for step in group]
            end_index = start_index + len(durations)
            seconds = self._boundary_times[end_index] - self._boundary_times[start_index]
            timings.record_duration(kind, sum(durations), seconds)
            start_index = end_index
