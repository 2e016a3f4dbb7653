"""The teacher, student and fine-tuning modes of `train-segmenter`, on synthetic images."""

import json

import numpy as np
import pytest
import shapely
from factories import (
    add_corrections,
    read_features,
    render_nuclei,
    run_command,
    run_expecting_error,
)
from PIL import Image
from pyarrow import parquet
from segmenter_factories import NUCLEUS_POSITIONS_PX, build_labelled_image

import qulymph
from qulymph.cells.segmenters.unet import UnetSegmenter
from qulymph.data.synthetic.rendering import save_slide
from qulymph.models.coarse_types import COARSE_TYPES
from qulymph.slides.padded_tile import read_padded_tile
from qulymph.slides.slide import open_slide
from qulymph.slides.tiling import Tile


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Training data with every optional part: types, an unlabelled image and a large nucleus."""
    directory = tmp_path_factory.mktemp("labelled")
    image = build_labelled_image()
    for name in ("synthetic", "slides", "unlabelled/a"):
        (directory / name).mkdir(parents=True)
    Image.fromarray(image.rgb).save(directory / "synthetic/a.jpg")
    Image.fromarray(image.labels).save(directory / "synthetic/a.labels.png")
    type_rows = "".join(f"{label},spindle\n" for label in image.bounding_boxes)
    (directory / "synthetic/a.types.csv").write_text(f"id,type\n{type_rows}")
    (directory / "index.csv").write_text(
        "dataset,name,split,um_per_px,licence\nsynthetic,a,train,0.25,\n"
    )
    Image.fromarray(image.rgb[::2, ::2]).save(directory / "unlabelled/a/a.jpg")
    (directory / "unlabelled/types.csv").write_text("file,type\na/a.jpg,epithelial\n")
    save_slide(directory / "slides/a.tif", render_nuclei((256, 256), [(100, 100)], radius_um=8))
    polygon = shapely.Point(100, 100).buffer(16)
    (directory / "marks.csv").write_text(
        "field,slide,split,left,top,type,kind,outline\n"
        f'f,a,train,0,0,lymphoid,nucleus,"{polygon}"\n'
    )
    return directory


@pytest.fixture(scope="module")
def student_weights(data_directory, tmp_path_factory):
    output_file = tmp_path_factory.mktemp("student") / "student.safetensors"
    return qulymph.train_segmenter(data_directory, output_file, size="xs", steps=120)


@pytest.mark.xdist_group("student")
def test_student_detects_and_classifies_its_training_nuclei(student_weights, data_directory):
    segmenter = UnetSegmenter(student_weights)
    with open_slide(data_directory / "synthetic/a.jpg", 0.25) as slide:
        cells = segmenter.segment_tile(read_padded_tile(slide, Tile(0, 0, 160, 160)))
        # This tile's origin is not a multiple of the network's stride.
        unaligned_cells = segmenter.segment_tile(read_padded_tile(slide, Tile(72, 72, 160, 160)))
    assert len(cells) == len(NUCLEUS_POSITIONS_PX)
    errors_px = np.abs(cells.centres_um[:, None] / 0.25 - NUCLEUS_POSITIONS_PX).max(2).min(1)
    assert errors_px.max() < 3
    expected_centres_um = cells.centres_um[(cells.centres_um > 36).all(1)]
    assert unaligned_cells.centres_um == pytest.approx(expected_centres_um, abs=0.3)
    coarse_types = segmenter.get_coarse_probabilities(cells).argmax(1)
    assert (coarse_types == COARSE_TYPES.index("spindle")).all()


@pytest.mark.xdist_group("student")
def test_export_with_a_student_includes_coarse_types(student_weights, data_directory, tmp_path):
    image_path = data_directory / "synthetic/a.jpg"
    qulymph.annotate(image_path, mpp=0.25, weights=student_weights, out=tmp_path)
    add_corrections(tmp_path, image_path, NUCLEUS_POSITIONS_PX[:5], "LBC")
    qulymph.retrain(image_path, results=tmp_path, weights=student_weights)
    qulymph.export(image_path, tmp_path / "tables", results=tmp_path)
    cells = parquet.read_table(tmp_path / "tables/cells.parquet").to_pandas()
    assert set(cells.coarse_type) == {"spindle"}
    assert cells.corrected.sum() == 5


def test_teacher_is_distilled_and_is_not_interchangeable_with_a_student(data_directory, tmp_path):
    teacher = qulymph.train_segmenter(data_directory, tmp_path / "t", stage="teacher", steps=1)
    progress_events = []
    student = qulymph.train_segmenter(
        data_directory,
        tmp_path / "s",
        teacher=teacher,
        size="xs",
        steps=2,
        progress=lambda *event: progress_events.append(event),
    )
    # The labelled, annotated and unlabelled images, and the last again with pasted nuclei.
    assert ("Labelling with the teacher", 4, 4) in progress_events
    assert UnetSegmenter(student).settings.architecture == "xs"
    options = "--out", tmp_path / "x", "--teacher", student
    assert "holds no teacher" in run_expecting_error("train-segmenter", data_directory, *options)
    error = run_expecting_error("annotate", data_directory / "slides", "--weights", teacher)
    assert "holds no weights" in error


def test_interrupted_training_resumes_from_its_checkpoint(data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("qulymph.training.segmenter.trainer._CHECKPOINT_SECONDS", 0)
    steps = []

    def record_step(stage, done, total):
        steps.append(done)
        if steps == [1, 2]:
            raise KeyboardInterrupt

    options = {"size": "xs", "steps": 3, "progress": record_step}
    with pytest.raises(KeyboardInterrupt):
        qulymph.train_segmenter(data_directory, tmp_path / "s", **options)
    qulymph.train_segmenter(data_directory, tmp_path / "s", **options)
    assert steps == [1, 2, 3]


def test_fine_tuning_on_dilated_polygons_increases_the_detected_areas(tmp_path):
    """The training polygons include a rim of cytoplasm."""
    positions_px = np.mgrid[30:400:56, 30:400:56].reshape(2, -1).T
    image_path = tmp_path / "data" / "a.png"
    image_path.parent.mkdir()
    Image.fromarray(render_nuclei((400, 400), positions_px, 0.25)).save(image_path)
    polygons = [shapely.box(0, 0, 400, 400), *shapely.buffer(shapely.points(positions_px), 19)]
    features = [{"geometry": polygon.__geo_interface__, "properties": {}} for polygon in polygons]
    image_path.with_suffix(".geojson").write_text(json.dumps(features))
    weights = tmp_path / "fine-tuned.safetensors"
    options = "--out", weights, "--fine-tune", "--steps", 60, "--mpp", 0.25
    assert run_command("train-segmenter", image_path.parent, *options).exit_code == 0

    def measure_areas(weights):
        (result,) = qulymph.annotate(image_path, mpp=0.25, out=tmp_path / "out", weights=weights)
        cells = read_features(result.folder, "cells*")
        return [cell["properties"]["measurements"]["Area µm^2"] for cell in cells]

    original_areas = measure_areas(None)
    fine_tuned_areas = measure_areas(weights)
    assert len(fine_tuned_areas) == len(positions_px)
    assert np.mean(fine_tuned_areas) > 1.2 * np.mean(original_areas)
