"""Imported features through the commands: paired with slides, and as a cohort's files."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from factories import read_features, run_command, run_expecting_error
from feature_files import build_grid_coords, write_clam_file, write_trident_file
from qupath_helpers import create_project, run_in_image, run_script

import qulymph
from qulymph.data.synthetic.rendering import SYNTHETIC_MPP
from qulymph.features.bag import IMAGE_EMBEDDING
from qulymph.features.imported.files import read_feature_file
from qulymph.features.imported.spec import FeatureSpec
from qulymph.pipeline.provenance import is_summary_current
from qulymph.slides.tiling import PATCH_PX
from qulymph.storage.models import save_model

NODE_SIZE_PX = 1120, 1120


def write_own_features(pipeline, slide_path, directory):
    """Write the built-in encoder's embeddings in TRIDENT's layout, in shuffled order."""
    with qulymph.open_slide(slide_path) as slide:
        bag = pipeline.analyse_slide(slide).extract_bag()
    order = np.random.default_rng(0).permutation(len(bag))
    write_trident_file(
        directory / f"{slide_path.stem}.h5",
        bag.embeddings[IMAGE_EMBEDDING][order],
        bag.patches.coordinates[order] * PATCH_PX,
        slide.reader.level_sizes[0],
        PATCH_PX,
        "resnet18",
    )
    return bag


@pytest.fixture(scope="module")
def feature_model(model, tmp_path_factory):
    """The demo's WEG-MoE weights, as a model that needs its encoder's features as files."""
    pipeline = qulymph.Pipeline.load(model)
    classifier = pipeline.model.load_subtype_classifier("cpu")
    spec = FeatureSpec(classifier.config.input_widths["image"], "resnet18", patch_um=133.0)
    config = replace(classifier.config, encoders=(), imported_features=spec)
    return save_model(
        tmp_path_factory.mktemp("imported") / "model",
        pipeline.cell_models,
        pipeline.model.metadata.training,
        is_synthetic=True,
        subtype_classifier=replace(classifier, config=config),
    )


def write_node_features(directory, model, width=None, seed=0, **options):
    """Write random features for the fixture `slide`, on patches that are not on qulymph's grid."""
    shape = 16, width or model.config.imported_features.width
    options = {"slide_size_px": NODE_SIZE_PX, "encoder": "resnet18"} | options
    features = np.random.default_rng(seed).random(shape)
    return write_trident_file(
        directory / "node.h5", features, build_grid_coords(4, 256, 50), **options
    )


def test_own_features_give_the_built_in_prediction(model, feature_model, slide, tmp_path):
    built_in = qulymph.Pipeline.load(model)
    expected = built_in.predict_subtype(write_own_features(built_in, slide, tmp_path))
    pipeline = qulymph.Pipeline.load(feature_model.folder, features=tmp_path)
    with qulymph.open_slide(slide) as opened_slide:
        prediction = pipeline.predict_subtype(pipeline.analyse_slide(opened_slide).extract_bag())
    assert (prediction.coordinates == expected.coordinates).all()
    assert np.allclose(prediction.attention, expected.attention, atol=1e-5)
    assert np.allclose(prediction.gate_weights, expected.gate_weights, atol=1e-5)
    assert prediction.no_call == expected.no_call


def test_annotate_maps_attention_and_tracks_the_feature_file(feature_model, slide, tmp_path):
    feature_directory = write_node_features(tmp_path / "trident", feature_model).parent
    options = {"model": feature_model.folder, "out": tmp_path / "results"}
    (result,) = qulymph.annotate(slide, features=feature_directory, **options)
    squares = read_features(result.folder, "heatmap.geojson")
    for name, score in result.summary["scores"].items():
        values = [square["properties"]["measurements"][f"Attention: {name}"] for square in squares]
        assert sum(values) == pytest.approx(score, abs=0.01)

    (repeated,) = qulymph.annotate(slide, **options)  # With the recorded directory.
    assert repeated.skipped
    pipeline = qulymph.Pipeline.load(feature_model.folder, workspace_directory=options["out"])
    assert is_summary_current(result.summary, slide, pipeline, None)
    write_node_features(feature_directory, feature_model, seed=1)
    assert not is_summary_current(result.summary, slide, pipeline, None)
    (updated,) = qulymph.annotate(slide, **options)
    assert updated.summary["scores"] != result.summary["scores"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 7}, "has another width: it holds 7 resnet18 features"),
        ({"encoder": "uni_v1"}, "has another encoder"),
        ({"patch_px": 512}, "has another patch size"),
        ({"slide_size_px": (2240, 2240)}, "was computed from a slide of 2,240 x 2,240 px"),
    ],
)
def test_model_refuses_other_features(feature_model, slide, tmp_path, options, message):
    write_node_features(tmp_path, feature_model, **options)
    arguments = "--model", feature_model.folder, "--features", tmp_path, "--out", tmp_path / "out"
    assert message in run_expecting_error("annotate", slide, *arguments)
    assert not (tmp_path / "out" / "qulymph" / "features.json").exists()


def test_missing_features_and_coordinates_are_named(model, feature_model, slide, tmp_path):
    command = "annotate", slide, "--out", tmp_path / "out", "--model", feature_model.folder
    assert "needs imported features" in run_expecting_error(*command)
    assert "has no features of node.tif" in run_expecting_error(*command, "--features", tmp_path)
    np.save(tmp_path / "node.npy", np.ones((4, 8)))
    assert "has no patch coordinates" in run_expecting_error(*command, "--features", tmp_path)
    error = run_expecting_error(*command[:-1], model, "--features", tmp_path)
    assert "needs a model that was trained on imported features" in error
    error = run_expecting_error("predict", tmp_path / "node.npy", "--model", feature_model.folder)
    assert "trained on a cohort of feature files" in error


@pytest.mark.qupath
def test_slides_with_one_file_name_do_not_share_features(feature_model, slide, tmp_path):
    (tmp_path / "other").mkdir()
    other_slide = slide.copy_into(tmp_path / "other")
    project = create_project(tmp_path / "project", [slide, other_slide])
    feature_directory = write_node_features(tmp_path / "trident", feature_model).parent
    with pytest.raises(qulymph.SlidesFailed) as failure:
        qulymph.annotate(project, model=feature_model.folder, features=feature_directory)
    for result in failure.value.results:
        assert "would share the features node.h5" in str(result.error)


def test_export_takes_a_feature_directory(feature_model, slide, tmp_path):
    feature_path = write_node_features(tmp_path / "trident", feature_model)
    options = "--model", feature_model.folder, "--out", tmp_path / "out", "--results", tmp_path
    assert "with --features" in run_expecting_error("export", slide, *options)
    assert "is a feature file" in run_expecting_error("export", feature_path, *options)
    assert run_command("export", slide, *options, "--features", feature_path.parent).exit_code == 0
    table = pd.read_parquet(tmp_path / "out" / "embeddings.parquet")
    origins_px = table[["left_um", "top_um"]].to_numpy() / SYNTHETIC_MPP
    file = read_feature_file(feature_path)
    row_indices = ((origins_px - 50) / 256).round().astype(int) @ (1, 4)
    np.testing.assert_array_equal(np.stack(table["embedding"]), file.embeddings[row_indices])


@pytest.mark.qupath
def test_qupath_finds_the_features_of_a_rotated_image(scripts, feature_model, slide, tmp_path):
    project = create_project(tmp_path / "project", [slide], rotation="90")
    write_node_features(project.parent / "features", feature_model)
    run_script(project, scripts / "analyse_image.groovy", feature_model.folder)
    summary = json.loads((project.parent / "data/1/qulymph/summary.json").read_bytes())
    for name, score in summary["scores"].items():
        code = f"hierarchy.tileObjects.sum {{ it.measurements['Attention: {name}'] ?: 0 }}"
        assert run_in_image(project, code) == pytest.approx(score, abs=1e-4)
    (result,) = qulymph.annotate(project, model=feature_model.folder)
    assert result.summary["scores"] == summary["scores"]


@pytest.mark.qupath
def test_image_that_qupath_transforms_is_refused(feature_model, slide, tmp_path):
    view = """new TransformedServerBuilder(it).transform(
        java.awt.geom.AffineTransform.getRotateInstance(0.5)).build()"""
    project = create_project(tmp_path / "project", [slide], view)
    write_clam_file(tmp_path / "node.h5", np.ones((4, 8)), build_grid_coords(2))
    with pytest.raises(qulymph.SlidesFailed, match=r"QuPath crops or transforms node\.tif"):
        qulymph.annotate(project, model=feature_model.folder, features=tmp_path)


def test_paired_dataset_has_the_built_in_bags(model, tmp_path):
    pipeline = qulymph.Pipeline.load(model)
    samples = qulymph.read_samples(model.parent / "cohort.csv")[:2]
    expected_bags = [write_own_features(pipeline, sample.path, tmp_path) for sample in samples]
    with qulymph.build_dataset(samples, pipeline, features=tmp_path) as dataset:
        (store,) = dataset.stores
        width = expected_bags[0].input_widths["image"]
        assert store.configs[0].imported_features == FeatureSpec(width, "resnet18", PATCH_PX, 133)
        for index, expected in enumerate(expected_bags):
            bag = store.load_bag(index)
            np.testing.assert_equal(vars(bag.patches), vars(expected.patches))
            np.testing.assert_equal(bag.statistics.values, expected.statistics.values)
            for spec, embeddings in bag.embeddings.items():
                np.testing.assert_equal(embeddings, expected.embeddings[spec])
    shutil.copyfile(*(tmp_path / f"{sample.path.stem}.h5" for sample in samples))
    with pytest.raises(qulymph.QulymphError, match="have the same features"):
        qulymph.build_dataset(samples, pipeline, features=tmp_path)


@pytest.fixture
def file_cohort(tmp_path):
    """A table of 16 feature files of three formats. The first four features tell the class."""
    rng = np.random.default_rng(0)
    lines = ["file,diagnosis,case"]
    for index in range(16):
        features = rng.normal(0, 1, (9, 8)).astype(np.float32)
        features[:, :4] += 3 if index % 2 else -3
        path = tmp_path / f"{index}{('.h5', '.pt', '.npy')[index % 3]}"
        if path.suffix == ".h5":
            write_clam_file(path, features, build_grid_coords(3))
        elif path.suffix == ".pt":
            torch.save(torch.tensor(features), path)
        else:
            np.save(path, features)
        lines.append(f"{path.name},{'AB'[index % 2]},case {index}")
    (tmp_path / "cohort.csv").write_text("\n".join(lines))
    return tmp_path / "cohort.csv"


def test_model_trained_on_files_predicts_files_and_slides(file_cohort, slide, tmp_path):
    model = qulymph.train(file_cohort, tmp_path / "model", method="image", workers=1)
    assert "with 8 imported features per patch" in str(model)
    result = run_command("predict", file_cohort, "--model", model.folder, "--out", tmp_path / "out")
    assert result.exit_code == 0
    for name in "predictions.csv", "cases.csv":
        with (tmp_path / "out" / name).open(encoding="utf-8-sig") as file:
            assert [row["subtype"] for row in csv.DictReader(file)] == list("AB" * 8)

    np.save(tmp_path / "shifted.npy", np.load(tmp_path / "2.npy") * 40)
    (prediction,) = qulymph.predict(tmp_path / "shifted.npy", model=model.folder)
    assert "unlike the training slides" in prediction.no_call
    np.save(tmp_path / "wide.npy", np.ones((9, 12)))
    error = run_expecting_error("predict", tmp_path / "wide.npy", "--model", model.folder)
    assert "holds 12 imported features per patch, but the model needs 8" in error

    write_clam_file(tmp_path / "node.h5", np.load(tmp_path / "5.npy"), build_grid_coords(3))
    pipeline = qulymph.Pipeline.load(model.folder, features=tmp_path)
    with qulymph.open_slide(slide) as opened_slide:
        prediction, no_call = pipeline.predict_slide(pipeline.analyse_slide(opened_slide))
    assert (prediction.scores.argmax(), no_call) == (1, None)


def test_evaluate_tests_on_feature_files(file_cohort, tmp_path):
    header, *lines = file_cohort.read_text().splitlines()
    file_cohort.write_text("\n".join([header, *lines[:12]]))
    mislabelled_line = lines[-1].replace(",B,", ",A,")
    (tmp_path / "test.csv").write_text("\n".join([header, *lines[12:-1], mislabelled_line]))
    options = {"methods": "image", "test": tmp_path / "test.csv", "workers": 1}
    qulymph.evaluate(file_cohort, tmp_path / "out", **options)
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_bytes())
    assert metrics["methods"]["image"]["accuracy"]["value"] == 0.75
    assert metrics["encoders"] == ["8 imported features per patch"]
    assert "colour only" not in metrics["methods"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "The method weg-moe needs cells, but 0.h5 is a feature file"),
        (("--method", "cnn"), "The method cnn computes its own features"),
        (("--method", "image", "--encoder", "resnet50"), "leave out --encoder"),
        (("--method", "image", "--features", "."), "0.h5 is a feature file itself"),
    ],
)
def test_invalid_options_for_feature_files_are_named(file_cohort, tmp_path, arguments, message):
    assert message in run_expecting_error("train", file_cohort, "--out", tmp_path / "m", *arguments)


def test_inconsistent_cohort_names_the_file(file_cohort, slide, tmp_path):
    command = "train", file_cohort, "--out", tmp_path / "model", "--method", "image"
    write_clam_file(tmp_path / "0.h5", np.ones((9, 12)), build_grid_coords(3))
    assert "0.h5 has another width" in run_expecting_error(*command)
    write_clam_file(tmp_path / "0.h5", np.load(tmp_path / "2.npy"), build_grid_coords(3))
    assert "0.h5 and 2.npy have the same features" in run_expecting_error(*command)
    file_cohort.write_text(f"{file_cohort.read_text()}\n{slide},A,case 20")
    assert "node.tif is a slide" in run_expecting_error(*command)
    assert "qulymph predict" in run_expecting_error("annotate", tmp_path / "0.h5")
