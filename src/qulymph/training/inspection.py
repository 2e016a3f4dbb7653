"""Validation of a cohort's slides before any of them is analysed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qulymph.errors import QulymphError, raise_all
from qulymph.features.extractors import FINEST_DETAIL_MPP
from qulymph.slides.slide import MAX_NUCLEI_MPP
from qulymph.storage.cache import compute_slide_identity
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.identity import resolve_slide_identity
from qulymph.subtyping.model_config import ModelConfig
from qulymph.training.samples import Sample

_MAX_MPP_RATIO = 1.5
"""A slide is an outlier if its pixel size exceeds the cohort's median by this factor."""


def compute_outlier_mpp(pixel_sizes_um: Sequence[float]) -> float:
    """Return the pixel size above which a slide is far coarser than the cohort's median."""
    return _MAX_MPP_RATIO * max(float(np.median(pixel_sizes_um)), FINEST_DETAIL_MPP)


@dataclass(frozen=True)
class CohortInspection:
    """The metadata of each sample's slide."""

    slide_identities: list[str]
    pixel_sizes_um: list[float]
    synthetic_slide_count: int
    is_uncalibrated: bool
    """Whether the images are photographs without a pixel size. If one is, all are."""

    def adapt_config(self, config: ModelConfig, training_count: int) -> ModelConfig:
        """Return `config` for the coarsest pixel size among the first `training_count` samples."""
        max_mpp = max(self.pixel_sizes_um[:training_count])
        return replace(
            config,
            requires_cells=not config.spec.is_stacked and max_mpp <= MAX_NUCLEI_MPP,
            detail_mpp=max(max_mpp, FINEST_DETAIL_MPP),
            uncalibrated=self.is_uncalibrated,
        )

    def find_coarse_outlier(self, training_count: int) -> int | None:
        """Return the index of the coarsest training sample if it is far coarser than the median."""
        pixel_sizes_um = self.pixel_sizes_um[:training_count]
        if max(pixel_sizes_um) > compute_outlier_mpp(pixel_sizes_um):
            return int(np.argmax(pixel_sizes_um))
        return None


def _describe_duplicate(first: Sample, second: Sample) -> str:
    """Return the error message for two samples with the same slide and area."""
    message = f"{first.name} and {second.name} are the same slide"
    if first.case and second.case and first.case != second.case:
        message += f", under the cases {first.case} and {second.case}"
    return f"{message}; remove one from the cohort."


def inspect_samples(
    samples: Sequence[Sample], configs: Sequence[ModelConfig], corrections: CorrectionStore | None
) -> CohortInspection:
    """Open every sample's slide, so that an invalid one fails before hours of analysis.

    Raises one QulymphError that lists every unreadable slide, repeated sample, and pixel size
    that `configs` cannot use.
    """
    needs_nuclei = any(config.spec.uses_cell_graph for config in configs)
    # Only stacked methods accept photographs. The first sample then determines the cohort's type.
    is_uncalibrated = all(config.spec.is_stacked for config in configs)
    first_indices: dict[tuple[str, bytes | None], int] = {}
    slide_identities = []
    pixel_sizes_um = []
    uncalibrated_names = []
    synthetic_slide_count = 0
    errors = []
    for index, sample in enumerate(samples):
        try:
            with sample.open_slide() as slide:
                if index == 0 and not slide.is_photograph:
                    is_uncalibrated = False
                if slide.is_photograph and not is_uncalibrated:
                    uncalibrated_names.append(sample.name)
                    continue
                slide.validate_scale(needs_nuclei, allow_photographs=is_uncalibrated)
                if is_uncalibrated and not slide.is_photograph:
                    raise QulymphError(
                        f"{sample.name} has a pixel size but {samples[0].name} has none; "
                        "give the missing ones with --mpp or in the cohort's mpp column."
                    )
                if slide.reader.is_synthetic:
                    synthetic_slide_count += 1
                pixel_sizes_um.append(float(slide.mpp.max()))
                # The identity must be the one in the corrections, or a test slide's labels would
                # leak into its fold's cell classifier.
                if corrections:
                    identity = resolve_slide_identity(corrections, slide)
                else:
                    identity = compute_slide_identity(slide)
        except QulymphError as error:
            errors.append(str(error))
            continue
        slide_identities.append(identity)
        area_wkb = sample.area_px.wkb if sample.area_px else None
        first_index = first_indices.setdefault((identity, area_wkb), index)
        if first_index != index:
            errors.append(_describe_duplicate(samples[first_index], sample))
    if uncalibrated_names:
        subject = "Each of these images" if len(uncalibrated_names) > 1 else "This image"
        errors.append(
            f"{subject} has no pixel size: {', '.join(uncalibrated_names)}; give the microns "
            "per pixel with --mpp, in the cohort's mpp column, or in QuPath's Image tab."
        )
    raise_all(errors)
    return CohortInspection(
        slide_identities, pixel_sizes_um, synthetic_slide_count, is_uncalibrated
    )
