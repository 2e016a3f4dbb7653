"""The plans of the menu's project commands: problems, selection, steps and estimates."""

from types import SimpleNamespace

import numpy as np
import pytest
import shapely
from PIL import Image
from project_files import create_builder, create_metadata, write_project

from qulymph.backend import protocol
from qulymph.backend.handlers import RequestHandler
from qulymph.backend.workload import StepTracker, WorkStep
from qulymph.errors import QulymphError
from qulymph.progress import Stage
from qulymph.storage.timings import EstimateBasis, TimingStore
from qulymph.training.inspection import inspect_samples
from qulymph.training.samples import read_samples

SIZE_PX = 64


@pytest.fixture(autouse=True)
def empty_timings(home):
    for path in (home / "cache" / "timings").glob("*"):
        path.unlink()


class OpenProject:
    """A project of small images. Each row is a diagnosis, a case and a pixel size."""

    def __init__(self, directory, rows):
        rng = np.random.default_rng(0)
        self.entries = []
        for number, (diagnosis, case, mpp) in enumerate(rows, 1):
            path = directory / f"{number}.png"
            Image.fromarray(rng.integers(0, 255, (SIZE_PX, SIZE_PX, 3), np.uint8)).save(path)
            builder = create_builder(path.as_uri(), "ImageJServerBuilder")
            builder |= create_metadata(SIZE_PX, SIZE_PX, mpp) if mpp else {}
            metadata = {"Diagnosis": diagnosis, "case": case}
            self.entries.append(protocol.EntrySnapshot(str(number), builder, path.name, metadata))
        builders = [entry.server_builder for entry in self.entries]
        self.path = write_project(
            directory, builders, metadata=[entry.metadata for entry in self.entries]
        )
        self.snapshot = protocol.ProjectSnapshot(str(self.path), self.entries)
        self.annotations_by_entry = {}
        self.handler = RequestHandler(
            lambda callback: self.annotations_by_entry.get(callback.entry_id, []), lambda *_: None
        )

    def request_plan(self, command, **options):
        response = self.handler.handle_request(
            protocol.PlanRequest(self.snapshot, command, **options)
        )
        return protocol.decode_message(protocol.encode_message(response))


def list_errors(plan):
    return {problem.message: problem.entry_ids for problem in plan.problems if problem.is_error}


@pytest.fixture
def valid_project(tmp_path):
    rows = [(diagnosis, f"{diagnosis} {number}", 0.5) for diagnosis in "AB" for number in range(3)]
    return OpenProject(tmp_path, [*rows, ("", "", 0.5)])


@pytest.fixture
def invalid_project(tmp_path):
    rows = [("FL", "H-01", None), ("fl", "H-1", None), ("FL", "", 2.0), ("CLL", "X", 0.5)]
    project = OpenProject(tmp_path, [*rows, ("FL", "x", 0.5), ("CLL", "Y", 0.5)])
    (tmp_path / "5.png").write_bytes((tmp_path / "4.png").read_bytes())
    (tmp_path / "6.png").unlink()
    return project


def test_evaluation_plan_lists_every_problem_with_its_images(invalid_project):
    problems = invalid_project.request_plan("evaluate").problems
    expected_problems = [
        ("6.png does not exist", True, ["6"]),
        ("No pixel size: 1.png, 2.png", True, ["1", "2"]),
        ("outside 0.05 to 1.1 µm: 3.png", True, ["3"]),
        ("The same slide as 4.png: 5.png", True, ["5"]),
        ("H-01 and H-1 may be one patient", True, ["1", "2"]),
        ("Too few cases (CLL: 2 cases)", True, []),
        ("No case: 3.png", False, ["3"]),
        ("The case X has the diagnoses CLL and FL", False, ["4", "5"]),
    ]
    for problem, (expected_part, *expected_fields) in zip(problems, expected_problems, strict=True):
        assert expected_part in problem.message
        assert [problem.is_error, problem.entry_ids] == expected_fields


def test_command_line_inspection_lists_every_invalid_slide(invalid_project):
    invalid_project.path.write_text(invalid_project.path.read_text().replace("H-01", "Z"))
    config = SimpleNamespace(spec=SimpleNamespace(uses_cell_graph=True, is_stacked=False))
    with pytest.raises(QulymphError) as error:
        inspect_samples(read_samples(invalid_project.path), [config], None)
    expected_parts = ["2 µm per pixel", "same slide", "does not exist", "no pixel size"]
    for line, expected_part in zip(str(error.value).splitlines(), expected_parts, strict=True):
        assert expected_part in line


def test_analysis_plan_concerns_only_the_selected_images(invalid_project):
    assert sorted(list_errors(invalid_project.request_plan("analyse")).values()) == [
        ["1", "2"],
        ["3"],
        ["6"],
    ]
    plan = invalid_project.request_plan("analyse", entry_ids=["5", "4"])
    assert not plan.problems and "2 images" in plan.description
    assert [step.title for step in plan.steps] == ["Image 1 of 2: 4.png", "Image 2 of 2: 5.png"]
    assert list_errors(invalid_project.request_plan("analyse", entry_ids=[]))


def test_check_follows_an_unsaved_pixel_size(invalid_project):
    assert invalid_project.request_plan("check").images[0].mpp == []
    invalid_project.entries[0].server_builder.update(create_metadata(SIZE_PX, SIZE_PX, 0.25))
    plan = invalid_project.request_plan("check")
    assert plan.images[0].mpp == [0.25, 0.25] and ["2"] in list_errors(plan).values()


def test_training_plan_selects_the_diagnosed_images(valid_project):
    plan = valid_project.request_plan("train")
    assert not plan.problems and "6 images (A: 3 cases; B: 3 cases)" in plan.description
    assert [image.is_selected for image in plan.images] == [True] * 6 + [False]
    entry_ids = ["1", "2", "4", "5", "6"]
    assert not list_errors(valid_project.request_plan("train", entry_ids=entry_ids))
    assert list_errors(valid_project.request_plan("evaluate", entry_ids=entry_ids))


def test_training_plan_counts_classified_annotations(valid_project):
    record = {"area": shapely.box(0, 0, 60, 60).wkb_hex, "name": "", "core": False, "case": ""}
    valid_project.annotations_by_entry = {
        "1": [record | {"kind": "FL"}],
        "7": [record | {"kind": "MCL"}],
    }
    plan = valid_project.request_plan("train", bag_type="annotations")
    assert "2 annotations (FL: 1 case; MCL: 1 case)" in plan.description
    assert [image.entry_id for image in plan.images if image.is_selected] == ["1", "7"]


@pytest.mark.parametrize("request_type", [protocol.TrainRequest, protocol.EvaluateRequest])
def test_training_ignores_unselected_images(valid_project, request_type):
    request = request_type(valid_project.snapshot, "slides", entry_ids=["1", "2"])
    with pytest.raises(QulymphError, match="only the diagnosis A"):
        valid_project.handler.handle_request(request)


def test_estimate_counts_only_the_tissue_of_the_thumbnail(tmp_path):
    project = OpenProject(tmp_path, [("", "", 50.0)] * 2)
    thumbnail = np.full((100, 100, 3), 240, np.uint8)
    thumbnail[:25] = 150, 80, 170
    (tmp_path / "data/1").mkdir(parents=True)
    Image.fromarray(thumbnail).save(tmp_path / "data/1/thumbnail.jpg")
    quarter_step, full_step = project.request_plan("analyse").steps
    assert quarter_step.seconds / full_step.seconds == pytest.approx(0.28, abs=0.05)


def test_estimate_uses_the_median_measured_speed():
    assert TimingStore("cpu").estimate_seconds("cells", 10) == (10, EstimateBasis.REFERENCE)
    TimingStore("cpu").record_duration("cells", 1, 20)
    assert TimingStore("cpu").estimate_seconds("cells", 10) == (10, EstimateBasis.REFERENCE)
    for seconds in 30, 30, 9000:
        TimingStore("cpu").record_duration("cells", 10, seconds)
    timings = TimingStore("cpu")
    assert timings.estimate_seconds("cells", 100) == (300, EstimateBasis.SAME_WORK)
    assert timings.estimate_seconds("training", 100) == (300, EstimateBasis.OTHER_WORK)
    assert TimingStore("cuda").estimate_seconds("cells", 10) == (10, EstimateBasis.REFERENCE)


def test_step_count_never_decreases_when_folds_read_the_slides_again():
    steps = [WorkStep("", "bags", 5)] * 2 + [WorkStep("", "folds", 5)] * 3
    reports = []
    tracker = StepTracker(steps, 2, Stage.FOLDS, lambda *report: reports.append(report))
    for done in [0, 1, 2] * 2:
        tracker(Stage.SLIDES, done, 2)
    for done in range(6):
        tracker(Stage.MEMBERS, 3, 3)
        tracker(Stage.FOLDS, done, 5)
    tracker("Training the graph expert", 0, 1)
    expected_reports = [(Stage.STEPS, done, 5) for done in range(1, 5)]
    assert reports == [*expected_reports, ("Training a network", 0, 1)]
    tracker.record_durations(TimingStore("cpu"))
    assert TimingStore("cpu").estimate_seconds("folds", 1)[1] == EstimateBasis.SAME_WORK
