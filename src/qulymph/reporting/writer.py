"""Writing the results directory of an analysed slide."""

from functools import partial
from pathlib import Path
from typing import Any

from qulymph.filesystem import create_temporary_directory, remove_stale_temporary_directories
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.provenance import describe_provenance
from qulymph.pipeline.quality import find_warnings
from qulymph.pipeline.result import Result
from qulymph.reporting import geojson
from qulymph.reporting.cell_limit import build_cell_filter
from qulymph.reporting.classes import list_annotation_classes, list_region_classes
from qulymph.reporting.corrected_cells import describe_corrected_cells
from qulymph.reporting.explanation import Explanation, explain_slide
from qulymph.reporting.html import render_report
from qulymph.reporting.summary import build_summary
from qulymph.reporting.tables import write_follicle_table
from qulymph.storage import transfer
from qulymph.storage.results import publish_results, require_same_slide
from qulymph.storage.summary import SlideSummary

_WRITING_STAGE = "Writing cells"
_EXCLUDED_WARNING_FRACTION = 0.05
"""The user is warned if the excluded area exceeds this fraction of the tissue."""
_IMPORTED_NUCLEI_WARNING = (
    "The model was trained on qulymph's nuclei, and may misjudge another tool's."
)


def _write_transfer_files(
    directory: Path,
    analysis: SlideAnalysis,
    explanation: Explanation,
    summary: SlideSummary,
    corrected_cells: list[dict[str, Any]],
    max_cell_count: int,
) -> None:
    """Write the binary cells and the manifest that the plugin imports into QuPath."""
    mpp = analysis.slide.mpp
    cell_filter = None
    if analysis.uses_segmenter and summary["cells"] > max_cell_count:
        cell_filter = build_cell_filter(analysis, explanation.regions, max_cell_count)
    typed_tiles = analysis.map_tiles(_WRITING_STAGE, analysis.load_typed_cells)
    transfer.write_cell_columns(directory / transfer.CELLS_FILE, typed_tiles, mpp, cell_filter)
    transfer.write_import_manifest(
        directory / transfer.MANIFEST_FILE,
        summary,
        mpp,
        analysis.cell_types,
        list_annotation_classes(explanation),
        corrected_cells,
    )


def _write_overlays(directory: Path, analysis: SlideAnalysis, explanation: Explanation) -> None:
    """Write the GeoJSON of the heatmaps, compartments, counted fields and regions."""
    mpp = analysis.slide.mpp
    size_um = analysis.slide.size_um
    classes = list_region_classes(explanation)
    geojson.write_heatmap(directory / "heatmap.geojson", explanation.heatmap, size_um, mpp)
    geojson.write_heatmap(
        directory / "fine-heatmap.geojson", explanation.fine_heatmap, size_um, mpp
    )
    geojson.write_compartments(directory / "compartments.geojson", explanation.architecture, mpp)
    geojson.write_fields(directory / "fields.geojson", explanation.architecture, mpp)
    geojson.write_regions(directory / "regions.geojson", explanation.regions, classes, mpp)
    geojson.write_regions(
        directory / "excluded.geojson",
        explanation.excluded_regions,
        classes,
        mpp,
        is_numbered=False,
    )


def _format_warnings(
    analysis: SlideAnalysis, explanation: Explanation, summary: SlideSummary
) -> str:
    """Return the warnings to display with the result, joined by spaces."""
    messages = [*summary["warnings"], *explanation.model_notes]
    if explanation.prediction and not analysis.uses_segmenter:
        messages.append(_IMPORTED_NUCLEI_WARNING)
    excluded_mm2 = sum(summary["excluded_mm2"].values())
    if excluded_mm2 > _EXCLUDED_WARNING_FRACTION * (summary["tissue_mm2"] or 0):
        artefact_names = ", ".join(summary["excluded_mm2"])
        messages.append(f"{excluded_mm2:.2f} mm² is left out as {artefact_names}.")
    return " ".join(messages)


def write_results(
    pipeline: Pipeline,
    analysis: SlideAnalysis,
    name: str,
    output_directory: Path,
    max_cell_count: int | None = None,
) -> Result:
    """Predict the subtype of `analysis`, and replace the result files in `output_directory`.

    `max_cell_count` is the number of cell objects that QuPath can hold for a project image; the
    cells are then written as the plugin's transfer files. Without it they are written as GeoJSON.
    """
    name = name.encode(errors="replace").decode()  # A file name need not be valid Unicode.
    remove_stale_temporary_directories(output_directory.parent)
    with create_temporary_directory(output_directory) as staging_directory:
        prediction, no_call = pipeline.predict_slide(analysis)
        warnings = find_warnings(analysis)
        explanation = explain_slide(pipeline, analysis, prediction, no_call)
        corrected_cells = describe_corrected_cells(analysis, analysis.corrections)
        provenance = describe_provenance(pipeline, analysis)
        summary = build_summary(name, analysis, explanation, warnings, corrected_cells, provenance)

        validate = None
        if max_cell_count is None:
            typed_tiles = analysis.map_tiles(_WRITING_STAGE, analysis.load_typed_cells)
            geojson.write_cells(
                staging_directory, typed_tiles, analysis.cell_types, analysis.slide.mpp
            )
            # Outside a project the directory is named after the file stem, which is not unique.
            validate = partial(
                require_same_slide,
                output_directory,
                provenance["source"],
                analysis.correction_store,
            )
            # `retrain` annotates the slide again with the same annotations.
            provenance["regions"] = [
                [annotation.area_px.wkb_hex, annotation.class_name]
                for annotation in analysis.annotations
            ]
        else:
            _write_transfer_files(
                staging_directory, analysis, explanation, summary, corrected_cells, max_cell_count
            )
        _write_overlays(staging_directory, analysis, explanation)
        write_follicle_table(staging_directory / "follicles.csv", summary)
        report = render_report(pipeline, analysis, explanation, summary)
        (staging_directory / "report.html").write_text(report, encoding="utf-8")

        # The plugin deletes the binary cells after importing them, so they have no checksum.
        file_names = {path.name for path in staging_directory.iterdir()}
        summary["files"] = sorted(file_names - {transfer.CELLS_FILE})
        publish_results(staging_directory, output_directory, summary, validate)
    return Result(
        name, output_directory, summary, note=_format_warnings(analysis, explanation, summary)
    )
