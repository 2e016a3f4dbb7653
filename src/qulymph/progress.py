"""The callback through which long-running operations report progress."""

from collections.abc import Callable
from enum import StrEnum

type Progress = Callable[[str, int, int], None]
"""Called with the stage's name, the number of completed steps and the total number of steps."""


class Stage(StrEnum):
    """The stages that more than one module reports or tests for. A value is its display name."""

    SLIDES = "Slides"
    FOLDS = "Folds"
    MEMBERS = "Networks"
    STEPS = "Steps"
    """The steps of a menu command's plan. Protocol.groovy has the same name."""
    TISSUE_DETECTION = "Finding tissue"
    NUCLEUS_DETECTION = "Finding nuclei"
    PATCH_ENCODING = "Encoding patches"
    SUBTYPING = "Subtyping"


BATCH_STAGES = (Stage.SLIDES, Stage.FOLDS)
"""The outer stages: each of their steps reports stages of its own."""


def ignore_progress(stage: str, done: int, total: int) -> None:
    """Discard a progress report. This is the default `Progress` callback."""
