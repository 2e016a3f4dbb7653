"""Reading result summaries."""

import pytest
from stored_samples import extract_release_sample

import qulymph
from qulymph.storage.results import read_summary


def test_damaged_summary_is_rewritten(tmp_path):
    slide_path, results_directory, _ = extract_release_sample("0.4.0", tmp_path)
    (results_directory / "slide/summary.json").write_text('{"made_by": [')
    (result,) = qulymph.retrain(slide_path, results=results_directory, back=True).results
    assert result.summary["cells"] > 100


@pytest.mark.parametrize(
    "text", ["[]", "null", '{"format": "1"}', '{"made_by": {"key": "a"}, "files": ["b"]}']
)
def test_summary_with_invalid_structure_reads_as_missing(text, tmp_path):
    (tmp_path / "summary.json").write_text(text)
    assert read_summary(tmp_path) is None
