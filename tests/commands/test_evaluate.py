import csv
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pytest
from evaluation_factories import render_lesion
from factories import add_corrections, run_command, run_expecting_error
from PIL import Image
from sklearn.metrics import confusion_matrix

import qulymph
from qulymph.data.synthetic.layout import SYNTHETIC_CLASSES
from qulymph.data.synthetic.rendering import save_slide
from qulymph.evaluation.cross_validation import run_fold
from qulymph.runtime.executors import WorkerPool
from qulymph.slides.slide import open_slide
from qulymph.subtyping.methods import PAPER_METHODS
from qulymph.subtyping.model_config import build_model_configs
from qulymph.subtyping.no_call import UNPROVEN

FIRST_CLASS, SECOND_CLASS = SYNTHETIC_CLASSES[1:3]
FAST_METHOD = "--method", "cnn", "--backbone", "resnet18"
FAST_METHOD_ONE_WORKER = *FAST_METHOD, "--workers", 1
FAST_KEYWORDS = {"backbones": ["resnet18"], "workers": 1}


class CohortRow(NamedTuple):
    path: Path
    diagnosis: str
    case: str
    site: str = ""


def read_csv(path):
    """Return the rows of a CSV file as dictionaries."""
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_cohort(path, rows):
    """Write `rows` as a cohort table, and return `path`."""
    lines = ["file,diagnosis,case,site", *(",".join(map(str, row)) for row in rows)]
    path.write_text("\n".join(lines), "utf-8")
    return path


def read_method_metrics(output_directory):
    """Return the metrics in metrics.json by method."""
    return json.loads((output_directory / "metrics.json").read_bytes())["methods"]


@pytest.fixture(scope="module")
def cohort_rows(tmp_path_factory):
    """Eight cases of two slides each, from two sites."""
    slide_directory = tmp_path_factory.mktemp("cohort")
    rows = []
    for index in range(16):
        case_index = index // 2
        diagnosis = SECOND_CLASS if case_index % 2 else FIRST_CLASS
        path = slide_directory / f"{index}.tif"
        save_slide(path, render_lesion(diagnosis, index))
        rows.append(CohortRow(path, diagnosis, f"case {case_index}", str(index // 8)))
    return rows


@pytest.fixture(scope="module")
def photographs(cohort_rows, tmp_path_factory):
    """A directory per class of images with no pixel size; three have a transformed duplicate."""
    directory = tmp_path_factory.mktemp("photographs")
    for index, row in enumerate(cohort_rows):
        class_directory = directory / row.diagnosis
        class_directory.mkdir(exist_ok=True)
        with open_slide(row.path) as slide:
            image = Image.fromarray(slide.read_region(0, 0, 532, 532, 0.5))
        image.save(class_directory / f"{index}.jpg")
        duplicates = (
            image.transpose(Image.Transpose.TRANSPOSE),
            image.rotate(10, Image.Resampling.BICUBIC).crop((40, 30, 500, 490)),
            Image.fromarray(cv2.convertScaleAbs(np.asarray(image)[..., ::-1], alpha=0.7)),
        )
        if index < len(duplicates):
            duplicates[index].save(class_directory / f"{index}-copy.jpg")
    return directory


@pytest.fixture
def output_directory(tmp_path):
    """A path that does not exist yet."""
    return tmp_path / "output"


def test_folds_keep_cases_together_and_metrics_match_the_predictions(
    cohort_rows, tmp_path, output_directory
):
    cohort = write_cohort(tmp_path / "cohort.csv", cohort_rows)
    result = run_command("evaluate", cohort, "--out", output_directory, *FAST_METHOD)
    assert result.exit_code == 0, result.stderr
    assert "colour only" in result.stdout
    assert "(by case; synthetic)" in result.stdout

    predictions = read_csv(output_directory / "predictions.csv")
    assert list(predictions[0])[:6] == ["method", "file", "case", "fold", "diagnosis", "predicted"]
    assert len({(row["case"], row["fold"]) for row in predictions}) == 8
    assert {row["fold"] for row in predictions} == set("12345")
    metrics_by_method = read_method_metrics(output_directory)
    assert list(metrics_by_method) == [
        "cnn resnet18",
        "linear probe",
        "colour only",
        "largest class",
    ]
    for method, metrics in metrics_by_method.items():
        method_rows = [row for row in predictions if row["method"] == method]
        assert len(method_rows) == 16
        expected = confusion_matrix(
            [row["diagnosis"] for row in method_rows], [row["predicted"] for row in method_rows]
        )
        assert metrics["confusion"] == expected.tolist()
    accuracy = metrics_by_method["cnn resnet18"]["accuracy"]
    assert accuracy["value"] == 1
    assert accuracy["low"] < 0.8
    verdict = result.stdout.splitlines()[0]
    assert "beat the trivial baselines" in verdict
    report = (output_directory / "report.html").read_text("utf-8")
    assert report.index(verdict) < report.index("<table")
    assert len(read_csv(output_directory / "cases.csv")) == 4 * 8
    assert "already exists" in run_expecting_error("evaluate", cohort, "--out", output_directory)


def test_cross_validate_gives_the_metrics_and_files_of_evaluate(
    cohort_rows, tmp_path, output_directory
):
    cohort = write_cohort(tmp_path / "cohort.csv", cohort_rows[:12])
    expected = qulymph.evaluate(cohort, output_directory, methods="cnn", seed=3, **FAST_KEYWORDS)
    configs = build_model_configs(["cnn"], None, ["resnet18"], False, None)
    with qulymph.build_dataset(cohort, methods=configs, worker_pool=WorkerPool(count=1)) as dataset:
        cross_validation = qulymph.cross_validate(dataset, seed=3)
        with pytest.raises(qulymph.QulymphError, match="split is 'patient'"):
            qulymph.cross_validate(dataset, split="patient")
    assert len(cross_validation.folds) == 5
    assert cross_validation.metrics == expected.metrics
    actual = cross_validation.save(tmp_path / "saved")
    for path in expected.folder.iterdir():
        assert (actual.folder / path.name).read_bytes() == path.read_bytes()


def test_every_paper_method_classifies_a_second_cohort(cohort_rows, tmp_path, output_directory):
    training = write_cohort(tmp_path / "training.csv", cohort_rows[:12])
    test = write_cohort(tmp_path / "test.csv", cohort_rows[12:])
    evaluation = qulymph.evaluate(
        training, output_directory, methods="all", test=test, preset="paper"
    )
    metrics = evaluation.metrics["methods"]
    assert [metrics[name]["accuracy"]["value"] for name in PAPER_METHODS] == [1] * 10


def test_second_cohort_with_a_training_case_is_rejected(cohort_rows, tmp_path, output_directory):
    training = write_cohort(tmp_path / "training.csv", cohort_rows[:12])
    test = write_cohort(tmp_path / "test.csv", [cohort_rows[12]._replace(case="CASE_0", site="")])
    error = run_expecting_error(
        "evaluate", training, "--out", output_directory, *FAST_METHOD, "--test", test
    )
    assert "shares its case" in error


def test_evaluate_and_annotate_give_a_slide_equal_probabilities(
    demo, model, tmp_path, output_directory
):
    test_row = CohortRow(model.parent / "held-out.tif", FIRST_CLASS, "new")
    test = write_cohort(tmp_path / "test.csv", [test_row])
    qulymph.evaluate(model.parent, output_directory, test=test)
    row = read_csv(output_directory / "predictions.csv")[0]
    for name, probability in demo.summary["probabilities"].items():
        assert float(row[f"p_{name}"]) == pytest.approx(probability, abs=1e-6)


def test_site_split_holds_out_one_site_per_fold(cohort_rows, tmp_path, output_directory):
    cohort = write_cohort(tmp_path / "cohort.csv", cohort_rows)
    result = run_command(
        "evaluate", cohort, "--out", output_directory, "--split", "site", *FAST_METHOD_ONE_WORKER
    )
    assert result.exit_code == 0, result.stderr
    predictions = read_csv(output_directory / "predictions.csv")
    assert {(row["site"], row["fold"]) for row in predictions} == {("0", "1"), ("1", "2")}


def test_image_expert_does_not_learn_a_diagnosis_from_stain_colour(tmp_path, output_directory):
    """Every slide shows one disease; the two labels differ only in their laboratory's stain."""
    channel_gains = {"a": (1, 1, 1), "b": (0.8, 0.8, 1)}
    rows = []
    for index in range(18):
        label = "ab"[index % 2]
        rgb = render_lesion(FIRST_CLASS, index) * np.array(channel_gains[label], float)
        save_slide(tmp_path / f"{index}.tif", rgb.astype(np.uint8))
        rows.append(CohortRow(Path(f"{index}.tif"), label, str(index)))
    training = write_cohort(tmp_path / "training.csv", rows[:8])
    test = write_cohort(tmp_path / "test.csv", rows[8:])
    evaluation = qulymph.evaluate(training, output_directory, methods="image", test=test)
    metrics = evaluation.metrics["methods"]
    assert metrics["colour only"]["accuracy"]["value"] == 1
    assert metrics["image"]["accuracy"]["value"] <= 0.8


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_slide_listed_under_two_names_is_rejected(command, cohort_rows, tmp_path, output_directory):
    original = cohort_rows[0]
    duplicate_path = shutil.copy(original.path, tmp_path / "duplicate.tif")
    duplicate = CohortRow(duplicate_path, original.diagnosis, "other")
    cohort = write_cohort(tmp_path / "cohort.csv", [*cohort_rows, duplicate])
    error = run_expecting_error(command, cohort, "--out", output_directory)
    assert "the same slide, under the cases case 0 and other" in error


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--method", "moe2"], "no method 'moe2'"),
        (["--backbone", "vgg16"], "need --method cnn"),
        (["--method", "ensemble", "--backbone", "vgg16"], "two backbones"),
        (["--bags", "cores"], "no QuPath project"),
        (["--test", "x.csv", "--repeats", "2"], "no folds"),
    ],
)
def test_incompatible_options_are_rejected(
    options, expected_message, cohort_rows, tmp_path, output_directory
):
    cohort = write_cohort(tmp_path / "cohort.csv", cohort_rows)
    error = run_expecting_error("evaluate", cohort, "--out", output_directory, *options)
    assert expected_message in error


def test_class_with_two_cases_is_rejected(cohort_rows, tmp_path, output_directory):
    cohort = write_cohort(tmp_path / "cohort.csv", cohort_rows[:10])
    assert "2 usable case(s)" in run_expecting_error("evaluate", cohort, "--out", output_directory)


def test_three_cases_per_class_give_no_significant_result(cohort_rows, tmp_path, output_directory):
    cohort = write_cohort(tmp_path / "cohort.csv", cohort_rows[:12])
    result = run_command("evaluate", cohort, "--out", output_directory, *FAST_METHOD_ONE_WORKER)
    assert result.exit_code == 0, result.stderr
    report = (output_directory / "report.html").read_text("utf-8")
    for text in result.stdout.splitlines()[0], report:
        assert "No method beat the trivial baselines" in text
    for file_name in "predictions.csv", "cases.csv":
        rows = read_csv(output_directory / file_name)
        messages = {row["no_call"] for row in rows if row["method"] == "cnn resnet18"}
        assert messages == {UNPROVEN.message}
    metrics = read_method_metrics(output_directory)
    assert metrics["largest class"]["accuracy"]["value"] == 0.5
    assert metrics["cnn resnet18"]["accuracy"]["low"] < 0.7


def test_model_with_a_single_case_class_makes_no_call(cohort_rows, tmp_path):
    """The slides of that case are separable, but none can be held out."""
    rows = [
        CohortRow(row.path, row.diagnosis, "one" if row.diagnosis == FIRST_CLASS else row.path.stem)
        for row in cohort_rows
    ]
    cohort = write_cohort(tmp_path / "cohort.csv", rows)
    model = qulymph.train(cohort, tmp_path / "model", method="cnn", **FAST_KEYWORDS)
    (result,) = qulymph.annotate(cohort_rows[2].path, model=model.folder, out=tmp_path)
    assert result.summary["subtype"] is None
    assert result.summary["no_call"] == UNPROVEN.message


def test_majority_baseline_ignores_the_test_cohort_and_concurrent_files_are_kept(
    cohort_rows, tmp_path, output_directory
):
    training = write_cohort(tmp_path / "training.csv", cohort_rows[:6])
    test_rows = [row for row in cohort_rows[6:] if row.diagnosis == SECOND_CLASS]
    test = write_cohort(tmp_path / "test.csv", test_rows)
    user_file = output_directory / "notes.txt"

    def write_user_file(*_):
        output_directory.mkdir(exist_ok=True)
        user_file.write_text("user content")

    evaluation = qulymph.evaluate(
        training,
        output_directory,
        methods="cnn",
        test=test,
        progress=write_user_file,
        **FAST_KEYWORDS,
    )
    assert evaluation.metrics["methods"]["largest class"]["accuracy"]["value"] == 0
    assert user_file.read_text() == "user content"
    assert evaluation.report.exists()


def test_image_split_keeps_duplicates_in_one_fold(photographs, output_directory):
    evaluation = qulymph.evaluate(
        photographs, output_directory, methods="cnn", split="image", repeats=3, **FAST_KEYWORDS
    )
    predictions = read_csv(output_directory / "predictions.csv")
    assignments = {
        (row["file"].replace("-copy", ""), row["repeat"], row["fold"]) for row in predictions
    }
    assert len(assignments) == 16 * 3
    warnings = evaluation.metrics["notes"]
    assert "no case" in warnings[0]
    assert "3 pairs" in warnings[1]
    for text in str(evaluation), evaluation.report.read_text("utf-8"), predictions[0]["split"]:
        assert "BY IMAGE" in text


def test_fine_tuned_ensemble_scores_photographs_and_reports_no_area(
    photographs, slide, tmp_path, monkeypatch
):
    monkeypatch.setattr("qulymph.training.trainer._MIN_STEPS", 10)
    monkeypatch.setattr("qulymph.training.trainer._EPOCHS", 1)
    model = qulymph.train(
        photographs,
        tmp_path / "model",
        method="ensemble",
        backbones=["resnet18", "resnet34"],
        fine_tune=True,
    )
    member = model.load_subtype_classifier("cpu").ensemble.members[0]
    fine_tuned = member.experts[model.config.expert_names[0]].backbone
    pretrained = model.config.encoders[0].build()
    assert (fine_tuned.network.conv1.weight != pretrained.network.conv1.weight).any()

    photograph = tmp_path / "new.png"
    Image.fromarray(render_lesion(SECOND_CLASS, 99)).save(photograph)
    photograph_result, slide_result = qulymph.annotate(
        [photograph, slide], model=model.folder, out=tmp_path
    )
    summary = photograph_result.summary
    # Fine-tuning holds out a quarter of the cases, and four cases cannot be significant.
    assert summary["no_call"] == UNPROVEN.message
    assert summary["tissue_mm2"] is None
    assert not summary["regions"]
    assert max(summary["scores"], key=summary["scores"].get) == SECOND_CLASS
    expert_sum = sum(scores[SECOND_CLASS] for scores in summary["experts"].values())
    assert expert_sum == pytest.approx(summary["scores"][SECOND_CLASS], abs=1e-4)
    assert "no pixel size" in slide_result.summary["no_call"]
    assert slide_result.summary["cells"] > 1000
    assert "--mpp" in run_expecting_error("train", photographs, "--out", tmp_path / "rejected")


def test_coarse_images_train_only_methods_without_cells(photographs, slide, tmp_path):
    model_directory = tmp_path / "model"
    arguments = "train", photographs, "--mpp", 1.5, "--out", model_directory
    image_count = len(list(photographs.glob("*/*.jpg")))
    assert "nuclei need" in run_expecting_error(*arguments, line_count=image_count)
    assert run_command(*arguments, *FAST_METHOD).exit_code == 0
    image_path = next(photographs.glob("*/5.jpg"))
    (result,) = qulymph.annotate(image_path, mpp=1.5, model=model_directory, out=tmp_path)
    assert result.summary["subtype"] == image_path.parent.name
    assert "coarse" in result.summary["no_cells"]
    (slide_result,) = qulymph.annotate(slide, model=model_directory, out=tmp_path)
    assert slide_result.summary["scores"]


def test_fold_cell_classifier_excludes_the_labels_of_test_cases(
    cohort_rows, tmp_path, output_directory, monkeypatch
):
    """Cases 0 and 1 each have a unique cell class, which must vanish when that case is tested."""
    results_directory = tmp_path / "results"
    slide_paths = [row.path for row in cohort_rows[:3]]
    positions_px = np.random.default_rng(0).uniform(20, 500, (150, 2))
    for path, label in zip(slide_paths, ("Case 0", "Case 0", "Case 1"), strict=True):
        add_corrections(results_directory, path, positions_px, label)
    qulymph.retrain(slide_paths, results=results_directory)
    type_counts = {}

    def record_type_count(fold, stores, *arguments):
        is_case_tested = 0 in fold.test.slide_indices, 2 in fold.test.slide_indices
        type_counts[is_case_tested] = stores[0].load_bag(0).patches.type_counts.shape[1]
        return run_fold(fold, stores[1:], *arguments)  # Skips training the graph method.

    monkeypatch.setattr("qulymph.evaluation.cross_validation.run_fold", record_type_count)
    qulymph.evaluate(
        write_cohort(tmp_path / "cohort.csv", cohort_rows),
        output_directory,
        methods=["graph", "cnn"],
        results=results_directory,
        **FAST_KEYWORDS,
    )
    assert len(type_counts) > 1
    for is_case_tested, type_count in type_counts.items():
        assert type_count == 8 - sum(is_case_tested)
