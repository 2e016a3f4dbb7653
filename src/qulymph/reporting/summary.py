"""Building the content of a slide's summary.json."""

import math
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from qulymph.compartments.follicles import Follicle
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.reporting.architecture import Architecture
from qulymph.reporting.evidence import CompartmentEvidence
from qulymph.reporting.explanation import Explanation
from qulymph.reporting.findings import (
    describe_follicle,
    describe_gallery_cell,
    describe_reference,
    list_findings,
)
from qulymph.reporting.gallery import GalleryCell
from qulymph.reporting.profiles import CellProfile
from qulymph.reporting.proposed_region import ProposedRegion
from qulymph.storage.schemas import RESULTS_FORMAT
from qulymph.storage.summary import (
    ArchitectureRecord,
    EvidenceRecord,
    FollicleRecord,
    GalleryRecord,
    ProfileRecord,
    Provenance,
    RegionRecord,
    SlideSummary,
)

RESEARCH_ONLY = "For research only. Not for diagnosis."


def _encode_profiles(
    profiles: dict[str, CellProfile], type_names: list[str]
) -> dict[str, ProfileRecord]:
    def key_by_type[T](values: list[T]) -> dict[str, T]:
        return dict(zip(type_names, values, strict=True))

    return {
        name: {
            "patches": profile.patch_count,
            "cell_types": key_by_type(profile.type_counts.tolist()),
            "adjacencies": key_by_type([key_by_type(row) for row in profile.edge_counts.tolist()]),
        }
        for name, profile in profiles.items()
    }


def _round_defined(value: float) -> float | None:
    return None if math.isnan(value) else round(float(value), 4)


def _round_values(values: dict[str, float]) -> dict[str, float]:
    return {name: round(float(value), 4) for name, value in values.items()}


def _encode_architecture(
    architecture: Architecture, type_names: list[str], is_custom: bool
) -> ArchitectureRecord:
    summary = architecture.follicle_summary
    classes = architecture.compartments.classes
    return {
        "follicles": len(summary.follicles),
        "cut_follicles": int(summary.cut_count),
        "follicles_per_mm2": _round_defined(summary.follicles_per_mm2),
        "follicular_share": _round_defined(summary.follicular_fraction),
        "diffuse_share": _round_defined(summary.diffuse_fraction),
        "large_cells_per_field": _round_defined(summary.mean_count_per_field),
        "counted_types": list(summary.counted_type_names),
        "measurements": _round_values(summary.get_measurements()),
        "compartments_mm2": _round_values(architecture.compartments.get_area_mm2_by_class()),
        "cell_types": {
            name: dict(zip(type_names, counts, strict=True))
            for (name, _), counts in zip(classes, architecture.type_counts.tolist(), strict=True)
        },
        "taught": is_custom,
    }


def _encode_follicle(
    follicle: Follicle, counted_type_names: tuple[str, ...], mpp: NDArray[np.float64]
) -> FollicleRecord:
    field = follicle.field
    x, y = (field.centre_um / mpp).round(1).tolist()
    size_px = np.ptp(np.reshape(follicle.polygon_um.bounds, (2, 2)), axis=0) / mpp
    return {
        "number": follicle.number,
        "class": follicle.class_name,
        "x": x,
        "y": y,
        "diameter_px": round(float(size_px.max()), 1),
        "cut": bool(follicle.is_cut),
        "counted": bool(follicle.is_counted),
        "sentence": describe_follicle(follicle, counted_type_names),
        "measurements": _round_values(follicle.get_measurements()),
        "cell_types": follicle.type_counts,
        "field": {
            "x": x,
            "y": y,
            "area_mm2": round(field.area_mm2, 6),
            "cells": field.cell_count,
            "per_field": round(field.count_per_field, 4),
        },
    }


def _encode_region(region: ProposedRegion, mpp: NDArray[np.float64]) -> RegionRecord:
    x, y = (region.focus_um / mpp).round(1).tolist()
    return {
        "class": region.class_name,
        "sentence": region.description,
        "x": x,
        "y": y,
        "weak": region.is_weak,
        "shares": region.type_shares,
    }


def _encode_gallery_cell(
    cell: GalleryCell, type_names: list[str], mpp: NDArray[np.float64]
) -> GalleryRecord:
    x, y = (cell.centre_um / mpp).round(1).tolist()
    return {
        "x": x,
        "y": y,
        "type": type_names[cell.type_index],
        "area_um2": round(cell.area_um2, 1),
        "diameter_px": round(float(cell.diameter_um / mpp[0]), 1),
        "sentence": describe_gallery_cell(cell, type_names[cell.type_index]),
    }


def _encode_evidence(evidence: CompartmentEvidence) -> EvidenceRecord:
    rows = np.c_[evidence.attention, evidence.evidence_fractions, evidence.area_fractions].tolist()
    return {
        "sentence": evidence.describe(),
        "compartments": {
            name: _round_values(dict(zip(("attention", "evidence", "area"), row, strict=True)))
            for name, row in zip(evidence.class_names, rows, strict=True)
        },
    }


def _add_measurements(
    summary: SlideSummary, analysis: SlideAnalysis, explanation: Explanation, type_names: list[str]
) -> None:
    """Add the lymphocyte reference, architecture, gallery and heatmap ranges."""
    mpp = analysis.slide.mpp
    if reference := explanation.reference:
        summary["lymphocyte_reference"] = {
            "measured": reference.is_measured,
            "area_um2": round(reference.area_um2, 2),
            "cells": reference.cell_count,
            "sentence": describe_reference(explanation),
        }
    follicles = []
    if architecture := explanation.architecture:
        is_custom = analysis.compartment_model.is_custom
        summary["architecture"] = _encode_architecture(architecture, type_names, is_custom)
        counted_names = architecture.follicle_summary.counted_type_names
        follicles = [
            _encode_follicle(follicle, counted_names, mpp)
            for follicle in architecture.follicle_summary.follicles
        ]
    summary["follicles"] = follicles
    summary["gallery"] = [
        _encode_gallery_cell(cell, type_names, mpp) for cell in explanation.gallery
    ]
    ranges = explanation.heatmap.ranges | explanation.fine_heatmap.ranges
    summary["heatmap_ranges"] = {name: list(limits) for name, limits in ranges.items()}


def _add_subtype(summary: SlideSummary, explanation: Explanation, type_names: list[str]) -> None:
    """Add the keys that are present only when a subtype model was used."""
    summary["subtype"] = explanation.subtype
    summary["no_call"] = explanation.no_call.message if explanation.no_call else None
    summary["model_notes"] = explanation.model_notes
    if explanation.compartment_evidence:
        summary["evidence_by_compartment"] = _encode_evidence(explanation.compartment_evidence)
    if explanation.features:
        summary["features"] = explanation.features
    prediction = explanation.prediction
    if not prediction:
        summary["probabilities"] = {}
        summary["scores"] = {}
        return
    classes = prediction.classes
    summary["probabilities"] = dict(zip(classes, prediction.probabilities.tolist(), strict=True))
    summary["scores"] = dict(zip(classes, prediction.scores.tolist(), strict=True))
    summary["experts"] = {
        name: dict(zip(classes, scores.tolist(), strict=True))
        for name, scores in prediction.expert_scores.items()
    }
    summary["top_patches"] = _encode_profiles(explanation.class_profiles, type_names)


def build_summary(
    slide_name: str,
    analysis: SlideAnalysis,
    explanation: Explanation,
    warnings: list[str],
    corrected_cells: list[dict[str, Any]],
    provenance: Provenance,
) -> SlideSummary:
    """Return the summary of an analysed slide, with an empty list of files and no checksums.

    `corrected_cells` holds the records of `describe_corrected_cells`.
    """
    slide = analysis.slide
    type_names = [cell_type.name for cell_type in explanation.cell_types]
    type_counts = explanation.slide_profile.type_counts
    # The remaining required keys are added last, so that the file starts with the results.
    summary = cast(
        SlideSummary,
        {
            "format": RESULTS_FORMAT,
            "slide": slide_name,
            "synthetic": slide.reader.is_synthetic,
            "warnings": warnings,
            "use": RESEARCH_ONLY,
            "findings": list_findings(explanation),
        },
    )
    summary["cells"] = int(type_counts.sum())
    summary["tissue_mm2"] = None if slide.is_photograph else round(explanation.tissue.area_mm2, 4)
    summary["excluded_mm2"] = {
        region.title: round(region.polygon_um.area / 1e6, 4)
        for region in explanation.excluded_regions
    }
    summary["cell_types"] = dict(zip(type_names, type_counts.tolist(), strict=True))
    summary["regions"] = [_encode_region(region, slide.mpp) for region in explanation.regions]
    if explanation.prediction or explanation.no_call:
        _add_subtype(summary, explanation, type_names)
    if explanation.prediction or explanation.annotation_profiles:
        summary["own_regions"] = _encode_profiles(explanation.annotation_profiles, type_names)
    _add_measurements(summary, analysis, explanation, type_names)
    if slide.is_photograph:
        summary["no_cells"] = "With no pixel size, no cells were found."
    elif not slide.resolves_nuclei:
        summary["no_cells"] = "The image is too coarse to find cells in."
    deleted_positions = {
        (correction.x, correction.y)
        for correction in analysis.corrections
        if correction.is_deletion
    }
    summary["corrections"] = {
        "labelled": sum(cell["corrected"] for cell in corrected_cells),
        "deleted": len(deleted_positions),
        "areas": len(analysis.area_corrections),
    }
    summary["made_by"] = provenance
    summary["files"] = []
    return summary
