"""The NumPy gradient of the CAMRI loss, against autograd."""

import numpy as np
import pytest
import torch

from qulymph.training.cell_classifier import CAMRI_MARGIN, compute_camri_gradients


def test_camri_margin_applies_only_to_the_target_angle_of_an_important_class():
    cosines = torch.tensor([[1.0, 1.2]] * 2).cos().requires_grad_()
    logits = 8 * (cosines.acos() + torch.tensor([[CAMRI_MARGIN, 0], [0, 0]])).cos()
    torch.nn.functional.cross_entropy(logits, torch.arange(2), reduction="sum").backward()
    is_target = np.eye(2, dtype=bool)
    margins = np.array([CAMRI_MARGIN, 0])
    gradients = compute_camri_gradients(cosines.detach().numpy(), is_target, margins, np.zeros(2))
    assert gradients == pytest.approx(cosines.grad.numpy(), rel=1e-4)
