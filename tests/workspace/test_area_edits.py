"""Which of the plugin's area records become corrections, and how those are stored."""

import json

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from project_files import create_builder, write_project

import qulymph
from qulymph.cells.classifier import CellClassifier
from qulymph.data.annotations import Annotation
from qulymph.storage.area_ids import compute_area_id
from qulymph.storage.area_labels import convert_area_labels
from qulymph.storage.settings import load_corrections
from qulymph.workspace.edits import record_edits, withdraw_within

FOLLICLE = shapely.Point(300, 300).buffer(100)
BACKGROUND = shapely.box(0, 0, 1000, 1000).difference(FOLLICLE)


class ProjectImage:
    """Records edits as the backend does, and reads them back from disk."""

    def __init__(self, directory, slide):
        self.directory = directory
        self.slide = slide
        self.results_directory = directory / "data/1/qulymph"

    def record_edits(self, *edits):
        store = load_corrections(self.directory)
        record_edits(store, self.slide, "a", list(edits), CellClassifier(), self.results_directory)
        return self.list_areas()

    def list_areas(self):
        return load_corrections(self.directory).list_active_areas()

    def withdraw_areas(self, selection_px):
        return withdraw_within(load_corrections(self.directory), self.slide, selection_px, False)


@pytest.fixture
def image(slide, tmp_path):
    with qulymph.open_slide(slide) as opened_slide:
        yield ProjectImage(tmp_path, opened_slide)


def build_annotation(label, area=FOLLICLE, origin="id", **fields):
    return {
        "how": "area annotation",
        "area": area.wkb_hex,
        "label": label,
        "origin": origin,
    } | fields


def build_compartment_edit(original_area, original_label, area=None, label=None):
    return {
        "how": "compartment",
        "area": area and area.wkb_hex,
        "label": label,
        "originalArea": original_area.wkb_hex,
        "originalLabel": original_label,
    }


def build_sources_report(present=(), removed=()):
    return {"how": "sources", "present": present, "removed": removed, "isFirstReport": False}


def test_only_standard_classes_are_corrections_without_a_command(image):
    names = "Tumor", "FL", "Follicular lymphoma", "Region*", "LBC", "germinal center"
    areas = image.record_edits(*(build_annotation(name, origin=name) for name in names))
    (correction,) = convert_area_labels(areas, image.slide.mpp)
    assert correction.class_name == "Germinal centre"
    assert correction.polygon_um.area == pytest.approx(FOLLICLE.area * image.slide.mpp.prod())
    assert load_corrections(image.directory).list_active() == []


def test_cell_labels_are_no_area_corrections(image):
    cell_label = {
        "how": "area",
        "x": 300,
        "y": 300,
        "label": "Mantle",
        "origin": "id",
        "asked": True,
    }
    nucleus = build_annotation("Germinal centre", shapely.Point(9, 9).buffer(8), "nucleus")
    assert image.record_edits(cell_label, build_annotation("Mantle"), nucleus) == []
    assert image.withdraw_areas(None) == 1
    assert image.record_edits(build_annotation("Mantle")) == []
    compartment_labels = [
        cell_label | {"x": x, "y": y, "label": "LBC", "origin": "compartment"}
        for x, y in FOLLICLE.buffer(-5).exterior.coords[:-1]
    ]
    relabelled = build_compartment_edit(FOLLICLE, "Germinal centre", FOLLICLE, "LBC")
    assert image.record_edits(*compartment_labels, relabelled) == []


@pytest.mark.parametrize("class_name", ["Mantle", "LBC"])
def test_class_of_a_cell_label_is_still_an_area_class(image, class_name):
    image.record_edits({"how": "area", "x": 300, "y": 300, "label": class_name})
    areas = image.record_edits(
        build_annotation("Mantle", BACKGROUND),
        build_compartment_edit(FOLLICLE, "Germinal centre", FOLLICLE, class_name),
    )
    assert [area.label for area in areas] == ["Mantle", class_name]


def test_selection_withdraws_only_the_areas_that_it_mostly_covers(image):
    disc = FOLLICLE.buffer(20)
    edits = build_annotation("Germinal centre"), build_annotation("Mantle", disc, "mantle")
    image.record_edits(*edits)
    nuclei = [
        shapely.box(x, y, x + 9, y + 9) for x in range(170, 430, 10) for y in range(170, 430, 10)
    ]
    for selection_px in nuclei[350], shapely.union_all(nuclei), shapely.box(270, 270, 330, 330):
        assert image.withdraw_areas(selection_px) == 0
    for selection_px, expected in (FOLLICLE, "Mantle"), (disc - FOLLICLE, "Germinal centre"):
        assert image.withdraw_areas(selection_px) == 1
        assert [area.label for area in image.list_areas()] == [expected]
        image.record_edits(*(edit | {"asked": True} for edit in edits))
    assert image.withdraw_areas(disc) == 2


def test_deleting_a_compartment_under_another_spelling_rejects_nothing(image):
    drawn = image.record_edits(build_annotation("Germinal center"))
    assert image.record_edits(build_compartment_edit(FOLLICLE, "Germinal centre")) == drawn


def test_taught_annotation_is_followed_until_it_is_withdrawn(image):
    (first,) = image.record_edits(build_annotation("Necrosis", asked=True))
    other = build_annotation("Necrosis", BACKGROUND, "other")
    assert image.record_edits(build_annotation("Necrosis"), other) == [first]
    assert image.record_edits(build_annotation("Necrosis", asked=True)) == [first]
    reshaped = build_annotation("Necrosis", FOLLICLE.buffer(20))
    (second,) = image.record_edits(reshaped)
    assert second.area_px.equals(FOLLICLE.buffer(20))

    assert image.record_edits(build_sources_report(removed=["id\tNecrosis"])) == []
    (restored,) = image.record_edits(reshaped, build_sources_report(present=["id\tNecrosis"]))
    assert restored.area_px.equals(second.area_px)

    assert image.withdraw_areas(shapely.box(400, 0, 1000, 1000)) == 0
    assert image.withdraw_areas(FOLLICLE) == 1
    assert image.record_edits(reshaped) == []
    assert len(image.record_edits(reshaped | {"asked": True})) == 1


def test_withdrawn_standard_annotation_is_not_recorded_again(image):
    image.record_edits(build_annotation("Mantle"))
    assert image.withdraw_areas(None) == 1
    assert image.record_edits(build_annotation("Mantle")) == []


def test_reshaped_follicle_gives_its_outline_and_rejects_the_removed_part(image):
    half = FOLLICLE.intersection(shapely.box(0, 0, 300, 1000))
    edit = build_compartment_edit(FOLLICLE, "Germinal centre", half, "Germinal centre")
    rejection, label = image.record_edits(edit)
    assert label.area_px.equals(half) and not label.is_rejection
    assert rejection.is_rejection and rejection.x > 300
    assert rejection.area_px.area == pytest.approx(half.area, rel=0.02)
    assert image.record_edits(edit) == [rejection, label]


def test_reshaped_background_gives_only_the_added_part(image):
    filled = shapely.box(0, 0, 1000, 900)
    (label,) = image.record_edits(
        build_compartment_edit(BACKGROUND, "Interfollicular", filled, "Interfollicular")
    )
    assert label.area_px.area == pytest.approx(FOLLICLE.area, rel=0.02)


def test_deletions_that_only_clear_the_view_are_no_corrections(image):
    assert image.record_edits(build_compartment_edit(BACKGROUND, "Interfollicular")) == []
    deletion = build_compartment_edit(FOLLICLE, "Germinal centre")
    assert image.record_edits(*[deletion] * 21) == []
    drawn = image.record_edits(build_annotation("Germinal centre", FOLLICLE.buffer(-2)))
    assert image.record_edits(deletion) == drawn
    image.withdraw_areas(None)
    assert [area.is_rejection for area in image.record_edits(deletion)] == [True]


@pytest.mark.parametrize("subdirectory", [".", "selection"])
def test_unedited_output_and_its_copies_are_no_corrections(image, subdirectory):
    area_id = compute_area_id("Mantle", BACKGROUND)
    assert image.record_edits(build_annotation("Mantle", BACKGROUND, area_id)) == []
    properties = {"classification": {"name": "Germinal centre"}}
    path = image.results_directory / subdirectory / "compartments.geojson"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"geometry": FOLLICLE.__geo_interface__, "properties": properties}))
    assert image.record_edits(build_annotation("Germinal centre")) == []
    path.unlink()
    assert image.record_edits(build_annotation("Germinal centre")) == []


def test_annotation_takes_precedence_over_a_later_one_around_it(image):
    image.record_edits(build_annotation("Germinal centre"))
    areas = image.record_edits(build_annotation("Mantle", FOLLICLE.buffer(50), "mantle"))
    corrections = convert_area_labels(areas, image.slide.mpp)
    assert [correction.class_name for correction in corrections] == ["Mantle", "Germinal centre"]


def test_areas_are_exported_merged_and_withdrawn_with_the_corrections(image, tmp_path_factory):
    (area,) = image.record_edits(build_annotation("Interfollicular", BACKGROUND))
    other = ProjectImage(tmp_path_factory.mktemp("other"), image.slide)
    (local,) = other.record_edits(build_annotation("Mantle", shapely.box(600, 600, 700, 700)))
    path = image.directory / "export.json"
    qulymph.corrections(image.directory, export=path)
    assert json.loads(path.read_bytes())["format"] == 2
    merged = qulymph.corrections(other.directory, merge=path)
    assert merged.areas == [area, local] and merged.conflicts == [(local, area)]
    assert qulymph.corrections(other.directory, withdraw=[area.id[:10]]).areas == [local]

    path.write_text(path.read_text().replace("Polygon", "LineString"))
    with pytest.raises(qulymph.QulymphError, match="cannot be read"):
        qulymph.corrections(other.directory, merge=path)


def test_areas_move_with_their_slide_to_another_frame(image):
    (area,) = image.record_edits(build_annotation("Mantle"))
    load_corrections(image.directory).move(area.slide_identity, "moved", (10, -20))
    (moved,) = image.list_areas()
    assert moved.slide_identity == "moved"
    assert moved.area_px.centroid.coords[0] == pytest.approx((310, 280))


def test_area_corrections_are_no_diagnoses(image):
    project_path = write_project(image.directory, [create_builder(image.slide.path.as_uri())])
    image.record_edits(build_annotation("Necrosis", asked=True))
    annotations = [Annotation(FOLLICLE, name) for name in ("Necrosis", "Mantle", "FL")]
    samples = qulymph.read_samples(project_path, None, "annotations", {"1": annotations})
    assert [sample.diagnosis for sample in samples] == ["FL"]


@given(st.integers(0, 2**32))
def test_area_id_survives_float32_storage_and_reordering(seed):
    rng = np.random.default_rng(seed)
    vertices = (rng.uniform(0, 130_000, 2) + rng.uniform(0, 500, (50, 2))).round(2)
    stored = np.roll(vertices[::-1], 7, axis=0).astype(np.float32)
    area_id = compute_area_id("Mantle", shapely.Polygon(vertices))
    assert compute_area_id("Mantle", shapely.Polygon(stored)) == area_id
    assert compute_area_id("Tumour", shapely.Polygon(vertices)) != area_id
    vertices[0] += 2
    assert compute_area_id("Mantle", shapely.Polygon(vertices)) != area_id
