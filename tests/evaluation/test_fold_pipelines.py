from types import SimpleNamespace

import numpy as np
import pytest
import shapely

import qulymph
from qulymph.compartments.classes import GERMINAL_CENTRE
from qulymph.errors import QulymphError
from qulymph.evaluation.fold_pipelines import _list_workspace_slides
from qulymph.storage.corrections import AreaLabel
from qulymph.storage.settings import load_corrections


def test_slide_results_are_read_from_the_workspace_of_the_corrections(slide, tmp_path):
    dataset = SimpleNamespace(samples=[SimpleNamespace(path=slide)], source=None)
    (workspace_slide,) = _list_workspace_slides(dataset, load_corrections(tmp_path))
    assert workspace_slide.results_directory.parent == tmp_path


def test_project_samples_without_an_analysed_project_are_rejected(tmp_path):
    dataset = SimpleNamespace(samples=[SimpleNamespace(path=None)], source=None)
    with pytest.raises(QulymphError, match="no analysed project image"):
        _list_workspace_slides(dataset, load_corrections(tmp_path))


def test_area_labels_of_a_test_slide_do_not_change_its_prediction(model, tmp_path):
    samples = qulymph.read_samples(model.parent / "cohort.csv")[:7]

    def predict_test_slide():
        with qulymph.build_dataset(
            samples,
            qulymph.Pipeline.load(workspace_directory=tmp_path),
            methods="morphometry",
            corrections=load_corrections(tmp_path),
            training_count=6,
        ) as dataset:
            (fold,) = qulymph.cross_validate(dataset).folds
        return dataset.slide_identities[6], fold.predictions["morphometry"][0].probabilities

    identity, expected = predict_test_slide()
    area_px = shapely.Point(800, 800).buffer(400)
    label = AreaLabel(
        slide_identity=identity,
        slide_name=samples[6].name,
        x=800,
        y=800,
        label=GERMINAL_CENTRE,
        source="area",
        area_px=area_px,
    )
    load_corrections(tmp_path).add([label])
    assert qulymph.retrain(samples[6].path, results=tmp_path).model.metadata.compartments
    np.testing.assert_allclose(predict_test_slide()[1], expected)
