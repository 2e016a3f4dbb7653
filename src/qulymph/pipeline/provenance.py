"""The record of a result's inputs, and the checks that a stored result is still current."""

import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np

from qulymph.features.graphs import RADIUS_UM
from qulymph.features.imported.files import find_feature_path
from qulymph.features.patches import MIN_CELLS
from qulymph.filesystem import compute_digest, get_code_version
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.pipeline.imported_analysis import get_feature_digest
from qulymph.pipeline.pipeline import Pipeline
from qulymph.qupath.entries import ProjectEntry
from qulymph.slides.readers.registry import list_slide_files
from qulymph.slides.slide import Slide
from qulymph.slides.tiling import ANALYSIS_MPP, PATCH_UM
from qulymph.storage.cache import compute_slide_identity, digest_contents
from qulymph.storage.corrections import CorrectionStore, compute_corrections_digest
from qulymph.storage.results import is_summary_intact
from qulymph.storage.summary import Provenance, SlideSummary, SourceRecord


def _get_model_key(pipeline: Pipeline) -> str | None:
    return pipeline.model.key if pipeline.model else None


def _get_used_feature_digest(pipeline: Pipeline, analysis: SlideAnalysis) -> str | None:
    return get_feature_digest(analysis) if pipeline.predicts_subtypes else None


def _compute_state_digest(slide_path: Path) -> str:
    """Return a digest of the sizes and modification times of the slide's files."""
    file_states = [path.stat() for path in list_slide_files(slide_path)]
    return compute_digest([(state.st_size, state.st_mtime_ns) for state in file_states])


def _compute_content_digest(slide_path: Path) -> str:
    return compute_digest(digest_contents(list_slide_files(slide_path)))


def _compute_areas_digest(store: CorrectionStore | None, slide_identity: str) -> str:
    return compute_corrections_digest(store.list_active_areas(slide_identity) if store else [])


def compute_training_digest(slide: Slide) -> str:
    """Return the one-way digest of `slide` that a model records if it was trained on it."""
    return compute_digest("training slide", compute_slide_identity(slide))


def compute_result_key(pipeline: Pipeline, analysis: SlideAnalysis) -> str:
    """Return a key that is equal for two runs only if they give the same results."""
    annotations = sorted(
        (annotation.area_px.wkb, annotation.class_name, annotation.is_core)
        for annotation in analysis.annotations
    )
    return compute_digest(
        get_code_version(),
        analysis.key,
        analysis.cell_models.key,
        pipeline.graph_cell_models.key if pipeline.graph_cell_models else None,
        _get_model_key(pipeline),
        pipeline.predicts_subtypes,
        _get_used_feature_digest(pipeline, analysis),
        pipeline.region_types,
        analysis.compartments_key,
        annotations,
        os.environ.get("QULYMPH_ANY_STAIN"),
    )


def describe_source(slide: Slide) -> SourceRecord:
    """Return the record that identifies the slide's file. It has only a digest of the path."""
    slide.require_unchanged()
    return {
        "name": slide.path.name.encode(errors="replace").decode(),
        "location": compute_digest(str(slide.path.resolve())),
        "content": _compute_content_digest(slide.path),
        "state": _compute_state_digest(slide.path),
        "stated_mpp": list(slide.declared_mpp) if slide.declared_mpp else None,
        "file_mpp": list(slide.reader.mpp) if slide.reader.mpp else None,
    }


def describe_provenance(pipeline: Pipeline, analysis: SlideAnalysis) -> Provenance:
    """Return the `made_by` record of the slide's summary."""
    slide = analysis.slide
    versions = {name: version(name) for name in ("qulymph", "torch", "openvino")}
    source = describe_source(slide)
    source["slide"] = analysis.slide_identity
    source["corrections"] = compute_corrections_digest(analysis.corrections)
    source["area_corrections"] = _compute_areas_digest(
        analysis.correction_store, analysis.slide_identity
    )
    if feature_digest := _get_used_feature_digest(pipeline, analysis):
        source["features"] = feature_digest
    return {
        "key": compute_result_key(pipeline, analysis),
        "versions": versions | {"code": get_code_version()},
        "source": source,
        "settings": {
            "mpp": [None, None] if slide.is_photograph else slide.mpp.tolist(),
            "z_index": slide.reader.z_index if slide.reader.z_count > 1 else None,
            "analysis_mpp": ANALYSIS_MPP,
            "patch_um": PATCH_UM,
            "min_cells": MIN_CELLS,
            "radius_um": RADIUS_UM,
            "segmenter": pipeline.cell_models.segmenter.identity,
            "cell_rules": pipeline.cell_models.cell_classifier.rules.value,
            "compartments": analysis.compartment_model.key,
            "region_types": list(pipeline.region_types),
            "nuclei": "found" if analysis.uses_segmenter else "existing",
            "whole_slide": analysis.is_whole_slide,
            "device": pipeline.device,
        },
        "model": pipeline.model.describe() if pipeline.model else None,
    }


def _is_same_mpp(first: Sequence[float] | None, second: Sequence[float] | None) -> bool:
    """Compare two pixel sizes, ignoring the order of x and y, which a rotated entry swaps."""
    if not first or not second or not all([*first, *second]):
        return first == second
    return bool(np.allclose(sorted(first), sorted(second)))


def _is_mpp_current(provenance: Provenance, entry: ProjectEntry) -> bool:
    """Return whether the entry's pixel size is the one that was declared or used for a result."""
    source_record = provenance["source"]
    # An entry that stores no pixel size uses its file's.
    current_mpp = entry.declared_mpp or source_record["file_mpp"]
    recorded_mpps = source_record["stated_mpp"], provenance["settings"]["mpp"]
    return any(_is_same_mpp(current_mpp, mpp) for mpp in recorded_mpps)


def _is_file_current(source_record: SourceRecord, slide_path: Path) -> bool:
    """Return whether the slide's files have the recorded content."""
    if not slide_path.exists():  # A slide on a disconnected disk is assumed to be unchanged.
        return True
    if source_record["state"] == _compute_state_digest(slide_path):
        return True
    return source_record["content"] == _compute_content_digest(slide_path)


def _are_features_current(
    source_record: SourceRecord, slide_path: Path, pipeline: Pipeline
) -> bool:
    """Return whether the slide's feature file, if it is accessible, has the recorded content."""
    directory = pipeline.feature_directory
    path = find_feature_path(directory, slide_path) if directory else None
    return path is None or source_record.get("features") == digest_contents([path])[0]


def is_summary_current(
    summary: SlideSummary,
    source: ProjectEntry | Path,
    pipeline: Pipeline,
    corrections: CorrectionStore | None,
) -> bool:
    """Return whether all inputs of `summary` are unchanged, without opening its slide."""
    provenance = summary["made_by"]
    if not is_summary_intact(summary) or provenance["versions"]["code"] != get_code_version():
        return False
    if (provenance["model"] or {}).get("key") != _get_model_key(pipeline):
        return False
    if provenance["settings"]["segmenter"] != pipeline.cell_models.segmenter.identity:
        return False
    if provenance["settings"]["cell_rules"] != pipeline.cell_models.cell_classifier.rules:
        return False
    if provenance["settings"]["compartments"] != pipeline.compartment_model.key:
        return False
    source_record = provenance["source"]
    active_corrections = corrections.list_active(source_record["slide"]) if corrections else []
    if source_record["corrections"] != compute_corrections_digest(active_corrections):
        return False
    if source_record["area_corrections"] != _compute_areas_digest(
        corrections, source_record["slide"]
    ):
        return False
    if isinstance(source, ProjectEntry) and not _is_mpp_current(provenance, source):
        return False
    slide_path = source.slide_path if isinstance(source, ProjectEntry) else source
    if not _are_features_current(source_record, slide_path, pipeline):
        return False
    return _is_file_current(source_record, slide_path)
