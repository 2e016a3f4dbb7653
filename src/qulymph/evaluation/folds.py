"""Dividing a dataset into training and test slides."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qulymph.data.splits import Cohort
from qulymph.errors import QulymphError
from qulymph.subtyping.no_call import NoCall
from qulymph.subtyping.prediction import SlidePrediction
from qulymph.training.dataset import BagDataset
from qulymph.training.samples import Sample

FOLD_COUNT = 5
MIN_CASES_PER_CLASS = 3
SPLITS = "case", "site", "image"


class FoldPrediction(NamedTuple):
    """One method's prediction for one test slide."""

    probabilities: NDArray[np.float64]
    """(C,), in the order of the dataset's classes."""
    no_call: NoCall | None = None
    top_patch: tuple[int, ...] | None = None
    """The column and row with the highest attention for the predicted class; None for baselines."""

    @classmethod
    def from_slide_prediction(cls, prediction: SlidePrediction, no_call: NoCall | None) -> Self:
        """Reduce `prediction` to what the evaluation needs, with `no_call` as its final no-call."""
        patch_index = prediction.attention[:, prediction.scores.argmax()].argmax()
        top_patch = tuple(prediction.coordinates[patch_index].tolist())
        return cls(prediction.probabilities, no_call, top_patch)


@dataclass(frozen=True)
class Fold:
    """One division into training and test slides and, once it has run, its predictions."""

    repeat: int
    """Starts at 1."""
    number: int
    """Starts at 1 in each repeat."""
    seed: int
    training: Cohort
    test: Cohort
    is_external: bool = False
    """Whether `test` is another cohort or site, and not a random part of the training cohort."""
    predictions: dict[str, list[FoldPrediction]] = field(default_factory=dict)
    """By method, in the order of `test.slide_indices`."""
    training_curves: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """By training stage; see `Trainer.curves`."""


def validate_split(split: str, repeats: int, has_test_cohort: bool) -> None:
    """Raise an error if `split` or `repeats` is invalid, or is combined with a test cohort."""
    if split not in SPLITS:
        raise QulymphError(f"split is {split!r}; split by case, site or image.")
    if repeats < 1:
        raise QulymphError(f"repeats is {repeats}; repeat the folds at least once.")
    if has_test_cohort and (split != "case" or repeats > 1):
        raise QulymphError("--test makes no folds; leave out --split and --repeats.")


def validate_sites(samples: Sequence[Sample], source_name: str) -> None:
    """Raise an error unless every sample has a site and there are at least two sites."""
    sites = {sample.site for sample in samples}
    if len(sites) < 2 or "" in sites:
        raise QulymphError(
            f"--split site needs two sites or more, and one for each slide of {source_name}."
        )


def validate_case_counts(case_counts: Sequence[int], classes: list[str], source_name: str) -> None:
    """Raise an error if any of `classes` has fewer than `MIN_CASES_PER_CLASS` cases."""
    if min(case_counts) < MIN_CASES_PER_CLASS:
        smallest_class = classes[np.argmin(case_counts)]
        raise QulymphError(
            f"{source_name} has {min(case_counts)} usable case(s) of {smallest_class}; "
            f"give at least {MIN_CASES_PER_CLASS} of every diagnosis."
        )


def create_external_fold(dataset: BagDataset, seed: int) -> Fold:
    """Return the fold that tests on the samples after the first `dataset.training_count`."""
    training = dataset.create_cohort()
    test_indices = dataset.training_count + np.flatnonzero(
        dataset.has_bag[dataset.training_count :]
    )
    test = training.select_slides(test_indices)
    if not len(test_indices):
        raise QulymphError("No slide of the second cohort can be scored; check its pixel sizes.")
    is_leaked = np.isin(test.cases[test_indices], training.cases[training.slide_indices])
    if is_leaked.any():
        sample = dataset.samples[test_indices[is_leaked][0]]
        raise QulymphError(
            f"{sample.name} shares its case or its tissue with {dataset.source_name}; remove it "
            "from one cohort, or rename the case if two labs gave two patients one name."
        )
    return Fold(repeat=1, number=1, seed=seed, training=training, test=test, is_external=True)


def _split_by_site(dataset: BagDataset, cohort: Cohort) -> list[tuple[Cohort, Cohort]]:
    """Return a (training, test) pair for each site.

    A case with slides at two sites is excluded from training when either site is tested.
    """
    sites = [dataset.samples[index].site for index in cohort.slide_indices]
    site_indices = np.unique(sites, return_inverse=True)[1]
    pairs = []
    for training, test in cohort.split_by_fold(site_indices):
        indices = training.slide_indices
        is_test_case = np.isin(cohort.cases[indices], cohort.cases[test.slide_indices])
        pairs.append((training.select_slides(indices[~is_test_case]), test))
    return pairs


def create_folds(dataset: BagDataset, split: str, repeats: int, seed: int) -> list[Fold]:
    """Return the folds of every repeat: one per site, or else `FOLD_COUNT` random ones."""
    if split == "site":
        validate_sites(dataset.samples, dataset.source_name)
    cohort = dataset.create_cohort(by_case=split != "image")
    validate_case_counts(cohort.class_case_counts.tolist(), cohort.classes, dataset.source_name)
    folds = []
    for repeat_index in range(repeats):
        repeat_seed = seed + repeat_index
        if split == "site":
            pairs = _split_by_site(dataset, cohort)
        else:
            pairs = cohort.create_folds(FOLD_COUNT, np.random.default_rng(repeat_seed))
        for number, (training, test) in enumerate(pairs, 1):
            if not training.class_case_counts.all():
                missing_class = cohort.classes[training.class_case_counts.argmin()]
                raise QulymphError(
                    f"With one {split} held out, no {missing_class} is left to learn from; "
                    f"add {missing_class} from another {split}."
                )
            is_external = split == "site"
            folds.append(Fold(repeat_index + 1, number, repeat_seed, training, test, is_external))
    return folds
