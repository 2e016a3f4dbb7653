"""The sentences that open a slide's report. They state measurements, never a grade or diagnosis."""

import math

from qulymph.cells.rule_based import CellRules
from qulymph.compartments.follicles import FIELD_AREA_MM2, Follicle, FollicleSummary
from qulymph.reporting.cell_regions import MAX_REGIONS_PER_SEARCH
from qulymph.reporting.explanation import Explanation
from qulymph.reporting.gallery import GalleryCell

_MIN_STATED_AREA_MM2 = 0.01
_MIN_COMPARTMENT_CELL_COUNT = 100
"""The share of large cells is not stated for a compartment with fewer cells."""


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _describe_follicles(summary: FollicleSummary) -> list[str]:
    if not summary.follicles:
        mantle_text = ""
        if summary.follicular_area_mm2 >= _MIN_STATED_AREA_MM2:
            mantle_text = (
                f" {summary.follicular_area_mm2:.2f} mm² looks like mantle, with no centre."
            )
        return ["No follicle was found." + mantle_text]
    cut_text = f" ({summary.cut_count} cut by an edge)" if summary.cut_count else ""
    sentences = [
        f"{_format_count(len(summary.follicles), 'follicle')}{cut_text} in "
        f"{summary.lymphoid_area_mm2:.2f} mm² of lymphoid tissue: {summary.follicles_per_mm2:.1f} "
        f"per mm². That tissue is {summary.follicular_fraction:.0%} follicular and "
        f"{summary.diffuse_fraction:.0%} diffuse."
    ]
    if counted := summary.counted_follicles:
        cell_count = sum(follicle.field.cell_count for follicle in counted)
        area_mm2 = sum(follicle.field.area_mm2 for follicle in counted)
        sentences.append(
            f"{' or '.join(summary.counted_type_names)}: {summary.mean_count_per_field:.0f} cells "
            f"per high-power field of {FIELD_AREA_MM2} mm², from {cell_count:,} counted in "
            f"{area_mm2:.3f} mm² of {_format_count(len(counted), 'follicle')}."
        )
    return sentences


def _describe_large_cells(explanation: Explanation) -> str:
    assert explanation.architecture
    large_indices = explanation.architecture.large_type_indices
    totals = explanation.slide_profile.type_counts
    shares = [
        f"{name} {counts[large_indices].sum() / counts.sum():.1%}"
        for (name, _), counts in zip(
            explanation.architecture.compartments.classes,
            explanation.architecture.type_counts,
            strict=True,
        )
        if counts.sum() >= _MIN_COMPARTMENT_CELL_COUNT
    ]
    details = f": {', '.join(shares)}" if len(shares) > 1 else ""
    share = totals[large_indices].sum() / totals.sum()
    return f"Large lymphoid cells are {share:.1%} of the {totals.sum():,} cells{details}."


def _describe_regions(explanation: Explanation) -> list[str]:
    sentences = []
    first = len(explanation.evidence_regions) + 1
    for search in explanation.region_searches:
        count = len(search.regions)
        if count == 0:
            sentences.append(f"No area is significantly enriched in {search.subject}.")
        elif count == 1:
            sentences.append(f"Region {first} is enriched in {search.subject}.")
        else:
            last = first + count - 1
            numbers = f"{first} {'and' if count == 2 else 'to'} {last}"
            limit = "; there may be more" if count == MAX_REGIONS_PER_SEARCH else ""
            sentences.append(f"Regions {numbers} are enriched in {search.subject}{limit}.")
        first += count
    return sentences


def describe_reference(explanation: Explanation) -> str:
    """Return a sentence that states which nuclear sizes the rule-based types use."""
    assert explanation.reference
    if explanation.cell_rules is CellRules.ABSOLUTE:
        return (
            "The types by shape use the fixed sizes of qulymph 0.5, whatever the size of this "
            "slide's lymphocytes: Large is a nucleus of 40 µm² or more."
        )
    return explanation.reference.describe()


def list_findings(explanation: Explanation) -> list[str]:
    """Return what was measured of the slide's architecture and cells; empty without cells."""
    if not explanation.architecture or not explanation.slide_profile.type_counts.any():
        return []
    return [
        *_describe_follicles(explanation.architecture.follicle_summary),
        _describe_large_cells(explanation),
        *_describe_regions(explanation),
        describe_reference(explanation),
    ]


def describe_follicle(follicle: Follicle, counted_type_names: tuple[str, ...]) -> str:
    """Return a follicle's main measurements as sentences."""
    if follicle.is_cut:
        return f"{follicle.class_name}, cut by an edge, so its size and mantle are not measured."
    parts = [f"{follicle.class_name}, {follicle.diameter_um:.0f} µm across."]
    if follicle.mantle_completeness > 0:
        thickness_um = follicle.mantle_thickness_um
        thickness = "" if math.isnan(thickness_um) else f" of {thickness_um:.0f} µm"
        parts.append(f"A mantle{thickness} surrounds {follicle.mantle_completeness:.0%} of it.")
    else:
        parts.append("No mantle was found.")
    field = follicle.field
    parts.append(
        f"{' or '.join(counted_type_names)}: {field.cell_count:,} in {field.area_mm2:.3f} mm², or "
        f"{field.count_per_field:.0f} per field of {FIELD_AREA_MM2} mm²."
    )
    return " ".join(parts)


def describe_gallery_cell(cell: GalleryCell, type_name: str) -> str:
    """Return a gallery cell's type and size as a sentence."""
    return (
        f"{type_name}: the nucleus is {cell.diameter_um:.0f} µm across and covers "
        f"{cell.area_um2:.0f} µm², {cell.relative_area:.1f} times a small lymphocyte's area."
    )
