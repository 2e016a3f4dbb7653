"""Subtype predictions for a slide, and their aggregation over a patient's slides."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from qulymph.subtyping.feature_evidence import FeatureEvidence
from qulymph.subtyping.no_call import TOO_CLOSE, NoCall, NoCallReason

MIN_PROBABILITY_RATIO = 1.5
"""A call requires this ratio between the two highest class probabilities."""


def is_too_close(probabilities: NDArray[np.float64]) -> bool:
    """Return whether the two highest probabilities differ by less than `MIN_PROBABILITY_RATIO`."""
    second_highest, highest = np.sort(probabilities)[-2:]
    return bool(highest < MIN_PROBABILITY_RATIO * second_highest)


@dataclass(frozen=True)
class SlidePrediction:
    """A subtype model's output for the P scored patches of a slide."""

    classes: list[str]
    coordinates: NDArray[np.int64]
    """(P, 2) column and row in the slide's patch grid."""
    attention: NDArray[np.float64]
    """(P, classes) contributions to `scores`: positive for a class and negative against it."""
    gate_weights: NDArray[np.float64] | None
    """(P,) weights of the graph expert, if there is a gate. The image expert has 1 - w."""
    expert_scores: dict[str, NDArray[np.float64]]
    """Each expert's (classes,) term of `scores`; empty unless the fusion is a weighted sum."""
    no_call: NoCall | None = None
    """If set, the highest score must not be reported as the slide's subtype."""
    feature_evidence: FeatureEvidence | None = None
    """Each interpretable feature's term of `scores`, if the method is `morphometry`."""

    @property
    def scores(self) -> NDArray[np.float64]:
        """(classes,) logits of the slide."""
        return np.asarray(self.attention.sum(0))

    @property
    def probabilities(self) -> NDArray[np.float64]:
        """(classes,) softmax of `scores`."""
        return np.asarray(softmax(self.scores))

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return contiguous arrays for the cache. The class and expert names are omitted."""
        arrays: dict[str, NDArray[Any]] = {
            "coordinates": self.coordinates,
            "attention": self.attention,
            "expert_scores": np.array(list(self.expert_scores.values())),
        }
        if self.gate_weights is not None:
            arrays["gate_weights"] = self.gate_weights
        if self.feature_evidence:
            arrays["feature_evidence"] = np.column_stack(self.feature_evidence)
        if self.no_call:
            arrays["no_call_reason"] = np.frombuffer(self.no_call.reason.encode(), np.uint8)
            arrays["no_call_message"] = np.frombuffer(self.no_call.message.encode(), np.uint8)
        return {name: np.ascontiguousarray(array) for name, array in arrays.items()}

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, NDArray[Any]], classes: list[str], expert_titles: Sequence[str]
    ) -> Self:
        """Restore a prediction from the output of `to_arrays`."""
        no_call = None
        if "no_call_reason" in arrays:
            reason = NoCallReason(arrays["no_call_reason"].tobytes().decode())
            no_call = NoCall(reason, arrays["no_call_message"].tobytes().decode())
        feature_evidence = None
        if (columns := arrays.get("feature_evidence")) is not None:
            feature_evidence = FeatureEvidence(columns[:, 0], columns[:, 1], columns[:, 2:])
        return cls(
            classes,
            arrays["coordinates"],
            arrays["attention"],
            arrays.get("gate_weights"),
            dict(zip(expert_titles, arrays["expert_scores"], strict=False)),
            no_call,
            feature_evidence,
        )


@dataclass(frozen=True)
class SlideOutcome:
    """The part of a slide's prediction that is aggregated by case."""

    probabilities: dict[str, float]
    """By class; empty if no patch could be scored."""
    no_call: NoCall | None


@dataclass(frozen=True)
class CaseResult:
    """The result for one patient. The field names are the columns of cases.csv."""

    case: str
    slides: int
    """The number of slides."""
    probabilities: dict[str, float]
    subtype: str | None
    no_call: str | None
    """The message that explains why `subtype` is None."""
    disagreement: str
    """A message if the slides were called as different subtypes; otherwise empty."""
    failed_slides: int = 0
    """How many of `slides` failed or have outdated results."""
    model_notes: str = ""
    """The limits of the model on any of the slides, such as having been trained on it."""


def _compute_mean_probabilities(slides: Sequence[SlideOutcome]) -> dict[str, float]:
    rows = [slide.probabilities for slide in slides if slide.probabilities]
    if not rows:
        return {}
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def _find_top_class(probabilities: dict[str, float]) -> str:
    return max(probabilities, key=probabilities.__getitem__)


def _describe_disagreement(slides: Sequence[SlideOutcome]) -> str:
    calls = Counter(_find_top_class(slide.probabilities) for slide in slides if not slide.no_call)
    if len(calls) < 2:
        return ""
    counts = ", ".join(f"{count} {name}" for name, count in sorted(calls.items()))
    return f"Its slides disagree: {counts}."


def aggregate_case(case: str, slides: Sequence[SlideOutcome]) -> CaseResult:
    """Average the slides' probabilities; one patient's slides are not independent observations.

    Slides with a no-call other than TOO_CLOSE are used only if there are no others, and then the
    case has no call either.
    """
    reliable_slides = [
        slide
        for slide in slides
        if not slide.no_call or slide.no_call.reason is NoCallReason.TOO_CLOSE
    ]
    probabilities = _compute_mean_probabilities(reliable_slides or slides)
    if not reliable_slides:
        no_call = slides[0].no_call if slides else None
    elif is_too_close(np.array(list(probabilities.values()))):
        no_call = TOO_CLOSE
    else:
        no_call = None
    return CaseResult(
        case,
        len(slides),
        probabilities,
        subtype=_find_top_class(probabilities) if reliable_slides and not no_call else None,
        no_call=no_call.message if no_call else None,
        disagreement=_describe_disagreement(reliable_slides),
    )
