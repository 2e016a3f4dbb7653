"""Generate a synthetic cohort that neither expert can classify alone.

    python benchmarks/hard_cohort.py DIR [--seed N] && qulymph evaluate DIR --out OUT --method ...

Every slide has the same two types of nuclei, equally many, dark and packed. One class differs only
in that nuclei of one type cluster, and another only in the texture of its stroma.
"""

from pathlib import Path

import click
import cv2
import numpy as np

from qulymph.data.synthetic.layout import (
    CLEAVED,
    PARACORTEX,
    SMALL,
    NodeLayout,
    select_non_overlapping,
)
from qulymph.data.synthetic.rendering import render_node, save_slide

CLASSES = "Synthetic plain", "Synthetic arranged", "Synthetic textured"
CASES_PER_CLASS = 12
SIZE_UM = 532


def render_slide(diagnosis, rng):
    points = rng.integers(0, SIZE_UM, (SIZE_UM**2 // 3, 2))
    points = points[
        select_non_overlapping(points.astype(float), np.full(len(points), 4.0), SIZE_UM)
    ]
    type_scores = rng.random(len(points))
    if diagnosis == CLASSES[1]:
        smooth_noise = cv2.GaussianBlur(rng.standard_normal((SIZE_UM, SIZE_UM)), (0, 0), 7)
        type_scores = smooth_noise[points[:, 1], points[:, 0]]
    cell_types = np.where(
        type_scores > np.quantile(type_scores, rng.uniform(0.4, 0.6)), CLEAVED, SMALL
    )
    zones = np.full((SIZE_UM, SIZE_UM), PARACORTEX, np.uint8)
    node = NodeLayout(zones, points + rng.uniform(-0.4, 0.4, points.shape), cell_types, None)
    return render_node(node, rng, (1.7,) * 4, 1.5 if diagnosis == CLASSES[2] else 2.5)


@click.command()
@click.argument("directory", type=Path)
@click.option("--seed", default=0)
def main(directory, seed):
    directory.mkdir(parents=True)
    rows = ["file,diagnosis,case"]
    for index, diagnosis in enumerate(CLASSES * CASES_PER_CLASS):
        save_slide(
            directory / f"{index}.tif",
            render_slide(diagnosis, np.random.default_rng((seed, index))),
        )
        rows.append(f"{index}.tif,{diagnosis},{index}")
    (directory / "cohort.csv").write_text("\n".join(rows))


if __name__ == "__main__":
    main()
