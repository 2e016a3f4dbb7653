import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qulymph.data.splits import Cohort


@given(seed=st.integers(0, 1000), case_count=st.integers(6, 20), mixed_labels=st.booleans())
def test_folds_never_have_a_case_in_both_the_training_and_the_test_set(
    seed, case_count, mixed_labels
):
    rng = np.random.default_rng(seed)
    cases = np.r_[np.arange(case_count), rng.integers(0, case_count, 40)]
    labels = rng.integers(0, 3, len(cases)) if mixed_labels else cases % 3
    folds = Cohort(list("abc"), None, labels, cases, np.arange(len(cases))).create_folds(5, rng)
    test_indices = np.concatenate([test.slide_indices for _, test in folds])
    assert sorted(test_indices) == list(range(len(cases)))
    for train, test in folds:
        assert not set(cases[train.slide_indices]) & set(cases[test.slide_indices])
        assert mixed_labels or set(labels[train.slide_indices]) == set(labels)
