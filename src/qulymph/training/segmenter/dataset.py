"""The samples of each training stage, generated one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from qulymph.models.student import EMBEDDING_SIZE
from qulymph.models.teacher import TeacherNetwork
from qulymph.progress import Progress
from qulymph.training.segmenter.distillation import predict_soft_targets
from qulymph.training.segmenter.hard_negatives import add_hard_negatives
from qulymph.training.segmenter.labelled_images import PARTIALLY_LABELLED_DATASETS, LabelledImage
from qulymph.training.segmenter.large_nuclei import (
    PasteSource,
    paste_annotated_cells,
    paste_vesicular_nucleus,
)
from qulymph.training.segmenter.mosaics import MOSAIC_SIZE_PX, compose_mosaics
from qulymph.training.segmenter.samples import (
    DEPTH,
    SAMPLE_MPP,
    TYPES,
    Sample,
    build_sample,
    upsample_pixels,
)

# The relative frequency of each source among the crops. "teacher:" sources have soft targets.
SUPERVISED_SOURCE_WEIGHTS = {
    "consep": 0.33,
    "nuinsseg": 0.27,
    "tnbc": 0.09,
    "mosaics": 0.11,
    "hard_negatives": 0.03,
    "large_nuclei": 0.08,
    "pasted": 0.09,
}
DISTILLATION_SOURCE_WEIGHTS = {
    "consep": 0.12,
    "nuinsseg": 0.0,
    "tnbc": 0.0,
    "large_nuclei": 0.0,
    "mosaics": 0.03,
    "hard_negatives": 0.015,
    "pasted": 0.04,
    "teacher:consep": 0.18,
    "teacher:nuinsseg": 0.11,
    "teacher:tnbc": 0.06,
    "teacher:large_nuclei": 0.035,
    "teacher:unlabelled": 0.37,
    "teacher:pasted": 0.05,
}
DEFAULT_SOURCE_WEIGHT = 0.3
"""The weight of a data set that is not listed above."""

_PROJECTION_IMAGE_COUNT = 64
_IMAGE_TYPE_WEIGHT = 0.9
"""The weight of an image's type against the teacher's, which takes centroblasts for carcinoma."""


@dataclass
class TrainingData:
    """The inputs from which the samples are generated."""

    images: list[LabelledImage]
    """At SAMPLE_MPP."""
    annotated_samples: list[Sample] = field(default_factory=list)
    paste_sources: list[PasteSource] = field(default_factory=list)
    unlabelled_files: list[Path] = field(default_factory=list)
    """Images at 0.5 µm/px."""
    type_indices: dict[Path, int] = field(default_factory=dict)
    """The index into COARSE_TYPES of most nuclei, for some of `unlabelled_files`."""


def _crop_randomly(image: LabelledImage, dataset: str, rng: np.random.Generator) -> LabelledImage:
    top, left = (rng.integers(length - MOSAIC_SIZE_PX + 1) for length in image.labels.shape)
    window = np.s_[top : top + MOSAIC_SIZE_PX, left : left + MOSAIC_SIZE_PX]
    crop = LabelledImage(dataset, image.rgb[window].copy(), image.labels[window].copy(), SAMPLE_MPP)
    crop.valid_mask = image.valid_mask[window]
    return crop


def _generate_synthetic_images(data: TrainingData, mosaic_count: int) -> Iterator[LabelledImage]:
    """Yield mosaics, crops with hard negatives, and crops with pasted large nuclei."""
    rng = np.random.default_rng(0)
    complete_images = [
        image
        for image in data.images
        if image.dataset not in PARTIALLY_LABELLED_DATASETS
        and min(image.labels.shape) >= MOSAIC_SIZE_PX
    ]
    if not complete_images:
        return

    def sample_image() -> LabelledImage:
        return complete_images[rng.integers(len(complete_images))]

    for index, mosaic in enumerate(compose_mosaics(data.images, mosaic_count, rng)):
        if data.paste_sources and index % 2:
            yield _paste_large_cells(mosaic, data, rng)
        if index % 3 == 0:
            for _ in range(rng.integers(1, 4)):
                paste_vesicular_nucleus(mosaic, sample_image(), rng)
        yield mosaic
    for _ in range(mosaic_count // 2):
        crop = _crop_randomly(sample_image(), "hard_negatives", rng)
        crop.rgb = add_hard_negatives(crop.rgb, crop.labels, rng)
        yield crop
        if data.paste_sources:
            yield _paste_large_cells(sample_image(), data, rng)


def _paste_large_cells(
    image: LabelledImage, data: TrainingData, rng: np.random.Generator
) -> LabelledImage:
    crop = _crop_randomly(image, "pasted", rng)
    paste_annotated_cells(crop, data.paste_sources, int(rng.integers(2, 6)), rng)
    return crop


def generate_labelled_samples(data: TrainingData, mosaic_count: int) -> Iterator[Sample]:
    """Yield the samples with hard targets: annotated regions, labelled and synthetic images."""
    yield from data.annotated_samples
    yield from map(build_sample, data.images)
    yield from map(build_sample, _generate_synthetic_images(data, mosaic_count))


def _generate_teacher_inputs(data: TrainingData) -> Iterator[Sample]:
    no_targets = np.empty(0, np.float16)
    yield from data.annotated_samples
    for image in data.images:
        yield Sample(image.dataset, image.rgb, no_targets)
    for index, file in enumerate(data.unlabelled_files):
        with Image.open(file) as crop:
            rgb = upsample_pixels(np.asarray(crop.convert("RGB")))
        yield Sample("unlabelled", rgb, no_targets, type_index=data.type_indices.get(file))
        if data.paste_sources and index % 5 == 0 and min(rgb.shape[:2]) >= MOSAIC_SIZE_PX:
            labels = np.zeros(rgb.shape[:2], np.uint16)
            image = LabelledImage("pasted", rgb.copy(), labels, SAMPLE_MPP)
            paste_annotated_cells(image, data.paste_sources, 16, np.random.default_rng(index))
            yield Sample("pasted", image.rgb, no_targets)


def generate_teacher_samples(
    data: TrainingData, teacher: TeacherNetwork, progress: Progress
) -> Iterator[Sample]:
    """Yield the teacher's soft targets for all real tissue. Annotations override them.

    The embeddings are the whitened principal components of the teacher's features inside nuclei.
    """
    device = next(teacher.parameters()).device
    view_count = 2 if device.type == "cpu" else 8

    def predict_targets(rgb: np.ndarray) -> tuple[Tensor, Tensor]:
        return predict_soft_targets(teacher, torch.tensor(rgb, device=device), view_count)

    image_count = sum(1 for _ in _generate_teacher_inputs(data))
    nuclear_features = []
    for index, sample in enumerate(_generate_teacher_inputs(data)):
        if index % (image_count // _PROJECTION_IMAGE_COUNT + 1) == 0:
            targets, features = predict_targets(sample.rgb)
            depths = targets[::4, ::4, DEPTH]
            nuclear_features.append(features[depths >= 0.5 * depths.max().clamp(0, 1)].cpu())
    observations = torch.cat(nuclear_features)
    variances, axes = torch.linalg.eigh(torch.cov(observations.T))
    projection = (axes / variances.clamp(min=1e-6).sqrt())[:, -EMBEDDING_SIZE:].flip(1)
    for index, sample in enumerate(_generate_teacher_inputs(data), 1):
        targets, features = predict_targets(sample.rgb)
        soft_targets = targets.half().cpu().numpy()
        if sample.type_index is not None:
            soft_targets[..., TYPES] *= 1 - _IMAGE_TYPE_WEIGHT
            soft_targets[..., TYPES.start + sample.type_index] += _IMAGE_TYPE_WEIGHT
        if sample.is_annotated is not None:
            soft_targets[sample.is_annotated] = sample.targets[sample.is_annotated]
        embeddings = ((features.cpu() - observations.mean(0)) @ projection).half().numpy()
        source = f"teacher:{sample.source}"
        yield replace(sample, source=source, targets=soft_targets, embeddings=embeddings)
        progress("Labelling with the teacher", index, image_count)
