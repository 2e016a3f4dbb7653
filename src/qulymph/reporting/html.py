"""The HTML report of a slide: one page that embeds its images and fetches nothing."""

import base64
import hashlib
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from qulymph.cells.table import CellType
from qulymph.compartments.follicles import FIELD_AREA_MM2
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.pipeline.pipeline import Pipeline
from qulymph.reporting.explanation import TRAINING_SLIDE_NOTE, Explanation
from qulymph.reporting.figures import MAX_NUMBERED_FOLLICLES, SlideFigures
from qulymph.reporting.heatmap import FULL_SCALE_SCORE
from qulymph.reporting.profiles import CellProfile
from qulymph.storage.summary import SlideSummary

_MAX_CLOSE_UPS_PER_CLASS = 3
_MAX_CLOSE_UPS = 12


@dataclass(frozen=True)
class _GraphCellProfiles:
    """The top patches in the subtype model's cell types, after the cell classifier is retrained."""

    cell_types: tuple[CellType, ...]
    class_profiles: dict[str, CellProfile]
    median_profiles: dict[str, dict[str, Any]]
    """Of the training slides, by subtype."""


def _to_data_url(image: NDArray[np.uint8]) -> str:
    jpeg = simplejpeg.encode_jpeg(np.ascontiguousarray(image), quality=85, colorsubsampling="444")
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


@cache
def _create_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("qulymph.reporting")
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        optimized=False,  # Constant folding takes longer than it saves in one rendering.
    )
    environment.filters["to_data_url"] = _to_data_url
    environment.filters["thousands"] = "{:,}".format
    # The page's content security policy admits this script alone, by its digest.
    script = loader.get_source(environment, "save_figures.js")[0]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {"enumerate": enumerate, "script": script, "script_digest": digest}
    return environment


def load_template(template_name: str) -> jinja2.Template:
    """Return a file of reporting/templates, which is compiled once per process."""
    return _create_environment().get_template(template_name)


def render_template(template_name: str, **values: Any) -> str:
    """Render a file of reporting/templates with `values`, escaping HTML."""
    return load_template(template_name).render(**values)


def _format_figure_notice(summary: SlideSummary) -> str:
    limits = ["qulymph, for research only"]
    if summary["synthetic"]:
        limits.append("synthetic slide")
    if summary["warnings"]:
        limits.append("counts unreliable")
    if TRAINING_SLIDE_NOTE in summary.get("model_notes", []):
        limits.append("training slide")
    return "; ".join(limits)


def _select_close_ups(explanation: Explanation) -> list[int]:
    """Return the indices of the regions that get a close-up: the first few of each class."""
    class_names = [region.class_name for region in explanation.regions]
    ranks = [class_names[:index].count(name) for index, name in enumerate(class_names)]
    indices = [index for index, rank in enumerate(ranks) if rank < _MAX_CLOSE_UPS_PER_CLASS]
    return sorted(sorted(indices, key=ranks.__getitem__)[:_MAX_CLOSE_UPS])


def _profile_graph_cells(
    pipeline: Pipeline, analysis: SlideAnalysis, explanation: Explanation
) -> _GraphCellProfiles | None:
    """Return None unless the subtype model uses other cell types than `analysis`."""
    prediction = explanation.prediction
    metadata = pipeline.model.metadata.graph_cells if pipeline.model else None
    if not prediction or not metadata:
        return None
    graph_analysis = pipeline.get_graph_analysis(analysis)
    class_profiles = {
        subtype: CellProfile.from_top_patches(graph_analysis.patches, prediction, class_index)
        for class_index, subtype in enumerate(prediction.classes)
    }
    return _GraphCellProfiles(graph_analysis.cell_types, class_profiles, metadata.class_profiles)


def render_report(
    pipeline: Pipeline, analysis: SlideAnalysis, explanation: Explanation, summary: SlideSummary
) -> str:
    """Return the text of report.html."""
    graph_cells = _profile_graph_cells(pipeline, analysis, explanation)
    median_profiles = pipeline.model.metadata.class_profiles if pipeline.model else {}
    # All bars of neighbour counts use one scale.
    profiles = [
        explanation.slide_profile,
        *explanation.class_profiles.values(),
        *explanation.annotation_profiles.values(),
    ]
    medians = list(median_profiles.values())
    if graph_cells:
        profiles += graph_cells.class_profiles.values()
        medians += graph_cells.median_profiles.values()
    neighbour_counts = [profile.neighbours for profile in profiles]
    neighbour_counts += [median["neighbours"] for median in medians]
    return render_template(
        "report.html",
        explanation=explanation,
        summary=summary,
        figures=SlideFigures(analysis, explanation, _format_figure_notice(summary)),
        close_up_indices=_select_close_ups(explanation),
        max_follicle_count=MAX_NUMBERED_FOLLICLES,
        field_area_mm2=FIELD_AREA_MM2,
        full_scale_score=FULL_SCALE_SCORE,
        median_profiles=median_profiles,
        graph_cells=graph_cells,
        max_neighbour_count=max(1, *map(np.max, neighbour_counts)),
    )
