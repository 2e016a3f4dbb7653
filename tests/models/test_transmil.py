import torch
from nystrom_attention import NystromAttention
from torch.nn import functional as F

from qulymph.models.transmil import compute_nystrom_attention


def test_nystrom_attention_approximates_exact_attention_on_smooth_input():
    torch.manual_seed(0)
    smooth = F.interpolate(torch.randn(24, 32, 40), 3000, mode="linear").mT.reshape(3, 1, 8, -1, 32)
    exact = F.scaled_dot_product_attention(*smooth)
    assert (compute_nystrom_attention(*smooth) - exact).norm() < 0.1 * exact.norm()


def test_nystrom_attention_matches_the_reference_package():
    torch.manual_seed(0)
    reference = NystromAttention(32, 32, heads=1, residual=False)
    tokens = 3 * torch.randn(1, 1024, 32)
    actual = compute_nystrom_attention(*reference.to_qkv(tokens)[None].chunk(3, -1))
    torch.testing.assert_close(reference.to_out(actual[0]), reference(tokens), atol=1e-4, rtol=1e-3)
