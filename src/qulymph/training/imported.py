"""Validation of a cohort's imported features before any slide is analysed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash

from qulymph.errors import QulymphError
from qulymph.features.imported.files import FeatureFile, is_feature_file, read_feature_file
from qulymph.features.imported.pairing import load_paired_features
from qulymph.features.imported.spec import FeatureSpec, merge_feature_specs
from qulymph.progress import Progress
from qulymph.storage.corrections import CorrectionStore
from qulymph.subtyping.model_config import ModelConfig
from qulymph.training.inspection import CohortInspection, inspect_samples
from qulymph.training.samples import Sample

_INSPECTION_STAGE = "Checking features"


def has_feature_files(samples: Sequence[Sample]) -> bool:
    """Return whether `samples` are feature files. Raises QulymphError if only some are."""
    names_by_kind = {is_feature_file(sample.path): sample.name for sample in reversed(samples)}
    if len(names_by_kind) > 1:
        raise QulymphError(
            f"{names_by_kind[True]} is a feature file, but {names_by_kind[False]} is a slide; list "
            "only feature files, or only slides and give their features with --features."
        )
    return True in names_by_kind


def _compute_feature_digest(file: FeatureFile) -> str:
    """Return a digest of the features that is independent of the file's format and row order."""
    row_digests = sorted(xxhash.xxh3_64_digest(row.tobytes()) for row in file.embeddings)
    return xxhash.xxh3_128_hexdigest(b"".join(row_digests) or bytes(file.path))


def _read_sample_features(
    sample: Sample, feature_directory: Path | None
) -> tuple[FeatureFile, FeatureSpec]:
    if sample.path and is_feature_file(sample.path):
        file = read_feature_file(sample.path)
        return file, file.spec
    with sample.open_slide() as slide:
        features = load_paired_features(feature_directory, slide)
    return features.file, features.spec


def inspect_imported_features(
    samples: Sequence[Sample],
    configs: Sequence[ModelConfig],
    feature_directory: Path | None,
    corrections: CorrectionStore | None,
    training_count: int,
    progress: Progress,
) -> tuple[CohortInspection, list[ModelConfig]]:
    """Read every sample's features; return the inspection, and `configs` adapted to the cohort.

    The first `training_count` samples determine the features that the models need. Raises
    QulymphError for an invalid file, features of another kind, or two slides with equal features.
    """
    inspection = None
    if not has_feature_files(samples):
        inspection = inspect_samples(samples, configs, corrections)
    elif methods := [config.method for config in configs if config.spec.uses_cell_graph]:
        raise QulymphError(
            f"The method {methods[0]} needs cells, but {samples[0].name} is a feature file; give "
            "--method image, or list the slides and give their features with --features."
        )
    paths = []
    specs = []
    digests = []
    first_indices: dict[str, int] = {}
    for index, sample in enumerate(samples):
        file, spec = _read_sample_features(sample, feature_directory)
        paths.append(file.path)
        specs.append(spec)
        digests.append(_compute_feature_digest(file))
        first = first_indices.setdefault(digests[-1], index)
        identities = inspection.slide_identities if inspection else range(len(samples))
        if identities[first] != identities[index]:  # Annotations of one slide share its features.
            raise QulymphError(
                f"{samples[first].name} and {sample.name} have the same features, in {file.path}; "
                "remove one from the cohort, or give each a file name and features of its own."
            )
        progress(_INSPECTION_STAGE, index + 1, len(samples))
    expected = merge_feature_specs(specs[:training_count])
    if expected.width is None:
        raise QulymphError(f"{paths[0]} and all other feature files are empty; compute them again.")
    for path, spec in zip(paths, specs, strict=True):
        spec.validate_match(expected, path, "most of the cohort has")
    if inspection:
        configs = [inspection.adapt_config(config, training_count) for config in configs]
    else:
        inspection = CohortInspection(digests, [np.nan] * len(samples), 0, is_uncalibrated=False)
        configs = [replace(config, requires_cells=False) for config in configs]
    return inspection, [
        replace(
            config,
            imported_features=expected,
            use_context=config.use_context and expected.has_coordinates,
        )
        for config in configs
    ]
