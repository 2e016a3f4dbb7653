"""Our HoVer-Net against its makers' code, with the same random weights: outputs and labels.

python benchmarks/hovernet.py CLONE_OF_VQDANG_HOVER_NET NEW_CHECKPOINT
"""

import sys
import types
from pathlib import Path

import click
import cv2
import numpy as np
import torch

from qulymph.cells.segmenters.hovernet import INPUT_PX, HoverNetSegmenter, split_by_gradients
from qulymph.cells.segmenters.unet import SHIPPED_WEIGHTS
from qulymph.runtime.inference import compile_openvino_network
from qulymph.training.segmenter.metrics import score_images


def build_reference_network(clone):
    """Their `config` module, which imports their training code, is not needed."""
    sys.path.insert(0, str(clone))
    sys.modules["config"] = types.SimpleNamespace(Config=None)
    from models.hovernet.net_desc import HoVerNet

    torch.manual_seed(0)
    network = HoVerNet(nr_types=5, mode="original")
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for values in layer.weight.data, layer.running_var:
                values.uniform_(0.7, 1.1)
            for values in layer.bias.data, layer.running_mean:
                values.normal_(0, 0.1)
    return network.eval()


def generate_dense_maps(rng):
    """Noisy maps of touching discs."""
    from scipy.spatial import KDTree

    centres, pixels = rng.uniform(0, 400, (150, 2)), np.dstack(np.mgrid[:400, :400][::-1])
    distance, nearest = KDTree(centres).query(pixels)
    maps = np.dstack([14 - distance, (distance < 14)[..., None] * (pixels - centres[nearest]) / 14])
    return cv2.blur(maps + rng.normal(0, 0.1, maps.shape), (3, 3)).astype("f4").transpose(2, 0, 1)


@click.command()
@click.argument("clone", type=Path)
@click.argument("checkpoint", type=Path)
def main(clone, checkpoint):
    rng = np.random.default_rng(0)
    reference = build_reference_network(clone)
    rgb = rng.integers(0, 255, (1, INPUT_PX, INPUT_PX, 3), np.uint8)
    with torch.no_grad():
        heads = reference(torch.from_numpy(rgb).permute(0, 3, 1, 2).float())
    expected = torch.cat([heads["np"][:, 1:] - heads["np"][:, :1], heads["hv"]], 1).numpy()
    with checkpoint.open("xb") as file:
        torch.save({"desc": reference.state_dict()}, file)
    segmenter = HoverNetSegmenter(checkpoint, SHIPPED_WEIGHTS, "cpu")
    (actual,) = compile_openvino_network(segmenter.build_hovernet, segmenter.cache_key, INPUT_PX)(
        rgb
    )
    print(
        f"Largest difference over the maps' SD: {abs(actual - expected).max() / expected.std():.1e}"
    )

    from models.hovernet import post_proc

    maps = generate_dense_maps(rng)
    probabilities = np.dstack([1 / (1 + np.exp(-maps[0])), *maps[1:]])
    labels = getattr(post_proc, "__proc_np_hv")(probabilities), split_by_gradients(maps.copy())
    print(f"Our watershed against theirs, {labels[1].max()} nuclei:", score_images([labels]))


if __name__ == "__main__":
    main()
