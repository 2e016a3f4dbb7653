"""The reasons for which no subtype is reported."""

from dataclasses import dataclass
from enum import StrEnum, auto

from qulymph.subtyping.training_record import TrainingRecord


class NoCallReason(StrEnum):
    """The category of a no-call. Code tests this; `NoCall.message` is only for display."""

    TOO_CLOSE = auto()
    UNPROVEN = auto()
    UNTESTED = auto()
    OUT_OF_DISTRIBUTION = auto()
    COARSE_RESOLUTION = auto()
    UNKNOWN_SCALE = auto()
    INSUFFICIENT_TISSUE = auto()
    SYNTHETIC_MODEL = auto()
    MULTIPLE_CORES = auto()
    FAILED_QUALITY_CHECK = auto()
    OTHER = auto()
    """Read from an output file, which stores only the message."""


@dataclass(frozen=True)
class NoCall:
    """Why a slide or case has no subtype, with a message for the user."""

    reason: NoCallReason
    message: str

    def __str__(self) -> str:
        return self.message

    @classmethod
    def from_message(cls, message: str | None) -> NoCall | None:
        """Parse the `no_call` value of a summary.json. A variable message has the reason OTHER."""
        if not message:
            return None
        for no_call in TOO_CLOSE, UNPROVEN, UNTESTED:
            if no_call.message == message:
                return no_call
        return cls(NoCallReason.OTHER, message)


TOO_CLOSE = NoCall(NoCallReason.TOO_CLOSE, "The two likeliest classes are too close to call.")
UNPROVEN = NoCall(
    NoCallReason.UNPROVEN,
    "The model did not beat chance on its held-out cases; train it with more cases.",
)
UNTESTED = NoCall(
    NoCallReason.UNTESTED,
    "The model was never tested against chance, as it predates 0.3; train it again.",
)


def resolve_no_call(record: TrainingRecord, slide_no_call: NoCall | None) -> NoCall | None:
    """Return `slide_no_call`, unless `record` does not show that the model beat chance."""
    if record.beat_chance is None:
        return UNTESTED
    return slide_no_call if record.beat_chance else UNPROVEN
