import numpy as np
import pytest
import torch
from factories import FEATURE_WIDTHS, build_patch_row
from subtyping_factories import build_two_class_cohort

from qulymph.features.bag import IMAGE_EMBEDDING, Bag, sample_patch_indices
from qulymph.runtime.devices import choose_device
from qulymph.runtime.precision import get_subtyping_device
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.networks import build_expert
from qulymph.training.batches import BatchLoader

CONFIG = ModelConfig("weg-moe", (), False, use_transmil=False, input_widths=FEATURE_WIDTHS)


def build_bags():
    """Return bags of different sizes, whose first patch has one cell and so no edge."""
    rng = np.random.default_rng(0)
    return [
        Bag(
            build_patch_row(rng, [1, *rng.integers(20, 200, patch_count - 1)]),
            embeddings={IMAGE_EMBEDDING: rng.random((patch_count, 8)).astype(np.float16)},
        )
        for patch_count in (2, 9, 5, 3)
    ]


@pytest.mark.parametrize("expert_name", ["graph", "image"])
@pytest.mark.parametrize("use_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_batches_from_the_device_equal_batches_from_the_bags(expert_name, use_gpu, monkeypatch):
    def load_dense_batch(loader):
        rng = np.random.default_rng(1)
        inputs, bag_sizes = loader.load_batch(
            np.array([2, 0, 1, 2]), lambda count: sample_patch_indices(count, 4, rng)
        )
        assert bag_sizes == [4, 2, 4, 4]
        return [tensor.cpu().to_dense() for tensor in inputs]

    bags = build_bags()
    cohort = build_two_class_cohort(bags)
    device = get_subtyping_device(choose_device()) if use_gpu else "cpu"
    resident_loader = BatchLoader(CONFIG, expert_name, cohort, device)
    monkeypatch.setattr("qulymph.training.batches._HOST_CAPACITY_BYTES", 0)
    streaming_loader = BatchLoader(CONFIG, expert_name, cohort, "cpu")
    expected = load_dense_batch(streaming_loader)
    bags.clear()  # From here on, reading a bag raises IndexError.
    torch.testing.assert_close(load_dense_batch(resident_loader), expected)
    with pytest.raises(IndexError):
        load_dense_batch(streaming_loader)


@pytest.mark.parametrize("expert_name", ["graph", "image", "abmil"])
def test_slide_has_the_same_logits_in_a_batch_as_alone(expert_name):
    torch.manual_seed(0)
    expert = build_expert(CONFIG, expert_name, 3).eval()
    loader = BatchLoader(CONFIG, expert_name, build_two_class_cohort(build_bags()), "cpu")
    expected = [
        expert(expert.encode(*loader.load_batch([index], np.arange)[0])).patch_logits
        for index in range(4)
    ]
    actual = expert.score_bags(*loader.load_batch(np.arange(4), np.arange))
    torch.testing.assert_close(actual, torch.cat(expected))
