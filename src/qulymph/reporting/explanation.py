"""The architecture, heatmaps, regions and cell profiles of a slide, for all output files."""

from dataclasses import dataclass

import shapely

from qulymph.cells.reference import LymphocyteReference
from qulymph.cells.rule_based import CellRules
from qulymph.cells.table import CellType
from qulymph.features.regions import Region
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.provenance import compute_training_digest
from qulymph.reporting.architecture import Architecture, measure_architecture
from qulymph.reporting.cell_regions import RegionSearch, search_cell_regions
from qulymph.reporting.cell_survey import survey_cells
from qulymph.reporting.evidence import (
    CompartmentEvidence,
    find_evidence_regions,
    rank_classes,
    sum_evidence_by_compartment,
)
from qulymph.reporting.feature_evidence import describe_feature_evidence
from qulymph.reporting.gallery import GalleryCell
from qulymph.reporting.heatmap import Heatmap
from qulymph.reporting.profiles import CellProfile
from qulymph.reporting.proposed_region import ProposedRegion
from qulymph.slides.tissue import TissueMask
from qulymph.subtyping.feature_evidence import FeatureRecord
from qulymph.subtyping.no_call import NoCall, resolve_no_call
from qulymph.subtyping.prediction import SlidePrediction

TRAINING_SLIDE_NOTE = (
    "The model was trained on this slide, so its result here says nothing about its accuracy."
)


@dataclass
class Explanation:
    """Everything that the summary, the GeoJSON files and the report state about a slide."""

    tissue: TissueMask
    cell_types: tuple[CellType, ...]
    cell_rules: CellRules
    reference: LymphocyteReference | None
    """None, like `architecture`, if the image cannot resolve nuclei."""
    architecture: Architecture | None
    heatmap: Heatmap
    fine_heatmap: Heatmap
    evidence_regions: list[ProposedRegion]
    """Empty, and `compartment_evidence` None, unless a subtype is called."""
    compartment_evidence: CompartmentEvidence | None
    features: list[FeatureRecord]
    """Empty unless the method `morphometry` calls a subtype."""
    region_searches: list[RegionSearch]
    gallery: list[GalleryCell]
    excluded_regions: list[Region]
    slide_profile: CellProfile
    class_profiles: dict[str, CellProfile]
    """The profile of each subtype's top patches, by descending score."""
    annotation_profiles: dict[str, CellProfile]
    """The profile of the user's annotations by class name; '' for unclassified annotations."""
    prediction: SlidePrediction | None
    no_call: NoCall | None
    model_notes: list[str]
    """The limits of the subtype model on this slide, except the one that `no_call` gives."""

    @property
    def regions(self) -> list[ProposedRegion]:
        """All proposed regions, in the order in which they are numbered."""
        cell_regions = [region for search in self.region_searches for region in search.regions]
        return self.evidence_regions + cell_regions

    @property
    def subtype(self) -> str | None:
        """The class with the highest score; None if no call is made."""
        if self.no_call or not self.prediction:
            return None
        return self.prediction.classes[self.prediction.scores.argmax()]

    def get_annotation_profile(self, subtype: str) -> CellProfile | None:
        """Return the profile of the annotations of class `subtype`, or else of the unclassified."""
        profiles = {
            name.casefold(): profile
            for name, profile in self.annotation_profiles.items()
            if profile.patch_count
        }
        return profiles.get(subtype.casefold()) or profiles.get("")


def _profile_annotations(analysis: SlideAnalysis) -> dict[str, CellProfile]:
    """Return the profile of the union of the user's annotations of each class.

    TMA cores are skipped, as is the analysed selection, which would be compared with itself.
    """
    areas_by_class: dict[str, list[shapely.Geometry]] = {}
    for annotation in analysis.annotations:
        area_um = analysis.slide.to_microns(annotation.area_px)
        is_selection = not analysis.is_whole_slide and area_um.buffer(1).covers(analysis.region_um)
        if not annotation.is_core and not is_selection:
            areas_by_class.setdefault(annotation.class_name, []).append(area_um)
    return {
        name: CellProfile.from_patches(analysis.patches.clip_to_area(shapely.union_all(areas_um)))
        for name, areas_um in areas_by_class.items()
    }


def _list_model_notes(
    pipeline: Pipeline, analysis: SlideAnalysis, no_call: NoCall | None
) -> list[str]:
    if not pipeline.model or not pipeline.predicts_subtypes:
        return []
    record = pipeline.model.metadata.training
    notes = []
    if (weakness := resolve_no_call(record, None)) and weakness != no_call:
        notes.append(weakness.message)
    if record.slide_digests and compute_training_digest(analysis.slide) in record.slide_digests:
        notes.append(TRAINING_SLIDE_NOTE)
    return notes


def explain_slide(
    pipeline: Pipeline,
    analysis: SlideAnalysis,
    prediction: SlidePrediction | None,
    no_call: NoCall | None,
) -> Explanation:
    """Measure an analysed slide, and locate the evidence of `prediction` if a call is made."""
    patches = analysis.patches
    resolves_nuclei = analysis.slide.resolves_nuclei
    architecture = measure_architecture(analysis) if resolves_nuclei else None
    survey = survey_cells(analysis)
    class_profiles = {}
    evidence_regions = []
    features = []
    compartment_evidence = None
    if prediction:
        class_profiles = {
            prediction.classes[index]: CellProfile.from_top_patches(patches, prediction, index)
            for index in rank_classes(prediction)
        }
    if pipeline.model and prediction and not no_call:
        evidence_regions = find_evidence_regions(pipeline, analysis, prediction)
        features = describe_feature_evidence(pipeline, prediction)
        if architecture:
            compartment_evidence = sum_evidence_by_compartment(
                prediction, architecture.compartments
            )
    return Explanation(
        tissue=analysis.tissue,
        cell_types=analysis.cell_types,
        cell_rules=analysis.cell_models.cell_classifier.rules,
        reference=analysis.lymphocyte_reference if resolves_nuclei else None,
        architecture=architecture,
        heatmap=Heatmap.from_patches(analysis.tissue, patches, analysis.cell_types, prediction),
        fine_heatmap=Heatmap.from_bins(survey.bins, analysis.cell_types),
        evidence_regions=evidence_regions,
        compartment_evidence=compartment_evidence,
        features=features,
        region_searches=search_cell_regions(analysis, survey, pipeline.region_types),
        gallery=survey.gallery,
        excluded_regions=analysis.excluded_regions,
        slide_profile=CellProfile.from_patches(patches),
        class_profiles=class_profiles,
        annotation_profiles=_profile_annotations(analysis),
        prediction=prediction,
        no_call=no_call,
        model_notes=_list_model_notes(pipeline, analysis, no_call),
    )
