"""Training and testing subtype methods on the folds of a dataset."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from qulymph.errors import QulymphError
from qulymph.evaluation.baselines import (
    COLOUR_BASELINE,
    LINEAR_PROBE_BASELINE,
    MAJORITY_BASELINE,
    predict_by_colour,
    predict_by_linear_probe,
    predict_class_frequencies,
)
from qulymph.evaluation.fold_pipelines import build_fold_pipelines
from qulymph.evaluation.folds import (
    Fold,
    FoldPrediction,
    create_external_fold,
    create_folds,
    validate_split,
)
from qulymph.evaluation.results import CrossValidation
from qulymph.progress import Progress, Stage, ignore_progress
from qulymph.runtime.devices import choose_device
from qulymph.subtyping.no_call import UNPROVEN
from qulymph.training.dataset import BagDataset, BagStore


def run_fold(fold: Fold, stores: list[BagStore], device: str, progress: Progress) -> Fold:
    """Train the methods of `stores` on `fold.training`, and predict `fold.test`.

    Returns a copy of `fold` with the predictions, including the baselines', and training curves.
    """
    from qulymph.training.subtype_classifier import fit_subtype_classifiers

    predictions: dict[str, list[FoldPrediction]] = {}
    training_curves = dict(fold.training_curves)
    for store in stores:
        training = replace(fold.training, load_bag=store.load_bag)
        test = replace(fold.test, load_bag=store.load_bag)
        trainer = store.create_trainer(training, fold.seed, choose_device(device), progress)
        for classifier, is_significant in fit_subtype_classifiers(store.configs, training, trainer):
            method_predictions = []
            for slide_index in test.slide_indices:
                prediction = classifier.predict(test.load_bag(slide_index))
                no_call = prediction.no_call if is_significant else UNPROVEN
                method_predictions.append(FoldPrediction.from_slide_prediction(prediction, no_call))
            predictions[classifier.config.title] = method_predictions
        training_curves |= trainer.curves

    # In a random fold, the largest training class is the one that the test slides lack, and would
    # score below chance. The majority baseline therefore counts the slides of the entire cohort.
    population = training
    if not fold.is_external:
        population = training.select_slides(np.r_[training.slide_indices, test.slide_indices])
    embedding_spec = store.configs[0].primary_embedding
    baseline_probabilities = {
        LINEAR_PROBE_BASELINE: predict_by_linear_probe(training, test, embedding_spec, fold.seed)
    }
    # Feature files have no colours.
    if test.load_bag(test.slide_indices[0]).statistics:
        baseline_probabilities[COLOUR_BASELINE] = predict_by_colour(training, test)
    baseline_probabilities[MAJORITY_BASELINE] = predict_class_frequencies(population, test)
    for name, probabilities in baseline_probabilities.items():
        predictions[name] = [FoldPrediction(row) for row in probabilities]
    return replace(fold, predictions=predictions, training_curves=training_curves)


def cross_validate(
    dataset: BagDataset,
    *,
    split: str = "case",
    repeats: int = 1,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> CrossValidation:
    """Train every method of `dataset` in each fold, and predict the held-out slides.

    `split` is the unit that is held out: "case", "site" or "image". Each of `repeats` shuffles the
    folds again, starting from `seed`. If `dataset` has samples beyond its `training_count`, they
    are the only test set.

    No output is written until the result's `save` is called.
    """
    has_test_cohort = dataset.training_count < len(dataset.samples)
    validate_split(split, repeats, has_test_cohort)
    if 0 < dataset.synthetic_slide_count < len(dataset.samples):
        raise QulymphError("Synthetic slides are mixed with real ones; evaluate each on its own.")
    if has_test_cohort:
        folds = [create_external_fold(dataset, seed)]
    else:
        folds = create_folds(dataset, split, repeats, seed)

    fold_pipelines = build_fold_pipelines(dataset, folds, progress)
    jobs: list[Callable[[Progress], Fold]] = []
    for index, fold in enumerate(folds):
        stores = list(dataset.stores)
        if fold_pipelines:
            # Only the first store can have bags that depend on cell types.
            stores[0] = dataset.build_store(
                stores[0].configs,
                fold_pipelines[index],
                unlabelled_indices=fold.test.slide_indices.tolist(),
                progress=progress,
            )
        jobs.append(partial(run_fold, fold, stores, dataset.worker_pool.device))

    progress(Stage.FOLDS, 0, len(folds))
    completed_jobs = dataset.worker_pool.run_jobs(jobs, cores_per_job=1, progress=progress)
    for completed_count, (index, fold) in enumerate(completed_jobs, 1):
        folds[index] = fold
        progress(Stage.FOLDS, completed_count, len(folds))
    return CrossValidation(dataset, folds, "cohort" if has_test_cohort else split)
