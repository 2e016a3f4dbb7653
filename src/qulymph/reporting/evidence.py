"""Where a subtype model's evidence lies: in which regions, and in which compartments."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.compartments.areas import CompartmentMap
from qulymph.compartments.classes import is_follicle_or_mantle_class
from qulymph.features.regions import propose_regions
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.pipeline.pipeline import Pipeline
from qulymph.reporting.heatmap import FULL_SCALE_SCORE
from qulymph.reporting.profiles import TOP_PATCH_FRACTION, compare_type_shares, describe_region
from qulymph.reporting.proposed_region import ProposedRegion, format_region_class
from qulymph.slides.tiling import PATCH_UM
from qulymph.subtyping.prediction import SlidePrediction

_MAX_TOP_CLASS_REGIONS = 5
_MAX_OTHER_CLASS_REGIONS = 2
_MAX_WEAK_SCORE = FULL_SCALE_SCORE / 4
"""A region's evidence is weak if a slide of only such patches would score less."""
_MIN_NOTABLE_EXCESS = 0.1
"""By how much a compartment's share of the evidence must exceed its share of the area."""


def format_evidence_class(subtype: str) -> str:
    """Return the QuPath class name of the regions that support `subtype`."""
    return format_region_class("Evidence for", subtype)


def rank_classes(prediction: SlidePrediction) -> list[int]:
    """Return the class indices by descending score."""
    return [int(index) for index in np.argsort(-prediction.scores, kind="stable")]


def _find_class_regions(
    analysis: SlideAnalysis,
    prediction: SlidePrediction,
    class_index: int,
    training_frequencies: Sequence[float],
) -> list[ProposedRegion]:
    """Return the regions whose patches favour `class_index` over every other class.

    A region with weak evidence is returned only for the called class, and is described as weak.
    """
    subtype = prediction.classes[class_index]
    is_called = class_index == rank_classes(prediction)[0]
    attention = prediction.attention
    favouring_attention = np.where(attention.argmax(1) == class_index, attention[:, class_index], 0)
    candidates = propose_regions(
        prediction.coordinates,
        favouring_attention,
        top_fraction=TOP_PATCH_FRACTION,
        max_count=_MAX_TOP_CLASS_REGIONS if is_called else _MAX_OTHER_CLASS_REGIONS,
        title=subtype,
        class_name=format_evidence_class(subtype),
        measurement_name="Attention",
        bounds_um=analysis.region_um,
    )
    # A simplified polygon may include other patches, and a selection may omit a patch's centre.
    centres_um = np.clip(
        (prediction.coordinates + 0.5) * PATCH_UM, *np.reshape(analysis.region_um.bounds, (2, 2))
    )
    type_names = [cell_type.name for cell_type in analysis.cell_types]
    regions = []
    for region in candidates:
        is_inside = shapely.intersects_xy(region.polygon_um.buffer(1), centres_um)
        if not is_inside.any() or attention[is_inside].sum(0).argmax() != class_index:
            continue
        is_weak = bool(attention[is_inside, class_index].mean() * len(attention) < _MAX_WEAK_SCORE)
        if is_weak and not is_called:
            continue
        if len(analysis.patches):
            region.description = describe_region(
                region.polygon_um, analysis.patches, type_names, training_frequencies
            )
        if is_weak:
            region.description = f"{region.description} Its evidence is weak.".lstrip()
        focus_um = centres_um[(favouring_attention * is_inside).argmax()]
        outlined_types = tuple(range(len(type_names)))
        regions.append(
            ProposedRegion(
                **vars(region), focus_um=focus_um, outlined_types=outlined_types, is_weak=is_weak
            )
        )
    return regions


def find_evidence_regions(
    pipeline: Pipeline, analysis: SlideAnalysis, prediction: SlidePrediction
) -> list[ProposedRegion]:
    """Return the evidence regions of every class, by descending score of the class."""
    assert pipeline.model
    metadata = pipeline.model.metadata
    # After retraining, the training slides' profiles exist only in the subtype model's cell types.
    graph_profiles = (metadata.graph_cells or metadata).class_profiles
    graph_analysis = pipeline.get_graph_analysis(analysis)
    graph_type_names = [cell_type.name for cell_type in graph_analysis.cell_types]
    regions = []
    for class_index in rank_classes(prediction):
        subtype = prediction.classes[class_index]
        frequencies = metadata.class_profiles.get(subtype, {}).get("frequencies", ())
        graph_frequencies = graph_profiles.get(subtype, {}).get("frequencies", ())
        for region in _find_class_regions(analysis, prediction, class_index, frequencies):
            region.type_shares = compare_type_shares(
                region.polygon_um, graph_analysis.patches, graph_type_names, graph_frequencies
            )
            regions.append(region)
    return regions


@dataclass(frozen=True)
class CompartmentEvidence:
    """The attention for the called subtype, summed over each of C compartments."""

    subtype: str
    class_names: list[str]
    attention: NDArray[np.float64]
    """(C,). A patch's attention is divided between its compartments by their areas."""
    area_fractions: NDArray[np.float64]
    """(C,): of the scored area."""

    @property
    def evidence_fractions(self) -> NDArray[np.float64]:
        """(C,): of the sum over the compartments that favour the subtype; 0 for the others."""
        positive = self.attention.clip(0)
        return np.asarray(positive / positive.sum())

    def describe(self) -> str:
        """Return a sentence that names a compartment only if its evidence exceeds its area."""
        names = np.array(self.class_names)
        is_follicular = np.array([is_follicle_or_mantle_class(name) for name in names])
        masks = {"inside follicles": is_follicular}
        masks |= {f"in the compartment {name}": names == name for name in names[~is_follicular]}
        excess = self.evidence_fractions - self.area_fractions
        location = max(masks, key=lambda location: excess[masks[location]].sum())
        mask = masks[location]
        if excess[mask].sum() < _MIN_NOTABLE_EXCESS:
            return (
                f"The evidence for {self.subtype} is spread over the compartments roughly in "
                "proportion to their areas."
            )
        evidence_fraction = self.evidence_fractions[mask].sum()
        if evidence_fraction > 0.5:
            opening = f"Most of the evidence for {self.subtype} lies {location}"
        else:
            opening = f"The evidence for {self.subtype} is densest {location}"
        return (
            f"{opening}: {evidence_fraction:.0%} of it, in "
            f"{self.area_fractions[mask].sum():.0%} of the scored area."
        )


def sum_evidence_by_compartment(
    prediction: SlidePrediction, compartments: CompartmentMap
) -> CompartmentEvidence | None:
    """Return None if the scored patches lie in no compartment that favours the top class."""
    class_index = rank_classes(prediction)[0]
    fractions = compartments.get_patch_fractions(prediction.coordinates)
    weights = fractions / fractions.sum(1, keepdims=True).clip(1e-9)
    attention = prediction.attention[:, class_index] @ weights
    if not (attention > 0).any():
        return None
    # A patch counts as a whole in both sums, so that equal attention gives equal fractions.
    areas = weights.sum(0)
    indices = np.flatnonzero(areas)
    return CompartmentEvidence(
        prediction.classes[class_index],
        [compartments.classes[index].name for index in indices],
        attention[indices],
        areas[indices] / areas.sum(),
    )
