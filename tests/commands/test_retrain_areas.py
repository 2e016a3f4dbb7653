"""Area corrections from GeoJSON are applied, learned and reverted. The slides are synthetic."""

import json
import shutil

import pytest
import shapely
from factories import (
    add_corrections,
    compute_centroids,
    parse_geometries,
    read_features,
    run_command,
    run_expecting_error,
)
from qupath_helpers import create_project
from stored_samples import extract_release_sample

import qulymph
from qulymph.cells.segmenters.unet import UnetSegmenter
from qulymph.data.synthetic.rendering import save_slide

AREA_PX = shapely.box(20, 20, 200, 200)


@pytest.fixture(scope="module")
def crop(pixels, tmp_path_factory):
    path = tmp_path_factory.mktemp("crop") / "crop.tif"
    save_slide(path, pixels[300:840, 300:840])
    return path


def write_areas(path, class_name, area_px=AREA_PX, other_features=()):
    properties = {"classification": {"name": class_name}}
    feature = {"type": "Feature", "geometry": area_px.__geo_interface__, "properties": properties}
    path.write_text(json.dumps({"features": [*other_features, feature]}))
    return path


def read_class_area(result, class_name):
    features = read_features(result.folder, "compartments.geojson")
    return shapely.union_all(
        parse_geometries(
            [
                item
                for item in features
                if item["properties"]["classification"]["name"] == class_name
            ]
        )
    )


def fail_on_call(*_):
    pytest.fail("An area correction must not repeat this step.")


def test_areas_are_applied_learned_reverted_and_unlearned(crop, tmp_path, monkeypatch):
    slides = [crop, tmp_path / "other.tif"]
    with qulymph.open_slide(crop) as slide:
        save_slide(slides[1], slide.read_region(0, 0, 500, 500, 0.5))
    output_directory = tmp_path / "results"
    initial, _ = qulymph.annotate(slides, out=output_directory)
    monkeypatch.setattr(UnetSegmenter, "predict_maps", fail_on_call)
    unedited_features = read_features(initial.folder, "compartments.geojson")
    path = write_areas(tmp_path / "areas.geojson", "Tumour", other_features=unedited_features)
    arguments = "corrections", output_directory, "--areas", path, "--slide", crop
    assert "1 of them newly imported" in run_command(*arguments).stdout
    (area,) = qulymph.corrections(output_directory, areas=path, slide=crop).areas

    corrected, other = qulymph.annotate(slides, out=output_directory)
    assert read_class_area(corrected, "Tumour").intersection(AREA_PX).area > 0.8 * AREA_PX.area
    assert other.skipped

    retraining = qulymph.retrain(slides, results=output_directory)
    assert retraining.scores is None and "from 1 area" in str(retraining.model)
    learned_area = read_class_area(retraining.results[1], "Tumour")
    assert learned_area.intersection(AREA_PX).area > 0.5 * AREA_PX.area
    assert retraining.results[0].summary["cell_types"] == initial.summary["cell_types"]

    corrected, other = qulymph.retrain(slides, results=output_directory, back=True).results
    assert read_class_area(other, "Tumour").is_empty
    assert not read_class_area(corrected, "Tumour").is_empty

    qulymph.corrections(output_directory, withdraw=area.id)
    retraining = qulymph.retrain(slides, results=output_directory, model=retraining.model.folder)
    assert all(read_class_area(result, "Tumour").is_empty for result in retraining.results)


def test_another_workspace_keeps_the_inherited_compartments(crop, tmp_path):
    models = []
    for name, area_px in ("Tumour", AREA_PX), ("Necrosis", shapely.box(330, 330, 520, 520)):
        (tmp_path / name).mkdir()
        path = write_areas(tmp_path / "areas.geojson", name, area_px)
        (area,) = qulymph.corrections(tmp_path / name, areas=path, slide=crop).areas
        base_model = models[0].folder if models else None
        models.append(qulymph.retrain(crop, results=tmp_path / name, model=base_model).model)
    first, second = (model.load_compartments().model for model in models)
    assert [name for name, _ in second.classes[-2:]] == ["Tumour", "Necrosis"]
    qulymph.corrections(tmp_path / "Necrosis", withdraw=area.id)
    model = qulymph.retrain(crop, results=tmp_path / "Necrosis").model
    assert model.load_compartments().model.key == first.key


def test_area_retraining_refits_no_other_classifier(tmp_path, monkeypatch):
    slide, results_directory, _ = extract_release_sample("0.5.0", tmp_path)
    (expected,) = qulymph.retrain(slide, results=results_directory).results
    monkeypatch.setattr("qulymph.commands.staged_models.update_cell_classifier", fail_on_call)
    monkeypatch.setattr("qulymph.storage.models.Model.load_subtype_classifier", fail_on_call)
    path = write_areas(tmp_path / "areas.geojson", "Tumour")
    qulymph.corrections(results_directory, areas=path, slide=slide)
    (result,) = qulymph.retrain(slide, results=results_directory).results
    assert result.summary["architecture"]["taught"]
    for key in "scores", "cell_types":
        assert result.summary[key] == expected.summary[key]


def test_edited_file_is_imported_again_after_the_compartments_change(crop, tmp_path):
    (result,) = qulymph.annotate(crop, out=tmp_path)
    features = read_features(result.folder, "compartments.geojson")
    feature = max(features, key=lambda item: parse_geometries([item])[0].area)
    (original_px,) = parse_geometries([feature])
    feature["geometry"] = original_px.difference(AREA_PX).__geo_interface__
    path = tmp_path / "edited.geojson"
    path.write_text(json.dumps({"features": features}))
    expected = qulymph.corrections(tmp_path, areas=path, slide=crop).areas

    tumour_path = write_areas(
        tmp_path / "tumour.geojson", "Tumour", shapely.box(250, 250, 450, 450)
    )
    tumour = qulymph.corrections(tmp_path, areas=tumour_path, slide=crop).areas[-1]
    (result,) = qulymph.annotate(crop, out=tmp_path)
    current_ids = {item["id"] for item in read_features(result.folder, "compartments.geojson")}
    assert feature["id"] not in current_ids
    qulymph.corrections(tmp_path, withdraw=tumour.id)
    assert qulymph.corrections(tmp_path, areas=path, slide=crop).areas == expected


def test_invalid_area_import_stores_nothing(crop, tmp_path):
    (result,) = qulymph.annotate(crop, out=tmp_path)
    arguments = "corrections", tmp_path, "--slide", crop, "--areas"
    unedited_path = shutil.copy(result.folder / "compartments.geojson", tmp_path)
    assert "no classified area" in run_expecting_error(*arguments, unedited_path)
    path = write_areas(tmp_path / "areas.geojson", "Tumour", shapely.box(900, 0, 999, 99))
    assert "outside the 540 x 540 pixels" in run_expecting_error(*arguments, path)
    assert "give both" in run_expecting_error("corrections", tmp_path, "--areas", path)
    assert qulymph.corrections(tmp_path).areas == []


def test_requested_region_types_are_validated_and_kept_by_retraining(crop, tmp_path):
    arguments = "annotate", crop, "--out", tmp_path, "--regions-for"
    assert "Cleaved (by shape)" in run_expecting_error(*arguments, "Unknown")
    (result,) = qulymph.annotate(crop, out=tmp_path)
    add_corrections(
        tmp_path, crop, compute_centroids(read_features(result.folder, "cells*"))[:1], "CC"
    )
    qulymph.annotate(crop, out=tmp_path)
    (result,) = qulymph.annotate(crop, out=tmp_path, regions_for=["cleaved", "cc"])
    assert not result.skipped
    qulymph.corrections(tmp_path, areas=write_areas(tmp_path / "a.json", "Tumour"), slide=crop)
    (result,) = qulymph.retrain(crop, results=tmp_path).results
    assert result.summary["made_by"]["settings"]["region_types"] == ["Cleaved (by shape)", "CC"]


@pytest.mark.qupath
def test_project_batch_keeps_the_region_types_of_an_image(crop, tmp_path):
    project_path = create_project(tmp_path / "project", [crop])
    qulymph.annotate(project_path, regions_for=["cleaved"])
    (result,) = qulymph.annotate(project_path)
    assert result.summary["made_by"]["settings"]["region_types"] == ["Cleaved (by shape)"]
