import csv
from dataclasses import asdict

import numpy as np
import pytest
from factories import run_command
from subtyping_factories import render_synthetic_slide

from qulymph.data.synthetic.layout import SYNTHETIC_CLASSES
from qulymph.data.synthetic.rendering import save_slide
from qulymph.subtyping.no_call import TOO_CLOSE
from qulymph.subtyping.prediction import SlidePrediction


@pytest.mark.parametrize(("gate_weights", "no_call"), [(None, None), (np.ones(1), TOO_CLOSE)])
def test_prediction_is_restored_from_its_arrays(gate_weights, no_call):
    expert_scores = {"graph": np.array([1.0, -1.0])}
    expected = SlidePrediction(
        ["a", "b"], np.zeros((1, 2), int), np.ones((1, 2)), gate_weights, expert_scores, no_call
    )
    actual = SlidePrediction.from_arrays(expected.to_arrays(), ["a", "b"], ["graph"])
    np.testing.assert_equal(asdict(actual), asdict(expected))


def test_annotate_gives_one_result_per_case_and_reports_slides_that_disagree(model, tmp_path):
    for index, class_index in enumerate([1, 2, 2, 2]):
        rgb = render_synthetic_slide(SYNTHETIC_CLASSES[class_index], seed=5 + index)
        save_slide(tmp_path / f"{index}.tif", rgb)
    (tmp_path / "new.csv").write_text("file,case\n0.tif,=A\n1.tif,=a\n2.tif,B\n3.tif,B")
    result = run_command("annotate", tmp_path / "new.csv", "--model", model, "--out", tmp_path)
    assert result.exit_code == 0, result.stderr
    with (tmp_path / "cases.csv").open(encoding="utf-8-sig") as table:
        discordant, concordant = csv.DictReader(table)
    assert discordant["case"] == "'=A"
    assert discordant["disagreement"] in result.stdout
    assert "disagree" in result.stdout
    assert concordant["subtype"] == SYNTHETIC_CLASSES[2]
    assert concordant["slides"] == "2"
    assert concordant["disagreement"] == ""
