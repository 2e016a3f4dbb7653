"""The schema of a slide's summary.json.

The types are `TypedDict`s because `Result.summary` is a documented dictionary and its checksum
covers the JSON text. The keys are therefore a file format and must not be renamed.
"""

from typing import Any, NotRequired, TypedDict

from qulymph.subtyping.feature_evidence import FeatureRecord


class SourceRecord(TypedDict):
    """The identity of the slide file that a result was computed from."""

    name: str
    location: str
    """Digest of the resolved path."""
    content: str
    """Digest of the file contents."""
    state: str
    """Digest of the file sizes and modification times."""
    stated_mpp: list[float] | None
    """The (x, y) pixel size in µm that the slide or its project entry declares."""
    file_mpp: list[float] | None
    """The (x, y) pixel size in µm in the file's own metadata."""
    slide: NotRequired[str]
    """The slide identity that corrections are stored under."""
    corrections: NotRequired[str]
    """Digest of the IDs of the corrections that were applied."""
    features: NotRequired[str]
    """Digest of the feature file, for a model of imported features."""
    area_corrections: NotRequired[str]


class AnalysisSettings(TypedDict):
    """The settings that an analysis ran with."""

    mpp: list[Any]
    """The (x, y) pixel size in µm; `[None, None]` for an uncalibrated image."""
    z_index: int | None
    analysis_mpp: float
    patch_um: float
    min_cells: int
    radius_um: float
    segmenter: str
    nuclei: str
    """'found' for the segmenter's nuclei, 'existing' for those of another tool."""
    whole_slide: bool
    device: str
    cell_rules: NotRequired[str]
    compartments: NotRequired[str]
    """The key of the compartment model."""
    region_types: NotRequired[list[str]]


class Provenance(TypedDict):
    """Every input that a result depends on."""

    key: str
    versions: dict[str, str]
    source: SourceRecord
    """Absent from summaries written before 0.5."""
    settings: AnalysisSettings
    model: dict[str, Any] | None
    regions: NotRequired[list[list[str]]]
    """[WKB hex in pixels, class name] of each `--regions` annotation; absent in a project."""


class ProfileRecord(TypedDict):
    """The cell counts of a set of patches, keyed by cell type name."""

    patches: int
    cell_types: dict[str, int]
    adjacencies: dict[str, dict[str, int]]


class CorrectionCounts(TypedDict):
    """The numbers of manually labelled and deleted cells, and of corrected areas."""

    labelled: int
    deleted: int
    areas: NotRequired[int]


class TypeShares(TypedDict):
    """The fractions of the cells that have one type, in a region and in its two references."""

    region: float
    slide: float
    training: float | None
    """The median in the top patches of the class's training slides, if the model records it."""


RegionRecord = TypedDict(
    "RegionRecord",
    {
        "class": str,
        "sentence": str,
        "x": NotRequired[float],
        "y": NotRequired[float],
        "weak": NotRequired[bool],
        "shares": NotRequired[dict[str, TypeShares]],
    },
)
"""`x` and `y` are the centre of the region's close-up, in full-resolution pixels."""


class ReferenceRecord(TypedDict):
    """The small lymphocytes to which cell sizes are relative."""

    measured: bool
    """False if the slide has too few, and `area_um2` is the default."""
    area_um2: float
    cells: int
    sentence: str


class ArchitectureRecord(TypedDict):
    """The compartments and follicles of the slide. An undefined value is None."""

    follicles: int
    cut_follicles: int
    follicles_per_mm2: float | None
    follicular_share: float | None
    diffuse_share: float | None
    large_cells_per_field: float | None
    counted_types: list[str]
    measurements: dict[str, float]
    """The defined values under the names that QuPath shows."""
    compartments_mm2: dict[str, float]
    cell_types: dict[str, dict[str, int]]
    """By compartment, the number of cells of each type."""
    taught: bool
    """Whether the compartment model was trained on the user's corrections."""


class FieldRecord(TypedDict):
    """A follicle's high-power field. Its centre is in full-resolution pixels."""

    x: float
    y: float
    area_mm2: float
    cells: int
    per_field: float


FollicleRecord = TypedDict(
    "FollicleRecord",
    {
        "number": int,
        "class": str,
        "x": float,
        "y": float,
        "diameter_px": float,
        "cut": bool,
        "counted": bool,
        "sentence": str,
        "measurements": dict[str, float],
        "cell_types": dict[str, int],
        "field": FieldRecord,
    },
)


class GalleryRecord(TypedDict):
    """A cell of the gallery. Its centre is in full-resolution pixels."""

    x: float
    y: float
    type: str
    area_um2: float
    diameter_px: float
    sentence: str


class EvidenceRecord(TypedDict):
    """The attention for the called subtype, by compartment."""

    sentence: str
    compartments: dict[str, dict[str, float]]
    """The summed `attention`, and the fractions of the `evidence` and of the scored `area`."""


class SlideSummary(TypedDict):
    """The content of summary.json."""

    format: int
    slide: str
    synthetic: bool
    warnings: list[str]
    use: str
    cells: int
    tissue_mm2: float | None
    """None for an uncalibrated image."""
    excluded_mm2: dict[str, float]
    cell_types: dict[str, int]
    regions: list[RegionRecord]
    corrections: CorrectionCounts
    made_by: Provenance
    files: list[str]
    checksums: NotRequired[dict[str, str]]
    """Added by `publish_results`."""
    no_cells: NotRequired[str]
    """The reason why cell detection did not run."""
    own_regions: NotRequired[dict[str, ProfileRecord]]
    """The user's annotations, by class name."""

    # Absent before 0.6. The reference and `architecture` are also absent with `no_cells`.
    findings: NotRequired[list[str]]
    lymphocyte_reference: NotRequired[ReferenceRecord]
    architecture: NotRequired[ArchitectureRecord]
    follicles: NotRequired[list[FollicleRecord]]
    gallery: NotRequired[list[GalleryRecord]]
    heatmap_ranges: NotRequired[dict[str, list[float]]]
    """The values at the ends of each layer's colour scale."""

    # Present only with a subtype model.
    model_notes: NotRequired[list[str]]
    subtype: NotRequired[str | None]
    no_call: NotRequired[str | None]
    probabilities: NotRequired[dict[str, float]]
    scores: NotRequired[dict[str, float]]

    # Present only if the subtype model could score the slide.
    experts: NotRequired[dict[str, dict[str, float]]]
    top_patches: NotRequired[dict[str, ProfileRecord]]

    # Present only if a subtype is called.
    evidence_by_compartment: NotRequired[EvidenceRecord]
    features: NotRequired[list[FeatureRecord]]
    """With the method `morphometry`, by descending contribution to the called subtype."""
