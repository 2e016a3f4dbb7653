import numpy as np
import torch
from factories import build_patch_row
from torch_geometric.nn import GINConv

from qulymph.features.tensors import build_gin_inputs
from qulymph.models.gin import Gin


def test_gin_layer_matches_torch_geometric_in_output_and_gradient():
    torch.manual_seed(0)
    adjacency = build_gin_inputs(build_patch_row(np.random.default_rng(0), [150, 120]))[2]
    layer = Gin(4, 0, 8).layers[1]
    nodes = torch.randn(270, 32, requires_grad=True)
    reference = GINConv(layer.nn)
    outputs = layer(nodes, adjacency), reference(nodes, adjacency.to_dense().nonzero().T)
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(output.square().sum(), nodes) for output in outputs]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_gin_gradient_matches_finite_differences():
    torch.manual_seed(0)
    patches = build_patch_row(np.random.default_rng(0), [150, 1, 120])
    types, features, adjacency, offsets = build_gin_inputs(patches)
    gin = Gin(4, 4, 8).eval()
    direction = torch.randn_like(features)

    def compute_loss(step):
        return gin(types, features + step * direction, adjacency, offsets).square().sum()

    step = torch.zeros((), requires_grad=True)
    (actual,) = torch.autograd.grad(compute_loss(step), step)
    expected = (compute_loss(0.005) - compute_loss(-0.005)) / 0.01
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0)
