from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from subtyping_factories import build_random_bag

from qulymph.features.bag import (
    CONTEXT_EMBEDDING,
    IMAGE_EMBEDDING,
    Bag,
    EmbeddingSpec,
    EmbeddingVariant,
    PatchStatistics,
    add_context_embeddings,
    concatenate_bags,
    load_bag,
)
from qulymph.features.patches import create_empty_patches


@pytest.fixture
def complete_bag():
    """A bag of three patches in which every field is set."""
    rng = np.random.default_rng(0)
    bag = add_context_embeddings(build_random_bag(rng))
    augmented_spec = EmbeddingSpec("backbone 0123abcd", EmbeddingVariant.AUGMENTED)
    return replace(
        bag,
        mpp=0.25,
        statistics=PatchStatistics(rng.random((3, 7), np.float32)),
        embeddings={**bag.embeddings, augmented_spec: rng.random((3, 5))},
        pixels=rng.integers(0, 256, (3, 4, 4, 3), np.uint8),
    )


@given(seed=st.integers(0, 1000))
def test_context_embedding_is_the_mean_of_the_adjacent_patches(seed):
    rng = np.random.default_rng(seed)
    coordinates = np.unique(rng.integers(0, 6, (rng.integers(1, 30), 2)), axis=0)[:, ::-1]
    is_adjacent = cdist(coordinates, coordinates) < 1.5
    embeddings = rng.random((len(coordinates), 3)).astype("f2")
    bag = Bag(create_empty_patches(coordinates), embeddings={IMAGE_EMBEDDING: embeddings})
    actual = add_context_embeddings(bag).embeddings[CONTEXT_EMBEDDING]
    expected = is_adjacent / is_adjacent.sum(1, keepdims=True) @ embeddings
    assert actual == pytest.approx(expected, abs=1e-3)


def test_saved_bag_is_loaded_with_every_field(complete_bag, tmp_path):
    complete_bag.save(tmp_path / "bag")
    np.testing.assert_equal(asdict(load_bag(tmp_path / "bag")), asdict(complete_bag))


def test_concatenating_the_parts_of_a_bag_restores_every_field(complete_bag):
    parts = [complete_bag.take(np.array(indices)) for indices in ([0], [1, 2])]
    np.testing.assert_equal(asdict(concatenate_bags(parts)), asdict(complete_bag))


def test_input_widths_have_the_keys_that_saved_models_use(complete_bag):
    assert complete_bag.input_widths == {
        "mpp": 1,
        "look": 7,
        "image": 8,
        "surroundings": 8,
        "backbone 0123abcd augmented": 5,
        "regions": 3,
        "regions map": 32,
        "pixels": 3,
        "types": 4,
        "traits": 4,
    }
