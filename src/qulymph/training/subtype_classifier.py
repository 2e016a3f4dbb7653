"""Training of complete subtype classifiers, for any method."""

from collections.abc import Sequence
from importlib import import_module

from qulymph.data.splits import Cohort
from qulymph.models.ensemble import SubtypeEnsemble
from qulymph.subtyping.classifier import SubtypeClassifier
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.ood import OodDetector
from qulymph.training.mixture import fit_mixtures
from qulymph.training.stacking import fit_stack
from qulymph.training.trainer import Trainer


def _fit_ensembles(
    configs: Sequence[ModelConfig], cohort: Cohort, trainer: Trainer
) -> list[tuple[SubtypeEnsemble, bool]]:
    """Dispatch each config to its trainer. Mixtures are trained together, to share experts."""
    results = {}
    mixture_configs = {}
    for index, config in enumerate(configs):
        if module_name := config.spec.training_module:
            results[index] = import_module(module_name).fit_ensemble(config, cohort, trainer)
        elif config.spec.is_stacked:
            results[index] = fit_stack(config, cohort, trainer)
        else:
            mixture_configs[index] = config
    if mixture_configs:
        mixtures = fit_mixtures(list(mixture_configs.values()), cohort, trainer)
        results.update(zip(mixture_configs, mixtures, strict=True))
    return [results[index] for index in range(len(configs))]


def fit_subtype_classifiers(
    configs: Sequence[ModelConfig], cohort: Cohort, trainer: Trainer
) -> list[tuple[SubtypeClassifier, bool]]:
    """Return a classifier per config, and whether it beat chance on held-out cases.

    The configs share the cohort's bags, so either all or none of their methods must be stacked.
    """
    ensembles = _fit_ensembles(configs, cohort, trainer)
    embedding_specs = {config.primary_embedding for config in configs}
    detectors = {spec: OodDetector.fit(cohort, spec) for spec in embedding_specs}
    results = []
    for config, (ensemble, beat_chance) in zip(configs, ensembles, strict=True):
        detector = detectors[config.primary_embedding]
        results.append((SubtypeClassifier(config, cohort.classes, ensemble, detector), beat_chance))
    return results
