"""Prediction by the method `morphometry`, with the contribution of each feature."""

from typing import Any

import numpy as np
import torch

from qulymph.features.bag import Bag
from qulymph.features.morphometry import MORPHOMETRY_EMBEDDING, compute_slide_features
from qulymph.models.ensemble import EnsembleMember, SubtypeEnsemble
from qulymph.models.fusion_layers import WeightedSum
from qulymph.models.morphometry import MorphometryExpert
from qulymph.subtyping.feature_evidence import FeatureEvidence
from qulymph.subtyping.methods import MORPHOMETRY_EXPERT
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.prediction import SlidePrediction


def build_member(config: ModelConfig, class_count: int) -> EnsembleMember:
    """Return the untrained, only member of the ensemble."""
    feature_count = config.input_widths[MORPHOMETRY_EMBEDDING.input_name]
    expert = MorphometryExpert(feature_count, class_count)
    return EnsembleMember({MORPHOMETRY_EXPERT: expert}, WeightedSum(1))


def predict_bag(
    config: ModelConfig, ensemble: SubtypeEnsemble, classes: list[str], bag: Bag
) -> SlidePrediction:
    """Return a prediction whose scores are the sum both over patches and over features."""
    member: Any = ensemble.members[0]
    expert = member.experts[MORPHOMETRY_EXPERT]
    patch_features = bag.embeddings[MORPHOMETRY_EMBEDDING]
    inputs = torch.tensor(patch_features, device=expert.mean.device)
    z_scores, coefficients, training_means = (
        tensor.cpu().double().numpy()
        for tensor in (expert.standardise(inputs), expert.coefficients, expert.mean)
    )
    evidence = FeatureEvidence(
        compute_slide_features(patch_features),
        training_means,
        z_scores.mean(0)[:, None] * coefficients,
    )
    attention = z_scores @ coefficients / len(bag)
    coordinates = np.array(bag.patches.coordinates)
    return SlidePrediction(classes, coordinates, attention, None, {}, feature_evidence=evidence)
