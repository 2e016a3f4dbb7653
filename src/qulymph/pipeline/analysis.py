"""The cells, compartments and bag of one slide, for both training and annotation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.cells.segmenters.imported import ImportedPolygons
from qulymph.compartments.areas import CompartmentMap, find_compartments
from qulymph.compartments.classes import AreaCorrection
from qulymph.compartments.grid import CellGrid, GridBlock, build_cell_grid, summarise_cells
from qulymph.compartments.model import CompartmentModel
from qulymph.data.annotations import Annotation
from qulymph.data.duplicates import THUMBNAIL_PX, Keypoints, detect_keypoints
from qulymph.errors import QulymphError
from qulymph.features.bag import Bag, BagSource
from qulymph.features.cell_models import CellModels
from qulymph.features.encoders.encoder import Encoder
from qulymph.features.extraction import extract_bag
from qulymph.features.morphometry import (
    MORPHOMETRY_EMBEDDING,
    compute_slide_features,
    list_feature_names,
)
from qulymph.features.patches import MIN_CELLS, Patches, create_empty_patches
from qulymph.features.scorable import find_scorable_patches
from qulymph.filesystem import compute_digest
from qulymph.pipeline.cell_analysis import CellAnalysis
from qulymph.pipeline.morphometry import measure_patch_features
from qulymph.pipeline.quality import find_warnings
from qulymph.progress import Progress, Stage, ignore_progress
from qulymph.runtime.devices import choose_device
from qulymph.slides.slide import Slide
from qulymph.slides.tiling import Tile
from qulymph.slides.tissue import OVERVIEW_MPP
from qulymph.storage.cache import SlideCache
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.identity import resolve_slide_identity
from qulymph.subtyping.model_config import ModelConfig, plan_extraction

_COMPARTMENT_STAGE = "Finding compartments"


def describe_required_patch(config: ModelConfig) -> str:
    """Return what a slide needs at least one of to have a bag, for use in messages."""
    return f"patch of {MIN_CELLS} cells" if config.requires_cells else "patch of tissue"


def compute_extraction_key(config: ModelConfig | None, cell_models: CellModels) -> str:
    """Return the `BagSource.extraction_key` of a bag extracted with these models."""
    return compute_digest(config, cell_models.key)


@dataclass(frozen=True, eq=False, repr=False)
class SlideAnalysis(CellAnalysis):
    """The analysis of an open slide, as `Pipeline.analyse_slide` returns it.

    It adds the stages that are computed from the classified cells: compartments and bags.
    """

    annotations: Sequence[Annotation]
    model_config: ModelConfig | None = None
    """The subtype model for which `extract_bag` extracts features."""
    graph_cell_models: CellModels | None = None
    """The cell models that the subtype model was trained with, if they are not `cell_models`."""
    compartment_model: CompartmentModel = field(default_factory=CompartmentModel)
    area_corrections: Sequence[AreaCorrection] = ()
    """The slide's corrections of compartments, oldest first."""

    @cached_property
    def cell_grid(self) -> CellGrid:
        """The statistics of the corrected cells by grid square, from the cached tiles."""

        def summarise_tile(tile: Tile) -> GridBlock:
            cells, _ = self.load_corrected_cells(tile)
            return summarise_cells(cells, cells.coarse_probabilities, self.lymphocyte_reference)

        blocks = self.map_tiles(_COMPARTMENT_STAGE, summarise_tile)
        return build_cell_grid(blocks, self.tissue)

    @cached_property
    def compartments(self) -> CompartmentMap:
        """The compartments of `region_um` outside `excluded_regions`, with `area_corrections`."""
        grid = self.cell_grid  # Before the artefacts, which detecting the cells also yields.
        analysed_um = self.region_um.difference(self.excluded_um)
        return find_compartments(grid, self.compartment_model, analysed_um, self.area_corrections)

    @property
    def compartments_key(self) -> str:
        """A digest of what determines `compartments`, other than the cells."""
        areas = [
            (area.polygon_um.wkb, area.class_name, area.colour, area.is_rejection)
            for area in self.area_corrections
        ]
        return compute_digest(self.compartment_model.key, areas)

    def create_slide_analysis(self) -> SlideAnalysis:
        """Return an analysis of the entire slide, without corrections or imported nuclei."""
        return create_analysis(self.slide, self.cell_models)

    def describe_bag_source(self) -> BagSource:
        """Return the inputs of the no-call rules. This runs the cached quality checks."""
        cores_px = [annotation.area_px for annotation in self.annotations if annotation.is_core]
        core_centres_um = shapely.get_coordinates(shapely.centroid(cores_px)) * self.slide.mpp
        return BagSource(
            is_synthetic=self.slide.reader.is_synthetic,
            is_photograph=self.slide.is_photograph,
            core_count=int(shapely.contains_xy(self.region_um, core_centres_um).sum()),
            quality_warnings=tuple(find_warnings(self)),
            extraction_key=compute_extraction_key(
                self.model_config, self.graph_cell_models or self.cell_models
            ),
        )

    def read_thumbnail(self) -> NDArray[np.uint8]:
        """Return the region's bounding box as (H, W, 3) RGB; max(H, W) is THUMBNAIL_PX."""
        left, top, right, bottom = self.region_um.bounds
        mpp = max(right - left, bottom - top) / THUMBNAIL_PX
        width = max(round((right - left) / mpp), 1)
        height = max(round((bottom - top) / mpp), 1)
        if mpp < OVERVIEW_MPP:
            return self.slide.read_region(left / mpp, top / mpp, width, height, mpp)
        overview = self.tissue.thumbnail
        return np.asarray(cv2.resize(overview, (width, height), interpolation=cv2.INTER_AREA))

    def load_keypoints(self) -> dict[str, Keypoints]:
        """Return the thumbnail's keypoints, by which duplicate images are detected."""
        key = "landmarks", self._region_key
        return self.cache.get(key, lambda: detect_keypoints(self.read_thumbnail()))

    def has_bag(self, config: ModelConfig) -> bool:
        """Return whether the region has a patch that a model with `config` can score."""
        # Computed even if the model needs no cells: every caller needs them, and detecting the
        # cells first yields the artefacts without a second pass over the pixels.
        patches = self.patches
        if config.requires_cells:
            coordinates = patches.coordinates[patches.cellular_indices]
        else:
            coordinates = self.tissue.patch_coordinates
        return bool(self._find_scorable(coordinates).any())

    def build_bag(
        self, configs: Sequence[ModelConfig], *, training: bool = False, use_labels: bool = True
    ) -> Bag | None:
        """Return one bag with the features of all `configs`, or None if no patch is scorable.

        All `configs` must score the same patches. `training` adds the inputs that only training
        needs. With `use_labels=False`, labelled cells keep their predicted types.
        """
        patches = self._select_scorable_patches(configs, use_labels)
        if not len(patches):
            return None
        bag = extract_bag(
            self.slide,
            patches,
            plan_extraction(configs, training),
            choose_device(self.cell_models.segmenter.device),
            self.cache.get,
            partial(self.progress, Stage.PATCH_ENCODING),
        )
        if any(config.spec.uses_morphometry for config in configs):
            features = self._measure_patch_features(patches, use_labels)
            bag = replace(bag, embeddings={**bag.embeddings, MORPHOMETRY_EMBEDDING: features})
        return bag

    def measure_features(self) -> dict[str, float]:
        """Return the inputs of the method `morphometry` by name; NaN for an undefined feature.

        They describe composition, nuclear shape, neighbourhoods and follicles. All are NaN if no
        patch is scorable.
        """
        cell_types = self.cell_models.cell_classifier.cell_types
        names = list_feature_names([cell_type.name for cell_type in cell_types])
        patches = self._select_scorable_patches([ModelConfig("morphometry", ())], use_labels=True)
        if not len(patches):
            return dict.fromkeys(names, np.nan)
        values = compute_slide_features(self._measure_patch_features(patches, use_labels=True))
        return dict(zip(names, values.tolist(), strict=True))

    def extract_bag(self) -> Bag:
        """Return the input of `Pipeline.predict_subtype`: one row for each scorable patch.

        Without a subtype model, the embeddings are ResNet18's last layer. Raises QulymphError if
        no patch is scorable.
        """
        config = self.model_config or ModelConfig("image", (Encoder.fetch(),))
        analysis = self
        if self.graph_cell_models:
            analysis = replace(self, cell_models=self.graph_cell_models)
        bag = analysis.build_bag([config])
        if bag is None:
            raise QulymphError(
                f"{self.slide.path} has no {describe_required_patch(config)} in the analysed "
                "region; check the pixel size, or select a larger region."
            )
        return replace(bag, source=self.describe_bag_source())

    def _measure_patch_features(self, patches: Patches, use_labels: bool) -> NDArray[np.float32]:
        ignores_areas = self.area_corrections and not use_labels
        analysis = replace(self, area_corrections=()) if ignores_areas else self
        return measure_patch_features(self, patches, analysis.compartments, use_labels)

    def _find_scorable(self, coordinates: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return for each of the (P, 2) patch coordinates whether a model may score the patch."""
        return find_scorable_patches(coordinates, self.slide.size_um, self._collect_artefact_runs())

    def _select_scorable_patches(self, configs: Sequence[ModelConfig], use_labels: bool) -> Patches:
        """Return the patches of the bag. Their cells have only the cell classifier's types."""
        if not configs[0].requires_cells:
            coordinates = self.tissue.patch_coordinates
            return create_empty_patches(coordinates[self._find_scorable(coordinates)])
        type_count = len(self.cell_models.cell_classifier.cell_types)
        include_deep_features = any(config.spec.uses_tissue_graph for config in configs)
        if use_labels and type_count == len(self.cell_types) and not include_deep_features:
            patches = self.patches
        else:
            patches = self._build_patches(type_count, use_labels, include_deep_features)
        indices = patches.cellular_indices
        return patches.take(indices[self._find_scorable(patches.coordinates[indices])])


def create_analysis(
    slide: Slide,
    cell_models: CellModels,
    *,
    selection_um: shapely.Geometry | None = None,
    imported_polygons: ImportedPolygons | None = None,
    corrections: CorrectionStore | None = None,
    annotations: Sequence[Annotation] = (),
    redo: bool = False,
    progress: Progress = ignore_progress,
) -> SlideAnalysis:
    """Open the slide's cache, read its corrections and return its analysis.

    Unlike `Pipeline.analyse_slide`, this does not validate the slide's pixel size.
    """
    cache = SlideCache(slide, cell_models.segmenter.device, redo)
    identity = resolve_slide_identity(corrections, slide) if corrections else cache.slide_identity
    region_um = shapely.box(0, 0, *slide.size_um)
    if selection_um is not None:
        region_um = region_um.intersection(shapely.make_valid(selection_um))
        if region_um.area == 0:
            raise QulymphError(f"The selection lies outside {slide.path}; draw it on the image.")
    return SlideAnalysis(
        slide=slide,
        cell_models=cell_models,
        cache=cache,
        slide_identity=identity,
        region_um=region_um,
        is_whole_slide=selection_um is None,
        imported_polygons=imported_polygons,
        correction_store=corrections,
        corrections=corrections.list_active(identity) if corrections else [],
        annotations=annotations,
        progress=progress,
    )
