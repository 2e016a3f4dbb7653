"""The immutable set of models with which every interface analyses slides."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import shapely

from qulymph.cells.classifier import CellClassifier
from qulymph.cells.rule_based import CellRules
from qulymph.cells.segmenters.registry import DEFAULT_SEGMENTER, create_segmenter
from qulymph.cells.segmenters.unet import LEGACY_WEIGHTS, UnetSegmenter
from qulymph.compartments.model import CompartmentModel
from qulymph.data.annotations import Annotation
from qulymph.errors import QulymphError
from qulymph.features.bag import Bag, BagSource
from qulymph.features.cell_models import CellModels
from qulymph.features.extractors import Arrays
from qulymph.features.imported.bags import build_file_bag
from qulymph.features.imported.files import read_feature_file, resolve_feature_directory
from qulymph.features.patches import MIN_CELLS
from qulymph.filesystem import get_code_version
from qulymph.pipeline.analysis import SlideAnalysis, compute_extraction_key, create_analysis
from qulymph.pipeline.imported_analysis import ImportedFeatureAnalysis, get_feature_digest
from qulymph.pipeline.no_call_rules import check_scale, check_synthetic_model, resolve_slide_no_call
from qulymph.progress import Progress, Stage, ignore_progress
from qulymph.runtime.devices import choose_device
from qulymph.slides.slide import Slide
from qulymph.slides.tiling import PATCH_UM
from qulymph.storage.area_labels import convert_area_labels
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.feature_directory import get_feature_directory
from qulymph.storage.models import Model, open_model
from qulymph.storage.settings import get_current_model, mark_legacy_workspace, uses_legacy_defaults
from qulymph.storage.transfer import read_nucleus_polygons
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.no_call import NoCall, NoCallReason
from qulymph.subtyping.prediction import SlidePrediction

if TYPE_CHECKING:
    from qulymph.subtyping.classifier import SubtypeClassifier


def _describe_missing_bag(analysis: SlideAnalysis, config: ModelConfig) -> str:
    """Return the message that explains why `analysis` has no scorable patch."""
    if config.imported_features and analysis.tissue.area_mm2:
        return "No patch of the feature file lies in enough analysed tissue."
    if analysis.excluded_regions:
        return "Too little tissue is left without its inked, folded or blurred areas."
    if analysis.tiles and config.requires_cells:
        return f"No {PATCH_UM:.0f} µm patch holds the {MIN_CELLS} cells that are needed."
    if analysis.tissue.area_mm2:
        return "Too little tissue was found."
    return "No tissue was found."


def _find_feature_directory(
    model: Model | None, features: str | Path | None, workspace_directory: Path | None
) -> Path | None:
    """Return `features`, or else the workspace's directory, if `model` needs imported features."""
    if not (model and model.metadata.method and model.config.imported_features):
        if features:
            subject = f"the model {model.folder} is none" if model else "no --model is given"
            raise QulymphError(
                f"--features needs a model that was trained on imported features, but {subject}; "
                "leave out --features, or train a model with it."
            )
        return None
    if features:
        return resolve_feature_directory(features)
    return get_feature_directory(workspace_directory.absolute()) if workspace_directory else None


@dataclass(frozen=True)
class Pipeline:
    """A segmenter, a cell classifier, a compartment model and optionally a subtype classifier.

    Create one with `Pipeline.load`, and derive variants with `dataclasses.replace`. Networks are
    loaded on first use. A pipeline holds no state of a slide or a run, and can be pickled.
    """

    cell_models: CellModels = field(default_factory=CellModels)
    model: Model | None = None
    """The saved model, which may have a subtype classifier."""
    graph_cell_models: CellModels | None = None
    """The cell models that the subtype classifier was trained with, if not `cell_models`."""
    skip_subtyping: bool = False
    """If true, `predict_slide` predicts nothing, even with a subtype classifier."""
    compartment_model: CompartmentModel = field(default_factory=CompartmentModel)
    region_types: tuple[str, ...] = ()
    """The names of the cell types that get proposed regions in addition to the default ones."""
    feature_directory: Path | None = None
    """The directory of the slides' feature files, for a model of imported features."""

    @classmethod
    def load(
        cls,
        model: str | Path | None = None,
        *,
        device: str = "auto",
        segmenter: str = DEFAULT_SEGMENTER,
        weights: str | Path | None = None,
        features: str | Path | None = None,
        workspace_directory: Path | None = None,
    ) -> Self:
        """Return the pipeline of the model directory `model`.

        `model` defaults to the current model of `workspace_directory`, which is a project's
        directory or a results directory. With no model, `segmenter` and `weights` select the
        segmenter, cells are classified by shape, and no subtype is predicted. A workspace from 0.5
        or earlier keeps that release's segmenter and cell types until it is upgraded.

        `features` is the directory of the slides' feature files, for a model that was trained on
        imported features. It defaults to the workspace's.
        """
        choose_device(device)  # Raises for an unavailable device before any file is read.
        is_legacy = False
        if workspace_directory and model:
            mark_legacy_workspace(workspace_directory)
        elif workspace_directory:
            is_legacy = uses_legacy_defaults(workspace_directory)
            model = get_current_model(workspace_directory)
        saved_model = open_model(Path(model).absolute()) if model else None
        feature_directory = _find_feature_directory(saved_model, features, workspace_directory)
        # Created even with a model, because this validates `segmenter` and `weights`.
        weights_path = Path(weights).absolute() if weights else None
        requested_segmenter = create_segmenter(segmenter, weights_path, device)
        if saved_model is None:
            if is_legacy:
                if segmenter == DEFAULT_SEGMENTER and not weights:
                    requested_segmenter = UnetSegmenter(LEGACY_WEIGHTS, device)
                classifier = CellClassifier(rules=CellRules.ABSOLUTE)
                return cls(CellModels(requested_segmenter, classifier))
            return cls(CellModels(requested_segmenter))
        if weights:
            raise QulymphError(
                f"The model {model} includes its own segmenter; to change that, give --weights "
                "to 'train' or 'retrain'."
            )
        return cls(
            saved_model.load_cell_models(device),
            saved_model,
            saved_model.load_graph_cell_models(device),
            compartment_model=saved_model.load_compartments().model,
            feature_directory=feature_directory,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Omit the loaded subtype classifier, which each worker loads for its own device."""
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}

    @property
    def device(self) -> str:
        """The device that networks run on. "auto" is resolved in each process that uses it."""
        return choose_device(self.cell_models.segmenter.device)

    @cached_property
    def model_config(self) -> ModelConfig | None:
        """The configuration of the subtype classifier, or None if there is none."""
        return self.model.config if self.model and self.model.metadata.method else None

    @property
    def has_legacy_cell_types(self) -> bool:
        """Whether the cell types are those of 0.5 and earlier, which `retrain` can upgrade."""
        return self.cell_models.cell_classifier.rules is CellRules.ABSOLUTE

    @property
    def predicts_subtypes(self) -> bool:
        """Whether `predict_slide` runs a subtype classifier."""
        return self.model_config is not None and not self.skip_subtyping

    @cached_property
    def _subtype_classifier(self) -> SubtypeClassifier:
        assert self.model
        return self.model.load_subtype_classifier(self.device)

    def analyse_slide(
        self,
        slide: Slide,
        selection_px: shapely.Geometry | None = None,
        *,
        corrections: CorrectionStore | None = None,
        nuclei_path: Path | None = None,
        annotations: Sequence[Annotation] = (),
        model_config: ModelConfig | None = None,
        redo: bool = False,
        progress: Progress = ignore_progress,
    ) -> SlideAnalysis:
        """Return the analysis of `slide`, whose stages run on first use.

        `selection_px`, in full-resolution pixels, restricts it to the cells whose centres lie
        inside. `nuclei_path` is a file of polygons from the plugin, which replace the segmenter's.
        `redo` recomputes cached stages. Raises QulymphError if the pixel size is unsuitable for
        `model_config`, which defaults to the pipeline's.
        """
        config = model_config or self.model_config
        slide.validate_scale(
            needs_nuclei=bool(nuclei_path) or config is None or config.requires_cells,
            allow_photographs=config is not None and config.uncalibrated,
        )
        analysis = create_analysis(
            slide,
            self.cell_models,
            selection_um=slide.to_microns(selection_px),
            imported_polygons=read_nucleus_polygons(nuclei_path, slide.mpp)
            if nuclei_path
            else None,
            corrections=corrections,
            annotations=annotations,
            redo=redo,
            progress=progress,
        )
        areas = corrections.list_active_areas(analysis.slide_identity) if corrections else []
        analysis = replace(
            analysis,
            model_config=config,
            graph_cell_models=self.graph_cell_models,
            compartment_model=self.compartment_model,
            area_corrections=convert_area_labels(areas, slide.mpp),
        )
        if config and config.imported_features:
            return ImportedFeatureAnalysis.from_analysis(analysis, self.feature_directory)
        return analysis

    def get_graph_analysis(self, analysis: SlideAnalysis) -> SlideAnalysis:
        """Return `analysis` with the cell models that the subtype classifier was trained with."""
        if self.graph_cell_models is None:
            return analysis
        # The copy shares the cache, so `redo` recomputes each entry only once.
        return replace(analysis, cell_models=self.graph_cell_models)

    def load_feature_bag(self, path: str | Path) -> Bag:
        """Return the input of `predict_subtype` for a .h5, .pt or .npy file, without its slide.

        Raises QulymphError unless the model was trained on feature files of the same kind.
        """
        config = self.model_config
        if config is None or config.imported_features is None or config.requires_cells:
            raise QulymphError(
                f"{path} needs a model that was trained on a cohort of feature files; for another "
                "model, give the slide to 'annotate'."
            )
        file = read_feature_file(Path(path))
        file.spec.validate_match(config.imported_features, path, "the model needs")
        if not len(file):
            raise QulymphError(f"{path} has no patch; check the tissue segmentation of its slide.")
        source = BagSource(
            is_synthetic=False,
            is_photograph=False,
            core_count=0,
            quality_warnings=(),
            extraction_key=compute_extraction_key(config, self.cell_models),
        )
        return replace(build_file_bag(file, config.use_context), source=source)

    def predict_subtype(self, bag: Bag) -> SlidePrediction:
        """Return the class probabilities and patch attention for `SlideAnalysis.extract_bag()`.

        The prediction's `no_call` is the one that `annotate` reports. Raises QulymphError where
        `annotate` reports no probabilities: for a synthetic model on a real slide, and for a model
        trained without a pixel size on a slide that has one. It also raises for a bag that
        another pipeline extracted.
        """
        if self.model is None or self.model_config is None:
            raise QulymphError(
                "This pipeline has no subtype classifier; give Pipeline.load a trained model."
            )
        if bag.source is None:
            raise QulymphError("bag.source is None; give a bag from SlideAnalysis.extract_bag().")
        bag_cell_models = self.graph_cell_models or self.cell_models
        if bag.source.extraction_key != compute_extraction_key(self.model_config, bag_cell_models):
            raise QulymphError(
                "The bag was extracted with another pipeline's models; extract it from an analysis "
                "that this pipeline's analyse_slide returned."
            )
        if no_call := check_scale(self.model, bag.source.is_photograph):
            raise QulymphError(no_call.message)
        if no_call := check_synthetic_model(self.model, bag.source.is_synthetic):
            raise QulymphError(no_call.message)
        prediction = self._subtype_classifier.predict(bag)
        no_call = resolve_slide_no_call(self.model, bag.source, prediction.no_call)
        return replace(prediction, no_call=no_call)

    def predict_slide(
        self, analysis: SlideAnalysis
    ) -> tuple[SlidePrediction | None, NoCall | None]:
        """Return the slide's prediction and the reason, if any, for reporting no subtype.

        The prediction is None if the model cannot be applied to the slide. Both are None unless
        the pipeline predicts subtypes.
        """
        config = self.model_config
        if self.model is None or config is None or self.skip_subtyping:
            return None, None
        if no_call := check_scale(self.model, analysis.slide.is_photograph):
            return None, no_call
        graph_analysis = self.get_graph_analysis(analysis)
        if not graph_analysis.has_bag(config):
            message = _describe_missing_bag(graph_analysis, config)
            return None, NoCall(NoCallReason.INSUFFICIENT_TISSUE, message)
        if no_call := check_synthetic_model(self.model, analysis.slide.reader.is_synthetic):
            return None, no_call

        def compute_arrays() -> Arrays:
            bag = graph_analysis.build_bag([config])
            assert bag
            analysis.progress(Stage.SUBTYPING, 0, 1)
            prediction = self._subtype_classifier.predict(bag)
            analysis.progress(Stage.SUBTYPING, 1, 1)
            return prediction.to_arrays()

        # Cached, because for an analysed slide importing torch takes longer than everything else.
        key = (
            "prediction",
            get_code_version(),
            graph_analysis.key,
            graph_analysis.cell_models.key,
            analysis.compartments_key if config.spec.uses_morphometry else None,
            get_feature_digest(analysis),
            self.model.subtype_key,
            self.device,
        )
        prediction = SlidePrediction.from_arrays(
            analysis.cache.get(key, compute_arrays),
            self.model.metadata.classes,
            config.expert_titles,
        )
        source = analysis.describe_bag_source()
        no_call = resolve_slide_no_call(self.model, source, prediction.no_call)
        return replace(prediction, no_call=no_call), no_call
