"""The record of how a model was trained."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    """Counts and options of a model's training. It has no slide name, case ID or path.

    `bag_type` to `slide_digests` describe the subtype classifier, and the later fields the cell
    classifier. A count is None if that classifier was not trained.
    """

    qulymph_version: str = ""
    bag_type: str = "slides"
    """The unit that has a diagnosis: 'slides', 'annotations' or 'cores'."""
    slide_count: int | None = None
    case_count: int | None = None
    beat_chance: bool | None = None
    """Whether held-out predictions were better than chance; None if that was not tested."""
    preset: str | None = None
    seed: int = 0
    slide_digests: list[str] | None = None
    """A one-way digest of each training slide; None if they were not recorded."""
    label_count: int | None = None
    recall_classes: list[str] | None = None
    """The cell types whose recall was favoured."""
    synthetic_labels: bool | None = None
    """Whether the labelled cells were on synthetic slides; None if that was not recorded."""
    label_digest: str | None = None
    """A digest of the IDs of the cell corrections; None if that was not recorded."""
