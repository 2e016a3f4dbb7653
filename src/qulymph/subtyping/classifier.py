"""A trained subtype classifier of any method, with its no-call checks."""

from dataclasses import dataclass, replace
from importlib import import_module

from qulymph.features.bag import Bag
from qulymph.models.ensemble import SubtypeEnsemble
from qulymph.subtyping.inference import predict_bag
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.no_call import TOO_CLOSE, NoCall, NoCallReason
from qulymph.subtyping.ood import OodDetector, describe_shifts
from qulymph.subtyping.prediction import SlidePrediction, is_too_close
from qulymph.subtyping.resampling import resample_prediction

_MAX_MPP_RATIO = 1.5
"""The largest accepted ratio of a slide's pixel size to `ModelConfig.detail_mpp`."""


@dataclass(frozen=True)
class SubtypeClassifier:
    """A trained ensemble and its out-of-distribution detector, which old models lack."""

    config: ModelConfig
    classes: list[str]
    ensemble: SubtypeEnsemble
    ood_detector: OodDetector | None

    def predict(self, bag: Bag) -> SlidePrediction:
        """Score `bag`, and set `no_call` if it is out of distribution or the scores are too close.

        Whether the model beat chance is not checked here; see `resolve_no_call`.
        """
        module_name = self.config.spec.model_module
        predict = import_module(module_name).predict_bag if module_name else predict_bag
        prediction: SlidePrediction = predict(self.config, self.ensemble, self.classes, bag)
        if bag.boxes_um is not None:
            prediction = resample_prediction(prediction, bag.boxes_um)
        no_call = self._check_distribution(bag)
        if not no_call and is_too_close(prediction.probabilities):
            no_call = TOO_CLOSE
        return replace(prediction, no_call=no_call)

    def _check_distribution(self, bag: Bag) -> NoCall | None:
        if bag.mpp > _MAX_MPP_RATIO * self.config.detail_mpp:
            return NoCall(
                NoCallReason.COARSE_RESOLUTION,
                f"The slide is unlike the training slides: at {bag.mpp:.2g} µm per pixel, it is "
                "too coarse. Scan it at a higher magnification.",
            )
        if not self.ood_detector:
            return None
        shifts = self.ood_detector.detect_shifts(bag, self.config.primary_embedding)
        return NoCall(NoCallReason.OUT_OF_DISTRIBUTION, describe_shifts(shifts)) if shifts else None
