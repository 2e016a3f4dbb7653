"""A slide of a workspace, with the settings of its last analysis."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from qulymph.data.annotations import Annotation
from qulymph.errors import QulymphError
from qulymph.filesystem import write_atomically
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.provenance import describe_source
from qulymph.progress import Progress, ignore_progress
from qulymph.qupath.entries import ProjectEntry
from qulymph.slides.slide import Slide, open_slide
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.results import SUMMARY_FILE, is_from_other_slide, read_summary
from qulymph.storage.summary import SlideSummary
from qulymph.storage.transfer import NUCLEI_FILE

SELECTION_DIRECTORY = "selection"
"""The subdirectory of a slide's results that holds those of its latest selection."""
_REGIONS_FILE = f"{SELECTION_DIRECTORY}/areas.wkb"
logger = logging.getLogger(__name__)


@dataclass
class WorkspaceSlide:
    """A slide file or project entry, and its results. Geometries are in full-resolution pixels."""

    name: str
    source: ProjectEntry | Path
    results_directory: Path
    mpp_override: float | None = None
    """The pixel size that the user gave for the current command."""
    case: str = ""
    is_open: bool = False
    """Whether QuPath has the image open."""
    is_changing_models: bool = False
    """Whether the current command replaces the segmenter of the last analysis on purpose."""

    @property
    def entry(self) -> ProjectEntry:
        """The project entry. Only for a slide whose `source` is one."""
        assert isinstance(self.source, ProjectEntry)
        return self.source

    @property
    def path(self) -> Path:
        """The slide's file. Raises QulymphError for an entry that is made of several images."""
        return self.source if isinstance(self.source, Path) else self.source.slide_path

    @cached_property
    def summary(self) -> SlideSummary | None:
        """The whole slide's summary, or else its latest selection's. It is read once."""
        selection_directory = self.results_directory / SELECTION_DIRECTORY
        return read_summary(self.results_directory) or read_summary(selection_directory)

    @property
    def _provenance(self) -> dict[str, Any]:
        return dict(self.summary.get("made_by", {})) if self.summary else {}

    @property
    def last_settings(self) -> dict[str, Any]:
        """The settings of the last analysis; empty if there was none."""
        return dict(self._provenance.get("settings", {}))

    @property
    def last_model(self) -> dict[str, Any]:
        """`Model.describe()` of the last analysis's model; empty if there was none."""
        return dict(self._provenance.get("model") or {})

    @property
    def last_annotations(self) -> list[Annotation]:
        """The annotations that the last analysis received through `annotate --regions`."""
        return [
            Annotation(shapely.from_wkb(wkb_hex), class_name)
            for wkb_hex, class_name in self._provenance.get("regions", [])
        ]

    @property
    def last_region_types(self) -> tuple[str, ...]:
        """The cell types for which the last analysis proposed regions on request."""
        return tuple(self.last_settings.get("region_types", ()))

    @property
    def uses_existing_nuclei(self) -> bool:
        """Whether the last analysis classified another tool's detections."""
        return bool(self.last_settings.get("nuclei") == "existing")

    @property
    def is_analysed(self) -> bool:
        """Whether the whole slide or any selection has results."""
        return (self.results_directory / SUMMARY_FILE).exists() or bool(self.analysed_region_px)

    @property
    def analysed_region_px(self) -> shapely.Geometry | None:
        """The union of the analysed selections; None if the whole slide was analysed."""
        regions_path = self.results_directory / _REGIONS_FILE
        if (self.results_directory / SUMMARY_FILE).exists() or not regions_path.exists():
            return None
        return shapely.from_wkb(regions_path.read_bytes())

    def add_analysed_region(self, region_px: shapely.Geometry) -> None:
        """Extend `analysed_region_px` by `region_px`."""
        union = shapely.union_all([self.analysed_region_px, shapely.make_valid(region_px)])
        write_atomically(self.results_directory / _REGIONS_FILE, union.wkb)

    @cached_property
    def effective_mpp_override(self) -> float | None:
        """`mpp_override`, or else the last analysis's, unless the declared pixel size changed."""
        mpp_x, mpp_y = self.last_settings.get("mpp", (None, None))
        if self.mpp_override or mpp_x is None or mpp_x != mpp_y:
            return self.mpp_override
        last_source = self._provenance.get("source")
        if last_source and last_source["stated_mpp"] == [mpp_x, mpp_y]:
            return None
        try:
            with self._open_with_mpp(mpp_x) as slide:
                return float(mpp_x) if self._is_last_override_valid(slide) else None
        except QulymphError:  # The caller gets this error when it opens the slide.
            return float(mpp_x)

    def _is_last_override_valid(self, slide: Slide) -> bool:
        is_file = isinstance(self.source, Path)
        if is_file and is_from_other_slide(self.summary, describe_source(slide)):
            return False
        if slide.declared_mpp is None:
            return True
        if last_source := self._provenance.get("source"):
            last_declared_mpp = last_source["stated_mpp"]
            return bool(last_declared_mpp and np.allclose(last_declared_mpp, slide.declared_mpp))
        # A summary from before 0.5 does not record the declared pixel size.
        summary_path = self.results_directory / SUMMARY_FILE
        if is_file and slide.path.stat().st_mtime <= summary_path.stat().st_mtime:
            return True
        if not np.allclose(slide.mpp, slide.declared_mpp):
            logger.warning(
                "%s was analysed at %.4g µm per pixel, but states %.4g, which is used now.",
                self.name,
                slide.mpp[0],
                slide.declared_mpp[0],
            )
        return False

    def _open_with_mpp(self, mpp_override: float | None) -> Slide:
        if isinstance(self.source, ProjectEntry):
            return self.source.open_slide(mpp_override)
        return open_slide(self.source, mpp_override)

    def open_slide(self) -> Slide:
        """Open the slide with `effective_mpp_override`."""
        return self._open_with_mpp(self.effective_mpp_override)


def warn_of_skipped_slide(error_message: str) -> None:
    """Log that a command continues without the slide that failed with `error_message`."""
    logger.warning("Left out: %s", error_message)


def iterate_analyses(
    slides: Sequence[WorkspaceSlide],
    pipeline: Pipeline,
    corrections: CorrectionStore | None,
    progress: Progress = ignore_progress,
) -> Iterator[tuple[WorkspaceSlide, SlideAnalysis]]:
    """Yield each slide's analysis, with its last region and nuclei. One slide is open at a time.

    A slide that cannot be analysed is skipped with a warning, unless it is the only one.
    """
    for slide in slides:
        with ExitStack() as stack:
            try:
                opened_slide = stack.enter_context(slide.open_slide())
                if not slide.is_changing_models:
                    _warn_of_changed_models(slide, pipeline)
                analysis = pipeline.analyse_slide(
                    opened_slide,
                    slide.analysed_region_px,
                    corrections=corrections,
                    nuclei_path=_find_nuclei_file(slide),
                    progress=progress,
                )
                analysis.validate_stain()
            except QulymphError as error:
                if len(slides) == 1:
                    raise
                warn_of_skipped_slide(str(error))
                continue
            yield slide, analysis


def _find_nuclei_file(slide: WorkspaceSlide) -> Path | None:
    path = slide.results_directory / NUCLEI_FILE
    return path if slide.uses_existing_nuclei and path.exists() else None


def _warn_of_changed_models(slide: WorkspaceSlide, pipeline: Pipeline) -> None:
    segmenter_identity = pipeline.cell_models.segmenter.identity
    if slide.last_settings.get("segmenter", segmenter_identity) != segmenter_identity:
        logger.warning("%s was last analysed with another segmenter than now.", slide.name)
    if slide.last_model and not pipeline.model:
        logger.warning(
            "%s was last analysed with the model %s, but no model is used now.",
            slide.name,
            slide.last_model["name"],
        )
