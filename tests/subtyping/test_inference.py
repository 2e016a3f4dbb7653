import numpy as np
import pytest
import torch
from factories import FEATURE_WIDTHS
from subtyping_factories import build_random_bag

from qulymph.models.ensemble import SubtypeEnsemble
from qulymph.subtyping.inference import build_expert_inputs, predict_bag
from qulymph.subtyping.methods import METHODS
from qulymph.subtyping.model_config import ModelConfig
from qulymph.subtyping.networks import build_member

MIXTURE_METHODS = [name for name, spec in METHODS.items() if spec.is_mixture]


@pytest.mark.parametrize("use_transmil", [False, True])
@pytest.mark.parametrize(
    ("method", "patch_count"), [*((method, 7) for method in MIXTURE_METHODS), ("weg-moe", 4200)]
)
def test_scores_do_not_depend_on_the_number_of_identical_patches(method, patch_count, use_transmil):
    torch.manual_seed(0)
    config = ModelConfig(
        method, (), paper_preset=False, use_transmil=use_transmil, input_widths=FEATURE_WIDTHS
    )
    ensemble = SubtypeEnsemble([build_member(config, 3) for _ in range(2)], 20.0)
    bag = build_random_bag(np.random.default_rng(0), patch_count=1, cells_per_patch=100)
    single = predict_bag(config, ensemble, list("abc"), bag)
    tiled = predict_bag(config, ensemble, list("abc"), bag.take([0] * patch_count))
    assert tiled.attention.shape == (patch_count, 3)
    assert np.abs(single.scores).max() > 0.001
    assert tiled.scores == pytest.approx(single.scores, abs=1e-4)
    assert np.ptp(tiled.attention, axis=0).max() < 1e-5  # Identical patches get a flat heatmap.
    assert tiled.attention.sum(1) == pytest.approx(0, abs=1e-5)
    if method in ("moe", "weg-moe"):
        assert tiled.gate_weights.shape == (patch_count,)
        assert sum(tiled.expert_scores.values()) == pytest.approx(tiled.scores, abs=1e-4)


@pytest.mark.parametrize("use_transmil", [False, True])
@pytest.mark.parametrize("method", MIXTURE_METHODS)
def test_subtype_network_creates_every_tensor_on_its_device(method, use_transmil, monkeypatch):
    """Without a GPU, torch's meta device detects a tensor that was left on the CPU."""

    # Sparse products and segment sums have no meta kernel, so only their devices are checked.
    def replace_with_device_check(target, compute_output):
        def check_devices(*arguments, **keywords):
            first, second = filter(torch.is_tensor, (*arguments, *keywords.values()))
            assert first.is_meta and second.is_meta
            return compute_output(first, second)

        monkeypatch.setattr(target, check_devices)

    replace_with_device_check(
        "qulymph.models.gin._SumNeighbours.apply", lambda adjacency, nodes: nodes
    )
    replace_with_device_check("torch.segment_reduce", lambda rows, lengths: rows[: len(lengths)])
    config = ModelConfig(
        method, (), paper_preset=False, use_transmil=use_transmil, input_widths=FEATURE_WIDTHS
    )
    bag = build_random_bag(np.random.default_rng(0))
    member = build_member(config, 3).to("meta").eval()
    outputs = []
    for name, expert in member.experts.items():
        inputs = build_expert_inputs(config, name, bag, torch.device("meta"))
        outputs.append(expert(expert.encode(*(tensor.to("meta") for tensor in inputs))))
    patch_logits = member.fusion(*outputs).patch_logits
    patch_logits.sum().backward()
    assert patch_logits.is_meta
    assert patch_logits.shape == (3, 3)
