"""The no-call rules that depend on the slide, for both `predict_slide` and `predict_subtype`."""

from qulymph.features.bag import BagSource
from qulymph.storage.models import Model
from qulymph.subtyping.no_call import NoCall, NoCallReason, resolve_no_call

_UNKNOWN_SCALE = NoCall(
    NoCallReason.UNKNOWN_SCALE,
    "The model was trained on images with no pixel size, and cannot match this one's scale. "
    "Train it with --mpp.",
)
_SYNTHETIC_MODEL = NoCall(
    NoCallReason.SYNTHETIC_MODEL,
    "The model was trained on synthetic slides, and cannot classify a real one.",
)
_MULTIPLE_CORES = NoCall(
    NoCallReason.MULTIPLE_CORES,
    "This holds several cores of a tissue microarray; analyse each on its own.",
)
_FAILED_QUALITY_CHECK = NoCall(
    NoCallReason.FAILED_QUALITY_CHECK,
    "The slide failed a quality check, so the model may misjudge it.",
)


def check_scale(model: Model, is_photograph: bool) -> NoCall | None:
    """Return a no-call if `model` was trained without a pixel size and the slide has one."""
    return _UNKNOWN_SCALE if model.config.uncalibrated and not is_photograph else None


def check_synthetic_model(model: Model, is_synthetic_slide: bool) -> NoCall | None:
    """Return a no-call if `model` was trained on synthetic data and the slide is real."""
    return _SYNTHETIC_MODEL if model.metadata.is_synthetic and not is_synthetic_slide else None


def resolve_slide_no_call(
    model: Model, source: BagSource, bag_no_call: NoCall | None
) -> NoCall | None:
    """Return the reason of highest priority, if any, for not reporting a prediction's subtype.

    `bag_no_call` is the subtype classifier's own reason.
    """
    if source.core_count > 1:
        return _MULTIPLE_CORES
    no_call = resolve_no_call(model.metadata.training, bag_no_call)
    if source.quality_warnings and (no_call is None or no_call.reason is NoCallReason.TOO_CLOSE):
        return _FAILED_QUALITY_CHECK
    return no_call
