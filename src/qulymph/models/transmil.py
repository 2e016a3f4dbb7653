"""TransMIL (Shao et al., 2021), modified to return one feature vector per patch.

Departures from the paper: attention is exact up to `MAX_EXACT_TOKENS`, there is no zero padding,
and the layers that mix patches are zero-initialised, so that a patch's features depend on other
patches only as far as training requires.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qulymph.runtime.precision import disable_autocast

HEAD_COUNT = 8
LANDMARK_COUNT = 256
MAX_EXACT_TOKENS = 4096


def _compute_pseudo_inverse(matrix: Tensor) -> Tensor:
    """Approximate the Moore-Penrose inverse of a row-stochastic matrix iteratively."""
    identity = torch.eye(matrix.shape[-1], device=matrix.device)
    # The rows sum to 1, so the product of the 1-norm and infinity-norm is the largest column sum.
    inverse = matrix.mT / matrix.sum(-2, keepdim=True).amax(-1, keepdim=True)
    for _ in range(6):
        product = matrix @ inverse
        inner = 15 * identity - product @ (7 * identity - product)
        inverse = 0.25 * inverse @ (13 * identity - product @ inner)
    return inverse


def compute_nystrom_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Approximate attention in linear time. All tensors are (1, heads, tokens, width)."""
    query_landmarks = F.adaptive_avg_pool1d(queries[0].mT, LANDMARK_COUNT).mT[None]
    key_landmarks = F.adaptive_avg_pool1d(keys[0].mT, LANDMARK_COUNT).mT[None]
    landmark_values = F.scaled_dot_product_attention(query_landmarks, keys, values)
    with disable_autocast(keys):  # The pseudo-inverse is unstable in half precision.
        logits = query_landmarks.float() @ key_landmarks.float().mT / math.sqrt(keys.shape[-1])
        weights = _compute_pseudo_inverse(logits.softmax(-1)) @ landmark_values.float()
        return F.scaled_dot_product_attention(queries.float(), key_landmarks.float(), weights)


def _initialize_to_zero(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class _SelfAttentionBlock(nn.Module):
    """Residual multi-head attention, with Nyströmformer's depthwise convolution of the values."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.value_conv = nn.Conv2d(
            HEAD_COUNT, HEAD_COUNT, (33, 1), padding=(16, 0), groups=HEAD_COUNT, bias=False
        )
        self.out = nn.Sequential(_initialize_to_zero(nn.Linear(width, width)), nn.Dropout(0.1))

    def forward(self, tokens: Tensor) -> Tensor:
        projections = self.project(tokens).view(1, len(tokens), 3, HEAD_COUNT, -1).unbind(2)
        queries, keys, values = (projection.transpose(1, 2) for projection in projections)
        if len(tokens) <= MAX_EXACT_TOKENS:
            attention = F.scaled_dot_product_attention(queries, keys, values)
        else:
            attention = compute_nystrom_attention(queries, keys, values)
        mixed = attention + self.value_conv(values)
        return torch.add(tokens, self.out(mixed[0].transpose(0, 1).flatten(1)))


class TransMil(nn.Module):
    """Two self-attention blocks with a convolutional position encoding between them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.class_token = nn.Parameter(torch.randn(1, width))
        self.first = _SelfAttentionBlock(width)
        self.second = _SelfAttentionBlock(width)
        self.position = nn.ModuleList(
            _initialize_to_zero(nn.Conv2d(width, width, size, padding=size // 2, groups=width))
            for size in (7, 5, 3)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, patches: Tensor) -> Tensor:
        """Map (P, width) to (P, width). The result depends on the order, which is row-major."""
        patch_count = len(patches)
        grid_size = math.isqrt(patch_count - 1) + 1
        padded = patches[torch.arange(grid_size**2, device=patches.device) % patch_count]
        tokens = self.first(torch.cat([self.class_token, padded]))
        grid = tokens[1:].T.reshape(1, -1, grid_size, grid_size)
        grid = grid + sum(convolution(grid) for convolution in self.position)
        tokens = self.second(torch.cat([tokens[:1], grid[0].flatten(1).T]))
        # The class token and the repeated patches that pad the grid must not add to the scores.
        return self.norm(tokens[1 : patch_count + 1])  # type: ignore[no-any-return]
