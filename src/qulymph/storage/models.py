"""Loading and saving models. They consist of metadata and weights, so opening one runs no code."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import safetensors.numpy

from qulymph.cells.classifier import CellClassifier
from qulymph.cells.segmenters.registry import SEGMENTERS, load_segmenter
from qulymph.compartments.model import CompartmentModel
from qulymph.errors import QulymphError
from qulymph.features.cell_models import CellModels
from qulymph.features.encoders.encoder import Encoder
from qulymph.features.encoders.module import MODULE_FILES, MODULE_PREFIX, ModuleEncoder
from qulymph.features.extractors import FINEST_DETAIL_MPP
from qulymph.features.imported.spec import FeatureSpec
from qulymph.filesystem import (
    compute_digest,
    compute_file_digest,
    create_directory_atomically,
    create_temporary_directory,
)
from qulymph.slides.tiling import PATCH_UM
from qulymph.storage.migrations import (
    encode_state_dict_keys,
    migrate_model_metadata,
    migrate_state_dict_keys,
)
from qulymph.storage.schemas import (
    BASE_COMPARTMENTS_FILE,
    CELL_CLASSIFIER_FILE,
    COMPARTMENTS_FILE,
    ENSEMBLE_FILE,
    GRAPH_FILE_PREFIX,
    METADATA_FILE,
    MODEL_FORMAT,
    OOD_DETECTOR_FILE,
    OOD_TENSOR_NAMES,
    CellModelsMetadata,
    CompartmentsMetadata,
    EncoderSchema,
    FeatureSpecSchema,
    JsonObject,
    ModelConfigSchema,
    ModelFile,
    ModelMetadata,
    encode_model_metadata,
    encode_segmenter_name,
    encode_struct,
    encode_training_record,
    read_versioned_json,
)
from qulymph.subtyping.methods import METHODS
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.training_record import TrainingRecord

if TYPE_CHECKING:
    from qulymph.subtyping.classifier import SubtypeClassifier

_MAX_WEIGHTS_GB = 20
_MAX_METADATA_BYTES = 10_000_000
_MAX_MEMBER_COUNT = 20
_MAX_INPUT_WIDTH = 100_000
_MAX_CLASS_COUNT = 255


def _decode_encoder(stored: EncoderSchema | JsonObject, directory: Path) -> Encoder:
    fields = msgspec.structs.asdict(msgspec.convert(stored, EncoderSchema))
    if fields["hub_id"].startswith(MODULE_PREFIX):
        return ModuleEncoder(**fields, source=directory.absolute())
    return Encoder(**fields)


def _encode_encoder(encoder: Encoder) -> JsonObject:
    fields = {name: getattr(encoder, name) for name in EncoderSchema.__struct_fields__}
    return encode_struct(EncoderSchema(**fields))


def _decode_config(stored: JsonObject, directory: Path) -> ModelConfig:
    fields = msgspec.structs.asdict(msgspec.convert(stored, ModelConfigSchema))
    fields["encoders"] = tuple(_decode_encoder(item, directory) for item in fields["encoders"])
    if features := fields["imported_features"]:
        fields["imported_features"] = FeatureSpec(**msgspec.structs.asdict(features))
    return ModelConfig(**fields)


def _encode_config(config: ModelConfig) -> JsonObject:
    fields = {name: getattr(config, name) for name in ModelConfigSchema.__struct_fields__}
    if config.imported_features:
        fields["imported_features"] = FeatureSpecSchema(**asdict(config.imported_features))
    fields["encoders"] = tuple(map(_encode_encoder, config.encoders))
    return encode_struct(ModelConfigSchema(**fields))


def _validate_metadata(metadata: ModelMetadata, directory: Path) -> None:
    """Raise ValueError for impossible values: metadata is untrusted, and sizes allocations."""
    counts = [len(metadata.classes), len(metadata.cell_types)]
    if metadata.graph_cells:
        counts.append(len(metadata.graph_cells.cell_types))
    if metadata.method:
        config = _decode_config(metadata.config_json, directory)
        if config.method not in METHODS:
            raise QulymphError(
                f"{directory} has the unknown method '{config.method[:80]}'; upgrade qulymph or, "
                "if it is your own fusion, call qulymph.register_fusion before loading it."
            )
        if not config.feature_titles:
            raise ValueError("it has no encoder")
        if not FINEST_DETAIL_MPP <= config.detail_mpp <= PATCH_UM:
            raise ValueError(f"its pixel size, detail_mpp={config.detail_mpp}, is out of range")
        if not 0 < metadata.member_count <= _MAX_MEMBER_COUNT:
            raise ValueError(f"it must have 1 to {_MAX_MEMBER_COUNT} members")
        if max(config.input_widths.values()) > _MAX_INPUT_WIDTH:
            raise ValueError(f"it has more than {_MAX_INPUT_WIDTH:,} inputs")
        counts.append(len(config.encoders))
    if max(counts) > _MAX_CLASS_COUNT:
        raise ValueError(f"it has more than {_MAX_CLASS_COUNT} classes")
    _ = metadata.training  # Decoding the record validates it.


@contextmanager
def _translate_load_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except QulymphError:
        raise
    except Exception as error:  # Mismatched files can raise any type of error.
        reason = " ".join(str(error).split())[:200]
        raise QulymphError(
            f"{directory} is not a complete qulymph model ({reason}); "
            "give the directory that 'qulymph train' wrote."
        ) from error


@dataclass(frozen=True)
class CustomCompartments:
    """A compartment model, with what a later retraining needs in order to replace it."""

    model: CompartmentModel = field(default_factory=CompartmentModel)
    base: CompartmentModel = field(default_factory=CompartmentModel)
    """The model from which `model` was fitted: the default, or another workspace's."""
    correction_id: str = ""
    """The ID of one of its area corrections, by which a workspace identifies its own model."""
    area_count: int = 0


@dataclass(frozen=True)
class Model:
    """A model directory, whose files were trained together and match the digest `key`."""

    folder: Path
    metadata: ModelMetadata
    key: str

    def __str__(self) -> str:
        description = self._describe_classifiers()
        if (compartments := self.metadata.compartments) and compartments.area_count:
            description += (
                f" Its compartments are learned from {compartments.area_count:,} area(s)."
            )
        return description

    def _describe_classifiers(self) -> str:
        metadata = self.metadata
        training = metadata.training
        if not metadata.method and not metadata.classifier_stages:
            return f"Model {self.folder}: types cells by shape."
        if not metadata.method:
            return f"Model {self.folder}: types cells, from {training.label_count:,} labels."
        bag_type = f"synthetic {training.bag_type}" if metadata.is_synthetic else training.bag_type
        description = (
            f"Model {self.folder}: trained on {training.slide_count} {bag_type} from "
            f"{training.case_count} cases of {', '.join(metadata.classes)}, "
            f"with {' and '.join(self.config.feature_titles)}."
        )
        if metadata.graph_cells:
            description += " Its subtype classifier keeps its original cell types."
        return description

    @cached_property
    def config(self) -> ModelConfig:
        """The configuration of the subtype classifier. It exists only if `metadata.method` does."""
        return _decode_config(self.metadata.config_json, self.folder)

    @cached_property
    def subtype_key(self) -> str:
        """A digest of the subtype classifier alone, which a change of other parts preserves."""
        metadata = self.metadata
        file_names = [ENSEMBLE_FILE, *([OOD_DETECTOR_FILE] if metadata.has_ood_detector else [])]
        file_digests = [compute_file_digest(self.folder / name) for name in file_names]
        return compute_digest(file_digests, self.config, metadata.classes)

    def describe(self) -> JsonObject:
        """Return the directory name, key and metadata, as a result's summary records them."""
        name = self.folder.resolve().name
        metadata_json = encode_model_metadata(self.metadata)
        metadata_json["training"].pop("slide_digests", None)
        return {"name": name, "key": self.key, **metadata_json}

    def load_cell_models(self, device: str) -> CellModels:
        """Load the cell models whose output is displayed."""
        return self._load_cell_models(self.metadata.cell_models, "", device)

    def load_compartments(self) -> CustomCompartments:
        """Load the taught compartment model; without one, return the default."""
        metadata = self.metadata.compartments
        if not metadata:
            return CustomCompartments()
        with _translate_load_errors(self.folder):
            model = CompartmentModel.deserialise((self.folder / COMPARTMENTS_FILE).read_bytes())
            base = CompartmentModel()
            if metadata.has_base:
                base_data = (self.folder / BASE_COMPARTMENTS_FILE).read_bytes()
                base = CompartmentModel.deserialise(base_data)
        return CustomCompartments(model, base, metadata.correction_id, metadata.area_count)

    def load_graph_cell_models(self, device: str) -> CellModels | None:
        """Load the cell models of the subtype classifier; None if those are the displayed ones."""
        graph_cells = self.metadata.graph_cells
        if graph_cells is None:
            return None
        return self._load_cell_models(graph_cells, GRAPH_FILE_PREFIX, device)

    def _load_cell_models(
        self, metadata: CellModelsMetadata, file_prefix: str, device: str
    ) -> CellModels:
        with _translate_load_errors(self.folder):
            classifier_file = self.folder / (file_prefix + CELL_CLASSIFIER_FILE)
            stages = metadata.classifier_stages
            tensors = safetensors.numpy.load_file(classifier_file) if stages else {}
            classifier = CellClassifier.deserialise(stages, tensors, metadata.cell_rules)
            encoder = (
                _decode_encoder(metadata.cell_encoder, self.folder)
                if metadata.cell_encoder
                else None
            )
        if metadata.cell_types != [cell_type.name for cell_type in classifier.cell_types]:
            raise QulymphError(
                f"{self.folder} needs cell types that this qulymph lacks; upgrade qulymph."
            )
        segmenter = load_segmenter(metadata.segmenter_name, self.folder, device, file_prefix)
        return CellModels(segmenter, classifier, encoder)

    def load_subtype_classifier(self, device: str) -> SubtypeClassifier:
        """Load the ensemble onto `device`, with its out-of-distribution detector if it has one."""
        from safetensors.torch import load_file

        from qulymph.models.ensemble import SubtypeEnsemble
        from qulymph.runtime.precision import get_subtyping_device
        from qulymph.subtyping.classifier import SubtypeClassifier
        from qulymph.subtyping.networks import build_member
        from qulymph.subtyping.ood import OodDetector

        classes = self.metadata.classes
        with _translate_load_errors(self.folder):
            state_dict = migrate_state_dict_keys(load_file(self.folder / ENSEMBLE_FILE))
            ensemble = SubtypeEnsemble(
                [build_member(self.config, len(classes)) for _ in range(self.metadata.member_count)]
            )
            ensemble.load_state_dict(state_dict)
            ood_detector = None
            if self.metadata.has_ood_detector:
                tensors = safetensors.numpy.load_file(self.folder / OOD_DETECTOR_FILE)
                ood_detector = OodDetector(
                    **{attribute: tensors[name] for attribute, name in OOD_TENSOR_NAMES.items()}
                )
        ensemble.to(get_subtyping_device(device))
        return SubtypeClassifier(self.config, classes, ensemble, ood_detector)


def _list_cell_files(metadata: CellModelsMetadata) -> list[str]:
    if metadata.segmenter_name not in SEGMENTERS:
        raise ValueError(f"the segmenter '{metadata.segmenter_name}' is unknown")
    file_names = list(SEGMENTERS[metadata.segmenter_name].weight_files)
    if metadata.classifier_stages:
        file_names.insert(1, CELL_CLASSIFIER_FILE)
    return file_names


def _list_weight_files(metadata: ModelMetadata) -> list[str]:
    """Return the names of a model's weight files. Every stored key depends on their order."""
    file_names = _list_cell_files(metadata.cell_models)
    if metadata.method:
        file_names.insert(1, ENSEMBLE_FILE)
    if metadata.has_ood_detector:
        file_names.append(OOD_DETECTOR_FILE)
    if metadata.graph_cells:
        file_names += [GRAPH_FILE_PREFIX + name for name in _list_cell_files(metadata.graph_cells)]
    if metadata.compartments:
        file_names.append(COMPARTMENTS_FILE)
        if metadata.compartments.has_base:
            file_names.append(BASE_COMPARTMENTS_FILE)
    if any(
        item["hub_id"].startswith(MODULE_PREFIX)
        for item in metadata.config_json.get("encoders", ())
    ):
        file_names += MODULE_FILES
    return file_names


def _compute_model_key(directory: Path, metadata: ModelMetadata, metadata_json: JsonObject) -> str:
    """Return the digest of the weight files and of `metadata_json`, the metadata as stored."""
    file_digests = []
    for file_name in _list_weight_files(metadata):
        if not (directory / file_name).is_file():  # This also rejects a device file.
            raise ValueError(f"it lacks {file_name}")
        file_digests.append(compute_file_digest(directory / file_name))
    return compute_digest(file_digests, json.dumps(metadata_json, sort_keys=True))


def _check_size_limits(directory: Path) -> None:
    patterns = "*.safetensors", *MODULE_FILES
    weight_bytes = sum(file.stat().st_size for item in patterns for file in directory.glob(item))
    metadata_bytes = (directory / METADATA_FILE).stat().st_size
    if weight_bytes > _MAX_WEIGHTS_GB * 1e9 or metadata_bytes > _MAX_METADATA_BYTES:
        raise QulymphError(
            f"{directory} exceeds the limits for a model: {_MAX_WEIGHTS_GB} GB of weights, and "
            f"{_MAX_METADATA_BYTES // 10**6} MB in {METADATA_FILE}; give a directory that 'train' "
            "wrote."
        )


def open_model(directory: Path) -> Model:
    """Validate the model in `directory`, or beside a `model.json`, without loading its weights."""
    if directory.name == METADATA_FILE:
        directory = directory.parent
    with _translate_load_errors(directory):
        _check_size_limits(directory)
        document = read_versioned_json(directory / METADATA_FILE, MODEL_FORMAT, subject=directory)
        stored = msgspec.convert(document, ModelFile)
        migrated = migrate_model_metadata(stored.metadata_json, stored.format)
        metadata = msgspec.convert(migrated, ModelMetadata)
        _validate_metadata(metadata, directory)
        key = _compute_model_key(directory, metadata, stored.metadata_json)
    if key != stored.key:
        raise QulymphError(
            f"{directory} has changed since it was trained; copy the whole model again, or retrain."
        )
    return Model(directory, metadata, key)


def require_empty_directory(directory: Path) -> None:
    """Raise an error unless `directory` is absent or empty, and can be written.

    Models and evaluations are never overwritten, since results and publications depend on them.
    """
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise QulymphError(f"{directory} already exists; give a new directory.")
    with create_temporary_directory(directory):  # Fail before training, not after it.
        pass


def _serialise_compartments(
    compartments: CustomCompartments,
) -> tuple[CompartmentsMetadata | msgspec.UnsetType, dict[str, bytes]]:
    """Return the metadata and the files by name. The default model has neither."""
    if not compartments.model.is_custom:
        return msgspec.UNSET, {}
    files = {COMPARTMENTS_FILE: compartments.model.serialise()}
    has_base = compartments.base.is_custom
    if has_base:
        files[BASE_COMPARTMENTS_FILE] = compartments.base.serialise()
    return CompartmentsMetadata(
        compartments.correction_id, compartments.area_count, has_base
    ), files


def _write_model(
    directory: Path,
    metadata: ModelMetadata,
    cell_models: CellModels,
    compartments: CustomCompartments,
    subtype_files: dict[str, bytes],
) -> Model:
    """Write a model atomically, with `metadata` updated for `cell_models` and `compartments`."""
    require_empty_directory(directory)
    compartments_metadata, compartment_files = _serialise_compartments(compartments)
    files = cell_models.segmenter.save() | compartment_files | subtype_files
    stages, tensors = cell_models.cell_classifier.serialise()
    if stages:
        files[CELL_CLASSIFIER_FILE] = safetensors.numpy.save(tensors)
    uses_hovernet, other_segmenter = encode_segmenter_name(cell_models.segmenter.name)
    metadata = msgspec.structs.replace(
        metadata,
        cell_types=[cell_type.name for cell_type in cell_models.cell_classifier.cell_types],
        classifier_stages=stages,
        cell_encoder=_encode_encoder(cell_models.encoder) if cell_models.encoder else None,
        uses_hovernet=uses_hovernet,
        other_segmenter=other_segmenter,
        cell_rules=cell_models.cell_classifier.rules,
        compartments=compartments_metadata,
    )
    metadata_json = encode_model_metadata(metadata)
    with create_directory_atomically(directory) as staging_directory:
        for file_name, content in files.items():
            (staging_directory / file_name).write_bytes(content)
        key = _compute_model_key(staging_directory, metadata, metadata_json)
        document = encode_struct(ModelFile(MODEL_FORMAT, key, metadata_json))
        text = json.dumps(document, indent=2, ensure_ascii=False)
        (staging_directory / METADATA_FILE).write_text(text, encoding="utf-8")
    return open_model(directory)


def _serialise_subtype_classifier(classifier: SubtypeClassifier) -> dict[str, bytes]:
    """Return the content of the classifier's weight files, by file name."""
    from safetensors.torch import save

    state_dict = encode_state_dict_keys(classifier.ensemble.state_dict())
    ood_tensors = {
        name: getattr(classifier.ood_detector, attribute)
        for attribute, name in OOD_TENSOR_NAMES.items()
    }
    files = {
        ENSEMBLE_FILE: save({key: tensor.contiguous() for key, tensor in state_dict.items()}),
        OOD_DETECTOR_FILE: safetensors.numpy.save(ood_tensors),
    }
    for encoder in classifier.config.encoders:
        if isinstance(encoder, ModuleEncoder):
            files |= encoder.serialise()
    return files


def save_model(
    directory: Path,
    cell_models: CellModels,
    training: TrainingRecord,
    *,
    is_synthetic: bool,
    subtype_classifier: SubtypeClassifier | None = None,
    class_profiles: dict[str, JsonObject] | None = None,
    compartments: CustomCompartments | None = None,
) -> Model:
    """Save a model in a new `directory`. Without `subtype_classifier` it only classifies cells."""
    metadata = ModelMetadata(
        is_synthetic, encode_training_record(training), class_profiles=class_profiles or {}
    )
    compartments = compartments or CustomCompartments()
    if subtype_classifier is None:
        return _write_model(directory, metadata, cell_models, compartments, {})
    metadata = msgspec.structs.replace(
        metadata,
        method=subtype_classifier.config.method,
        classes=subtype_classifier.classes,
        config_json=_encode_config(subtype_classifier.config),
        member_count=len(subtype_classifier.ensemble.members),
        has_ood_detector=True,
    )
    subtype_files = _serialise_subtype_classifier(subtype_classifier)
    return _write_model(directory, metadata, cell_models, compartments, subtype_files)


def save_with_cell_models(
    directory: Path,
    base: Model,
    cell_models: CellModels,
    compartments: CustomCompartments,
    training: TrainingRecord,
) -> Model:
    """Save a model that displays `cell_models` and `compartments`, with the subtypes of `base`."""
    source_names = {
        name: name
        for name in _list_weight_files(base.metadata)
        if name in (ENSEMBLE_FILE, OOD_DETECTOR_FILE, *MODULE_FILES)
        or name.startswith(GRAPH_FILE_PREFIX)
    }
    graph_cells = base.metadata.graph_cells
    has_same_cells = cell_models.key == base.load_cell_models(cell_models.segmenter.device).key
    if graph_cells is None and base.config.requires_cells and not has_same_cells:
        graph_cells = base.metadata.cell_models
        source_names |= {GRAPH_FILE_PREFIX + name: name for name in _list_cell_files(graph_cells)}
    files = {name: (base.folder / source).read_bytes() for name, source in source_names.items()}
    metadata = msgspec.structs.replace(
        base.metadata,
        training_json=base.metadata.training_json | encode_training_record(training),
        class_profiles=base.metadata.class_profiles if has_same_cells else {},
        graph_cells=graph_cells,
    )
    return _write_model(directory, metadata, cell_models, compartments, files)


def copy_model(model: Model, directory: Path) -> Model:
    """Copy `model` to the new `directory` atomically."""
    with create_directory_atomically(directory) as staging_directory:
        for file in model.folder.iterdir():
            shutil.copyfile(file, staging_directory / file.name)
    return replace(model, folder=directory)
