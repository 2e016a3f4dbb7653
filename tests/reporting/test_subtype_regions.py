from dataclasses import replace

import geojson
import numpy as np
import pytest
import shapely
from factories import compute_centroids, parse_geometries, read_features

import qulymph
from qulymph.data.synthetic.layout import SYNTHETIC_CLASSES
from qulymph.reporting.evidence import CompartmentEvidence
from qulymph.reporting.explanation import TRAINING_SLIDE_NOTE
from qulymph.reporting.heatmap import FULL_SCALE_SCORE
from qulymph.reporting.tables import write_slide_table


def test_regions_are_described_by_their_cells_and_compared_with_user_regions(demo, model, tmp_path):
    area = shapely.Point(900, 1100).buffer(333)
    class_name = SYNTHETIC_CLASSES[1].upper()
    regions_path = tmp_path / "user.geojson"
    annotation = geojson.Feature(None, area, {"classification": {"name": class_name}})
    regions_path.write_text(geojson.dumps(annotation))
    (result,) = qulymph.annotate(
        model.parent / "held-out.tif", model=model, regions=regions_path, out=tmp_path
    )

    centroids = compute_centroids(read_features(demo.folder, "cells*"))
    cell_count = sum(result.summary["own_regions"][class_name]["cell_types"].values())
    assert cell_count == pytest.approx(shapely.contains_xy(area, centroids).sum(), abs=3)
    type_count = len(result.summary["cell_types"])
    marker_count = type_count * (1 + type_count)  # For each type, its share and its neighbours.
    assert result.report.read_text("utf-8").count('class="yours" title') == marker_count

    description = result.summary["regions"][0]["sentence"]
    top_region = parse_geometries(read_features(result.folder, "regions*"))[0]
    expected_count = shapely.contains_xy(top_region, centroids).sum()
    assert int(description.split()[2].replace(",", "")) == pytest.approx(expected_count, abs=5)
    assert "are Cleaved" in description
    assert "training slides, that type's median share is" in description


def test_every_evidence_region_is_compared_with_the_slide_and_the_training_cohort(demo):
    cells = read_features(demo.folder, "cells*")
    type_names = np.array([cell["properties"]["classification"]["name"] for cell in cells])
    centroids = compute_centroids(cells)
    polygons = parse_geometries(read_features(demo.folder, "regions*"))
    model_record = demo.summary["made_by"]["model"]
    evidence_regions = [
        (region, polygon)
        for region, polygon in zip(demo.summary["regions"], polygons, strict=True)
        if region["class"].startswith("Evidence for ")
    ]
    assert evidence_regions
    for region, polygon in evidence_regions:
        profile = model_record["typical"][region["class"].removeprefix("Evidence for ")]
        medians = dict(zip(model_record["cell_types"], profile["frequencies"], strict=True))
        is_inside = shapely.contains_xy(polygon, centroids)
        assert set(region["shares"]) >= set(type_names)
        for name, shares in region["shares"].items():
            is_type = type_names == name
            expected = is_type[is_inside].mean(), is_type.mean(), medians[name]
            assert list(shares.values()) == pytest.approx(expected, abs=0.01)
    assert demo.report.read_text("utf-8").count('class="shares"') == len(evidence_regions)


def test_region_is_labelled_with_the_class_that_has_the_highest_attention_in_it(demo):
    tiles = read_features(demo.folder, "heatmap*")
    classes = list(demo.summary["scores"])
    measurements = [tile["properties"]["measurements"] for tile in tiles]
    attention = np.array([[row[f"Attention: {name}"] for name in classes] for row in measurements])
    regions = [
        region
        for region in read_features(demo.folder, "regions*")
        if "Attention" in region["properties"]["measurements"]
    ]
    assert regions
    for region, polygon in zip(regions, parse_geometries(regions), strict=True):
        is_inside = shapely.contains_xy(polygon, compute_centroids(tiles))
        top_class = classes[attention[is_inside].sum(0).argmax()]
        assert region["properties"]["classification"]["name"] == f"Evidence for {top_class}"


def test_attention_has_a_fixed_scale_and_unscored_patches_are_marked(demo):
    rows = [tile["properties"]["measurements"] for tile in read_features(demo.folder, "heatmap*")]
    scored_count = sum(row["Scored"] for row in rows)
    assert 0 < scored_count < len(rows)
    for name in demo.summary["scores"]:
        layer = f"Attention: {name}"
        assert all(bool(row[layer]) == bool(row["Scored"]) for row in rows)
        limit = FULL_SCALE_SCORE / scored_count
        assert demo.summary["heatmap_ranges"][layer] == pytest.approx([-limit, limit])


def test_evidence_for_the_follicular_class_lies_inside_follicles(demo):
    evidence = demo.summary["evidence_by_compartment"]
    subtype = demo.summary["subtype"]
    assert evidence["sentence"].startswith(
        f"Most of the evidence for {subtype} lies inside follicles"
    )
    assert evidence["sentence"] in demo.report.read_text("utf-8")
    attention_sum = sum(row["attention"] for row in evidence["compartments"].values())
    assert attention_sum == pytest.approx(demo.summary["scores"][subtype], abs=0.05)


@pytest.mark.parametrize(
    ("attention", "area_fractions", "expected"),
    [
        ([7, 1, 2], [0.2, 0.1, 0.7], "lies inside follicles: 80% of it, in 30% of the scored area"),
        ([7, 1, 2], [0.7, 0.1, 0.2], "roughly in proportion to their areas"),
        ([3, 1, 6], [0.05, 0.05, 0.9], "is densest inside follicles: 40% of it, in 10%"),
        ([-5, -1, 9], [0.5, 0.1, 0.4], "lies in the compartment Interfollicular: 100% of it"),
    ],
)
def test_compartment_is_named_only_if_its_evidence_exceeds_its_area(
    attention, area_fractions, expected
):
    names = ["Germinal centre", "Mantle", "Interfollicular"]
    evidence = CompartmentEvidence("FL", names, np.array(attention), np.array(area_fractions))
    assert expected in evidence.describe()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("Mantle zone", "inside follicles"), ("Mantle cell lymphoma", "in the compartment Mantle")],
)
def test_any_mantle_class_counts_as_follicular(name, expected):
    names = [name, "Interfollicular"]
    evidence = CompartmentEvidence("FL", names, np.array([9, 1]), np.array([0.2, 0.8]))
    assert expected in evidence.describe()


def test_training_slide_is_named_wherever_its_result_appears(demo, model, tmp_path):
    (result,) = qulymph.annotate(model.parent / "slides/case-01.tif", model=model, out=tmp_path)
    assert result.summary["model_notes"] == [TRAINING_SLIDE_NOTE]
    assert TRAINING_SLIDE_NOTE in result.note
    write_slide_table(tmp_path / "results.csv", [result])
    for path in result.report, tmp_path / "results.csv":
        assert TRAINING_SLIDE_NOTE in path.read_text("utf-8")
    assert demo.summary["model_notes"] == []
    (case,) = qulymph.case_results([replace(result, case="A"), replace(demo, case="A")])
    assert case.model_notes == f"case-01.tif: {TRAINING_SLIDE_NOTE}"
    (skipped,) = qulymph.annotate(model.parent / "slides/case-01.tif", model=model, out=tmp_path)
    assert skipped.skipped and TRAINING_SLIDE_NOTE in skipped.note
