"""Selection of the cell models, corrections and features with which a cohort is analysed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qulymph.config import TrainingConfig
from qulymph.errors import QulymphError
from qulymph.features.imported.files import resolve_feature_directory
from qulymph.pipeline.pipeline import Pipeline
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.settings import get_current_model, load_corrections
from qulymph.training.imported import has_feature_files
from qulymph.training.samples import Sample, is_project


def _find_workspace_directory(cohort_path: Path, config: TrainingConfig) -> Path | None:
    """Return the directory that stores the cohort's corrections, if there is one."""
    results_directory = config.results_directory
    if not results_directory:
        return cohort_path.parent if is_project(cohort_path) else None
    if is_project(cohort_path) or not Path(results_directory).is_dir():
        raise QulymphError(
            f"--results takes the --out of 'annotate' for a table; {results_directory} is none."
        )
    return Path(results_directory)


def _has_missing_model(workspace_directory: Path) -> bool:
    """Return whether the directory of the workspace's current model no longer exists."""
    model_directory = get_current_model(workspace_directory)
    return model_directory is not None and not model_directory.exists()


def uses_imported_features(samples: Sequence[Sample], feature_directory: str | Path | None) -> bool:
    """Return whether `samples` are feature files, or slides paired with `feature_directory`."""
    if not has_feature_files(samples):
        return bool(feature_directory)
    if feature_directory:
        raise QulymphError(
            f"--features pairs slides with feature files, but {samples[0].name} is a feature file "
            "itself; list the slides in the cohort, or leave out --features."
        )
    return True


def load_training_pipeline(
    cohort_path: Path, config: TrainingConfig
) -> tuple[Pipeline, CorrectionStore | None]:
    """Return the pipeline and the corrections with which to analyse the cohort.

    Both come from the cohort's project or from `config.results_directory`, unless `config` names
    a cell model or segmenter weights, which then determine the pipeline.
    """
    workspace_directory = _find_workspace_directory(cohort_path, config)
    uses_workspace_models = (
        workspace_directory is not None
        and not config.cell_model
        and not config.segmenter.weights
        and not _has_missing_model(workspace_directory)
    )
    pipeline = Pipeline.load(
        config.cell_model,
        device=config.runtime.device,
        segmenter=config.segmenter.name,
        weights=config.segmenter.weights,
        workspace_directory=workspace_directory if uses_workspace_models else None,
    )
    # The workspace's own feature directory belongs to its current model, not to the new one.
    features = config.feature_directory
    feature_directory = resolve_feature_directory(features) if features else None
    pipeline = replace(pipeline, feature_directory=feature_directory)
    return pipeline, load_corrections(workspace_directory) if workspace_directory else None
