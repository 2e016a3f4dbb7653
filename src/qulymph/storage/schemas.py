"""The stored names of models, corrections, settings and result summaries.

A `name=` argument, or the identifier of a field that has none, is part of a file format. To rename
such a field, declare its former identifier as `name=`. Older formats are in `migrations`.

Files are parsed and written with `json` and validated with `msgspec`: a model's key is a digest of
`json.dumps` output, and `json` also accepts the byte order mark that an editor may add.
"""

import json
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from qulymph.cells.rule_based import CellRules
from qulymph.cells.segmenters.registry import DEFAULT_SEGMENTER
from qulymph.errors import NewerFormatError
from qulymph.subtyping.training_record import TrainingRecord

type JsonObject = dict[str, Any]

MODEL_FORMAT = 6
CORRECTIONS_FORMAT = 2
CELL_CORRECTIONS_FORMAT = 1
"""Declared by a corrections file without areas, which earlier releases can therefore read."""
RESULTS_FORMAT = 1

DECODE_ERRORS = OSError, ValueError, TypeError, RecursionError, msgspec.ValidationError
"""The errors that reading and validating a damaged JSON file can raise."""


def encode_struct(struct: Struct) -> JsonObject:
    """Return the set fields of `struct` by stored name, without converting nested values.

    As `default=` of `json.dumps` it also handles nested structs. Unlike `msgspec.to_builtins`, that
    accepts NumPy floats.
    """
    items = zip(struct.__struct_encode_fields__, msgspec.structs.astuple(struct), strict=True)
    return {name: value for name, value in items if value is not UNSET}


class _FormatHeader(Struct):
    format: int


def read_versioned_json(
    path: Path, max_format: int, *, default_format: int | None = None, subject: Path | None = None
) -> JsonObject:
    """Return the JSON object in `path`, whose `format` may be absent if `default_format` is given.

    Raises `NewerFormatError`, naming `subject` or else `path`, if `format` exceeds `max_format`.
    """
    document: JsonObject = json.loads(path.read_bytes())
    header = msgspec.convert({"format": default_format} | document, _FormatHeader)
    if header.format > max_format:
        raise NewerFormatError(subject or path)
    return document


# Models

METADATA_FILE = "model.json"
CELL_CLASSIFIER_FILE = "typer.safetensors"
ENSEMBLE_FILE = "subtyper.safetensors"
OOD_DETECTOR_FILE = "familiar.safetensors"
COMPARTMENTS_FILE = "compartments.safetensors"
BASE_COMPARTMENTS_FILE = "base-compartments.safetensors"
GRAPH_FILE_PREFIX = "graph-"
"""Precedes the names of the weight files that `ModelMetadata.graph_cells` describes."""

OOD_TENSOR_NAMES: Mapping[str, str] = {
    "lower_bounds": "low",
    "upper_bounds": "high",
    "embedding_std": "spread",
    "centroids": "kinds",
}
"""The stored tensor name of each `OodDetector` field."""

ENSEMBLE_MODULE_NAMES: Mapping[str, str] = {
    "value_conv": "along",
    "root_linear": "own",
    "input_block": "enter",
    "cross_attention": "attend",
}
"""The stored name of each submodule of `SubtypeEnsemble` whose attribute name differs from it."""


class EncoderSchema(Struct, frozen=True, forbid_unknown_fields=True):
    """A stored `Encoder`."""

    hub_id: str
    weights_digest: str
    textures: bool = False
    licence: str = "apache-2.0"


class FeatureSpecSchema(Struct, frozen=True, forbid_unknown_fields=True):
    """A stored `FeatureSpec`."""

    width: int
    encoder_name: str | None
    patch_px: int | None
    patch_um: float | None
    has_coordinates: bool


class ModelConfigSchema(Struct, frozen=True, forbid_unknown_fields=True):
    """A stored `ModelConfig`. A field with a default is absent from formats 1 to 5."""

    method: str
    encoders: tuple[EncoderSchema, ...]
    paper_preset: bool = field(name="published")
    use_context: bool = field(name="context")
    fine_tuned: bool
    requires_cells: bool = field(name="cellular")
    detail_mpp: float
    uncalibrated: bool = field(name="photographs")
    input_widths: dict[str, int] = field(name="widths")
    imported_features: FeatureSpecSchema | None = None
    use_transmil: bool = field(default=True, name="transmil")


class _TrainingSchema(Struct, frozen=True):
    """A stored `TrainingRecord`. Formats 1 and 2 have further keys, which are ignored."""

    qulymph_version: str = field(default="", name="qulymph")
    bag_type: str = field(default="slides", name="bags")
    slide_count: int | None = field(default=None, name="slides")
    case_count: int | None = field(default=None, name="cases")
    beat_chance: bool | None = None
    preset: str | None = None
    seed: int = 0
    slide_digests: list[str] | None = None
    label_count: int | None = field(default=None, name="labels")
    recall_classes: list[str] | None = field(default=None, name="recall")
    synthetic_labels: bool | None = None
    label_digest: str | None = None


def encode_training_record(record: TrainingRecord) -> JsonObject:
    """Return `record` by stored name, without the fields that do not apply to its model."""
    stored = encode_struct(_TrainingSchema(**vars(record)))
    subtyping_keys = "bags", "preset", "seed"
    has_subtyping = record.slide_count is not None
    return {
        key: value
        for key, value in stored.items()
        if (has_subtyping if key in subtyping_keys else value is not None)
    }


class CellModelsMetadata(Struct, frozen=True):
    """Describes the segmenter, cell classifier and cell encoder of a model."""

    cell_types: list[str]
    classifier_stages: list[JsonObject] = field(name="lessons")
    cell_encoder: JsonObject | None
    uses_hovernet: bool = field(default=False, name="hovernet")
    other_segmenter: str | UnsetType = field(default=UNSET, name="segmenter")
    """The name of a segmenter that is neither the default nor HoVer-Net."""
    class_profiles: dict[str, JsonObject] = field(default_factory=dict, name="typical")
    cell_rules: CellRules = CellRules.ABSOLUTE
    """Formats 1 to 4 lack this key, and have the default."""

    @property
    def segmenter_name(self) -> str:
        """The segmenter's key in `SEGMENTERS`."""
        if self.other_segmenter is not UNSET:
            return self.other_segmenter
        return "hovernet" if self.uses_hovernet else DEFAULT_SEGMENTER


def encode_segmenter_name(name: str) -> tuple[bool, str | UnsetType]:
    """Return the `uses_hovernet` and `other_segmenter` that store a key of `SEGMENTERS`."""
    return name == "hovernet", UNSET if name in ("hovernet", DEFAULT_SEGMENTER) else name


class CompartmentsMetadata(Struct, frozen=True):
    """Describes a stored `CustomCompartments`."""

    correction_id: str
    area_count: int
    has_base: bool
    """Whether the model has a `BASE_COMPARTMENTS_FILE`."""


class ModelMetadata(Struct, frozen=True, forbid_unknown_fields=True):
    """Describes a model, apart from its weights. It contains no slide name, case ID or path."""

    is_synthetic: bool = field(name="synthetic")
    """Trained on synthetic slides, and therefore not valid for real ones."""
    training_json: JsonObject = field(name="training")
    """Kept as stored, so that retraining preserves the keys of older releases."""
    method: str = ""
    """Empty, like the next five fields, in a model that only classifies cells."""
    classes: list[str] = field(default_factory=list)
    config_json: JsonObject = field(default_factory=dict, name="recipe")
    """A `ModelConfigSchema`."""
    member_count: int = field(default=0, name="members")
    has_ood_detector: bool = field(default=False, name="familiar")
    class_profiles: dict[str, JsonObject] = field(default_factory=dict, name="typical")
    """By class, the median `frequencies` and `neighbours` in the training slides' top patches."""
    cell_types: list[str] = field(default_factory=list)
    classifier_stages: list[JsonObject] = field(default_factory=list, name="lessons")
    cell_encoder: JsonObject | None = None
    """An `EncoderSchema`."""
    uses_hovernet: bool = field(default=False, name="hovernet")
    other_segmenter: str | UnsetType = field(default=UNSET, name="segmenter")
    graph_cells: CellModelsMetadata | None = None
    """Set if the cell classifier was retrained and the subtype classifier was not: the cell models
    that the latter was trained with, from which its graphs are still built."""
    cell_rules: CellRules = CellRules.ABSOLUTE
    """Formats 1 to 4 lack this key, and have the default."""
    compartments: CompartmentsMetadata | UnsetType = UNSET
    """Set if the compartments were taught; otherwise this release's default model finds them."""

    @property
    def training(self) -> TrainingRecord:
        """How the model was trained."""
        stored = msgspec.convert(self.training_json, _TrainingSchema)
        return TrainingRecord(**msgspec.structs.asdict(stored))

    @property
    def cell_models(self) -> CellModelsMetadata:
        """The cell models whose output is displayed."""
        return CellModelsMetadata(
            self.cell_types,
            self.classifier_stages,
            self.cell_encoder,
            self.uses_hovernet,
            self.other_segmenter,
            self.class_profiles,
            self.cell_rules,
        )

    @property
    def has_synthetic_labels(self) -> bool:
        """Whether the cell classifier was trained on synthetic slides."""
        if not self.classifier_stages:
            return False
        synthetic_labels = self.training.synthetic_labels
        return self.is_synthetic if synthetic_labels is None else synthetic_labels


def encode_model_metadata(metadata: ModelMetadata) -> JsonObject:
    """Return `metadata` as plain JSON values, by stored name."""
    stored: JsonObject = json.loads(json.dumps(metadata, default=encode_struct))
    return stored


class ModelFile(Struct):
    """The content of `METADATA_FILE`."""

    format: int
    key: str
    """The digest of the weight files and of `metadata_json`."""
    metadata_json: JsonObject = field(name="card")
    """A `ModelMetadata`, after migration."""


# Corrections


def generate_correction_id() -> str:
    """Return a random ID of 32 hexadecimal digits."""
    return uuid.uuid4().hex


class CorrectionSchema(Struct, forbid_unknown_fields=True):
    """A stored `Correction`."""

    slide_identity: str = field(name="slide")
    slide_name: str
    x: float
    y: float
    label: str | None
    source: str = field(name="how")
    polygon_px: list[list[float]] | None = field(default=None, name="outline")
    colour: list[int] | None = None
    object_id: str | None = field(default=None, name="origin")
    time: float = 0.0
    id: str = field(default_factory=generate_correction_id)


class AreaLabelSchema(CorrectionSchema, kw_only=True):
    """A stored `AreaLabel`."""

    area_px: JsonObject = field(name="area")
    """A GeoJSON polygon or multipolygon."""


class Fingerprint(Struct, frozen=True):
    """Identifies an image by its pixels, independently of the file; see `storage.identity`."""

    width: int
    height: int
    anchors: list[tuple[float, float, str]]
    """The x and y in pixels, and the hexadecimal hash, of a few windows."""

    def __post_init__(self) -> None:
        for _, _, window_hash in self.anchors:
            int(window_hash, 16)  # Raises ValueError for an invalid hash.


class CorrectionsFile(Struct):
    """The content of one file of a `CorrectionStore`, or of an export."""

    format: int
    corrections: list[CorrectionSchema]
    withdrawal_times: dict[str, float] = field(name="withdrawn")
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    aliases: list[tuple[str, str]] = field(default_factory=list)
    areas: list[AreaLabelSchema] | UnsetType = UNSET
    """Absent only from the files that 0.5 and earlier wrote."""


# Project settings


class ProjectSettings(Struct, forbid_unknown_fields=True):
    """The content of `settings.json`. A model is a path; None and "" are no model.

    The two differ only in a workspace from 0.5 or earlier; see `storage.settings`.
    """

    current_model: str | None = field(default=None, name="model")
    previous_models: list[str | None] = field(default_factory=list, name="earlier")
    """Oldest first."""


# Results


class _ProvenanceHeader(Struct):
    key: str
    model: JsonObject | None
    settings: JsonObject


class SummaryHeader(Struct):
    """The keys without which `summary.json` counts as damaged; `storage.summary` has all keys."""

    provenance: _ProvenanceHeader = field(name="made_by")
    files: list[str]
