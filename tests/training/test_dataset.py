"""The contents and lifetime of a `BagDataset`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from factories import add_corrections

import qulymph
from qulymph.data.synthetic.rendering import save_slide


@pytest.fixture
def table_path(pixels, tmp_path):
    """A cohort table with two slides of one case, a slide of a second case and a blank slide."""
    save_slide(tmp_path / "a.tif", pixels[280:546, 280:546])
    save_slide(tmp_path / "b.tif", pixels[560:826, 280:546])
    save_slide(tmp_path / "c.tif", pixels[420:686, 560:826])
    save_slide(tmp_path / "blank.tif", np.full((300, 300, 3), 244, np.uint8))
    path = tmp_path / "cohort.csv"
    path.write_text("file,diagnosis,case\na.tif,FL,1\nb.tif,FL,1\nc.tif,MCL,2\nblank.tif,MCL,3\n")
    return path


def test_dataset_skips_blank_slide_and_groups_by_case(table_path):
    with qulymph.build_dataset(table_path) as dataset:
        cohort = dataset.create_cohort()
        assert isinstance(cohort.load_bag(2), qulymph.Bag)
    assert dataset.classes == ["FL", "MCL"]
    assert cohort.slide_indices.tolist() == [0, 1, 2]
    assert cohort.cases[0] == cohort.cases[1] != cohort.cases[2]
    assert "blank.tif has no patch of 100 cells, and is left out." in dataset.warnings
    assert not dataset.directory.exists()


def test_interrupted_build_deletes_its_bags(table_path, home):
    def raise_after_first_slide(stage, done, total):
        if stage == "Slides" and done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        qulymph.build_dataset(qulymph.read_samples(table_path), progress=raise_after_first_slide)
    (bags_directory,) = home.rglob("bags")
    assert not list(bags_directory.iterdir())


def test_build_dataset_rejects_repeated_sample(table_path):
    samples = qulymph.read_samples(table_path)
    with pytest.raises(qulymph.QulymphError, match="are the same slide"):
        qulymph.build_dataset([*samples, samples[0]])


def test_two_spellings_of_case_form_one_group(table_path):
    first, second, third, _ = qulymph.read_samples(table_path)
    samples = [replace(first, case="P-01"), replace(second, case="p-01"), third]
    with qulymph.build_dataset(samples) as dataset:
        groups = dataset.compute_groups()
    assert groups[0] == groups[1] != groups[2]


def test_dataset_of_project_uses_its_corrections(table_path, tmp_path):
    builder_fields = {
        "builderType": "uri",
        "providerClassName": "qupath.lib.images.servers.openslide.OpenslideServerBuilder",
        "args": [],
    }
    images = [
        {
            "entryID": index,
            "imageName": name,
            "serverBuilder": builder_fields | {"uri": (tmp_path / name).as_uri()},
            "metadata": {"Diagnosis": diagnosis},
        }
        for index, (name, diagnosis) in enumerate([("a.tif", "FL"), ("c.tif", "MCL")], 1)
    ]
    project_path = tmp_path / "project.qpproj"
    project_path.write_text(json.dumps({"images": images}))
    (correction,) = add_corrections(tmp_path, tmp_path / "a.tif", [(100, 100)], "LBC")
    with qulymph.build_dataset(project_path) as dataset:
        (applied,) = dataset.corrections.list_active(dataset.slide_identities[0])
    assert applied.id == correction.id
