"""The `predict` command: subtypes from feature files, without their slides."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from qulymph.data.case_ids import unify_case_ids
from qulymph.data.cohort_table import CohortRow, read_cohort_table
from qulymph.data.tables import TABLE_SUFFIXES
from qulymph.data.targets import Targets
from qulymph.errors import QulymphError
from qulymph.features.imported.files import is_feature_file
from qulymph.filesystem import create_directory_atomically
from qulymph.pipeline.pipeline import Pipeline
from qulymph.progress import Progress, Stage, ignore_progress
from qulymph.reporting.tables import build_probability_columns, write_case_table, write_csv
from qulymph.storage.models import require_empty_directory
from qulymph.subtyping.prediction import CaseResult, SlideOutcome, aggregate_case


@dataclass(frozen=True)
class FilePrediction:
    """The result for one feature file. The field names are the columns of predictions.csv."""

    file: Path
    case: str
    subtype: str | None
    no_call: str | None
    """The message that explains why `subtype` is None."""
    probabilities: dict[str, float]


def _list_feature_rows(targets: Targets) -> list[CohortRow]:
    """Return each feature file of `targets` once, with its case if a table gives one."""
    rows_by_path: dict[Path, CohortRow] = {}
    for target in map(Path, [targets] if isinstance(targets, str | Path) else targets):
        if target.is_dir():
            paths = sorted(filter(is_feature_file, target.glob("[!.]*")))
            rows = [CohortRow(path) for path in paths]
        elif target.suffix.lower() in TABLE_SUFFIXES:
            rows = read_cohort_table(target, ("file", "case"))
        else:
            rows = [CohortRow(target)]
        if not rows:
            raise QulymphError(f"{target} holds no .h5, .pt or .npy file; give one that does.")
        for row in rows:
            if row.case or row.file.resolve() not in rows_by_path:
                rows_by_path[row.file.resolve()] = row
    return list(rows_by_path.values())


def _write_tables(
    directory: Path, predictions: list[FilePrediction], cases: list[CaseResult]
) -> None:
    rows = [
        {
            "file": str(prediction.file),
            "case": prediction.case,
            "subtype": prediction.subtype,
            "no_call": prediction.no_call,
            **build_probability_columns(prediction.probabilities),
        }
        for prediction in predictions
    ]
    with create_directory_atomically(directory) as staging_directory:
        write_csv(staging_directory / "predictions.csv", rows)
        write_case_table(staging_directory, cases)


def predict(
    targets: Targets,
    *,
    model: str | Path,
    out: str | Path | None = None,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> list[FilePrediction]:
    """Predict the subtypes of feature files, with a `model` that was trained on such files.

    `targets` are .h5, .pt or .npy files, directories of them, or tables with the columns file and
    case. predictions.csv and cases.csv are written to the new directory `out`, if it is given. An
    invalid file raises QulymphError, and nothing is written.
    """
    rows = _list_feature_rows(targets)
    if out:
        require_empty_directory(Path(out))
    pipeline = Pipeline.load(model, device=device)
    predictions = []
    outcomes_by_case = defaultdict(list)
    for row, case in zip(rows, unify_case_ids([row.case for row in rows]), strict=True):
        prediction = pipeline.predict_subtype(pipeline.load_feature_bag(row.file))
        no_call = prediction.no_call
        probabilities = dict(
            zip(prediction.classes, prediction.probabilities.tolist(), strict=True)
        )
        subtype = None if no_call else prediction.classes[prediction.scores.argmax()]
        message = no_call.message if no_call else None
        predictions.append(FilePrediction(row.file, case, subtype, message, probabilities))
        if case:
            outcomes_by_case[case].append(SlideOutcome(probabilities, no_call))
        progress(Stage.SLIDES, len(predictions), len(rows))
    if out:
        cases = [aggregate_case(case, outcomes) for case, outcomes in outcomes_by_case.items()]
        _write_tables(Path(out), predictions, cases)
    return predictions
