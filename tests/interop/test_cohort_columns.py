"""The columns that an export takes from a project or a cohort table."""

from project_files import create_builder, write_project

from qulymph.data.targets import resolve_targets
from qulymph.interop.cohort_columns import collect_cohort_columns
from qulymph.workspace.loading import open_workspace


def collect_columns(target):
    return collect_cohort_columns(open_workspace(target), resolve_targets(target)[0], ["all"])


def test_project_metadata_gives_every_image_the_same_columns(slide, tmp_path):
    metadata = [{"Diagnosis": "FL", "Ki-67": "30", "qulymph subtype": "FL"}, {"case": "7"}]
    project_path = write_project(tmp_path, [create_builder(slide.as_uri())] * 2, metadata=metadata)
    assert collect_columns(project_path) == [
        {"case": None, "diagnosis": "FL", "site": None, "Ki-67": "30"},
        {"case": "7", "diagnosis": None, "site": None, "Ki-67": None},
    ]


def test_repeated_heading_is_numbered_and_missing_heading_is_skipped(slide, tmp_path):
    (tmp_path / "cohort.csv").write_text(f"file;case;note;;note;short\n{slide};1;a;b;c\n")
    assert collect_columns(tmp_path / "cohort.csv") == [
        {"case": "1", "diagnosis": None, "site": None, "note": "a", "note 5": "c"}
    ]
