"""Storing, applying and merging corrections."""

import json

import numpy as np
import pytest
import shapely
from correction_helpers import SEAM_NUCLEI_PX, read_classified_cells, write_seam_slide
from factories import add_corrections, run_command, run_expecting_error
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree
from stored_samples import extract_release_sample

import qulymph
from qulymph.storage.corrections import CorrectionStore
from qulymph.storage.settings import load_corrections


@pytest.fixture(scope="module")
def seam_slide(tmp_path_factory):
    return write_seam_slide(tmp_path_factory.mktemp("seam") / "seam.tif")


def build_circle(x, y, radius, quadrant_segments=16):
    circle = shapely.Point(x, y).buffer(radius, quad_segs=quadrant_segments)
    return shapely.get_coordinates(circle)[:-1].tolist()


@given(
    position=st.sampled_from(SEAM_NUCLEI_PX),
    shift_px=st.floats(-5, 5),
    labels=st.permutations("ABC"),
)
def test_latest_active_label_applies_to_one_cell_across_a_seam(
    seam_slide, tmp_path_factory, position, shift_px, labels
):
    output_directory = tmp_path_factory.mktemp("out")
    x, y = position
    polygon = build_circle(x, y, 7, 3)
    corrections = []
    for step, label in enumerate(labels, -1):
        positions = [(x + shift_px * step, y)]
        corrections += add_corrections(
            output_directory, seam_slide, positions, label, "point", polygon
        )
    load_corrections(output_directory).withdraw([corrections[2].id])
    (result,) = qulymph.annotate(seam_slide, out=output_directory)
    centroids, class_names = read_classified_cells(result)
    assert len(centroids) == 4
    assert [name for name in class_names if name in "ABC"] == [labels[1]]
    assert centroids[class_names == labels[1]][0] == pytest.approx(position, abs=1)


def test_corrections_delete_replace_and_add_nuclei(seam_slide, tmp_path):
    add_corrections(tmp_path, seam_slide, [(500, 100)], None, "deleted")
    add_corrections(
        tmp_path, seam_slide, [(1063, 100)], "Drawn", "drawn", build_circle(1063, 100, 12)
    )
    add_corrections(
        tmp_path, seam_slide, [(200, 50)], "Missed", "relabelled", build_circle(200, 50, 6)
    )
    (result,) = qulymph.annotate(seam_slide, out=tmp_path, mpp=0.48)
    centroids, class_names = read_classified_cells(result)
    assert len(centroids) == result.summary["cells"] == 4
    distance_to_deleted, _ = KDTree(centroids).query((500, 100))
    assert distance_to_deleted > 99
    for name, position in ("Drawn", (1063, 100)), ("Missed", (200, 50)):
        assert centroids[class_names == name] == pytest.approx(np.array([position]), abs=0.1)


def test_merge_lists_conflicts_and_applies_the_later_label(seam_slide, tmp_path):
    local_directory = tmp_path / "local"
    other_directory = tmp_path / "other"
    export_file = tmp_path / "other.json"
    add_corrections(local_directory, seam_slide, [(500, 100), (1064, 40)], "CC")
    add_corrections(other_directory, seam_slide, [(505, 103)], "RM")
    add_corrections(other_directory, seam_slide, [(1064, 40)], "CC")
    assert run_command("corrections", other_directory, "--export", export_file).exit_code == 0

    first_merge = run_command("corrections", local_directory, "--merge", export_file)
    assert first_merge.exit_code == 0
    assert first_merge.stdout.count("Conflict") == 1
    assert "RM (point" in first_merge.stdout.split("wins over")[0]
    second_merge = run_command("corrections", local_directory, "--merge", other_directory)
    assert (second_merge.exit_code, second_merge.stdout) == (0, "4 corrections.\n")

    counts = qulymph.annotate(seam_slide, out=local_directory)[0].summary["cell_types"]
    assert (counts["RM"], counts["CC"]) == (1, 1)
    error = run_expecting_error("corrections", local_directory, "--export", export_file)
    assert "already exists" in error


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("[", "cannot be read"),
        ("[]", "cannot be read"),
        (json.dumps({"format": 1, "corrections": [{"x": 1}], "withdrawn": {}}), "cannot be read"),
        (json.dumps({"format": 99}), "newer"),
    ],
)
def test_annotate_names_a_damaged_corrections_file(seam_slide, tmp_path, content, expected_message):
    add_corrections(tmp_path, seam_slide, [(500, 100)], "CC")
    (tmp_path / "qulymph/corrections/bad.json").write_text(content)
    error = run_expecting_error("annotate", seam_slide, "--out", tmp_path)
    assert "bad.json" in error
    assert expected_message in error


def test_exporting_a_stored_file_reproduces_its_content(tmp_path):
    results_directory = extract_release_sample("0.5.0", tmp_path).results_directory
    files = list(results_directory.glob("qulymph/corrections/*.json"))
    assert files
    for file in files:
        CorrectionStore(file).export(tmp_path / "export.json")
        expected = json.loads(file.read_bytes())
        # Files from before 0.5 lack these two keys.
        expected.setdefault("fingerprints", {})
        expected.setdefault("aliases", [])
        expected["areas"] = []
        actual = json.loads((tmp_path / "export.json").read_bytes())
        assert json.dumps(actual) == json.dumps(expected)
