"""The names that `import qulymph` provides."""

import runpy
from pathlib import Path

import pytest

import qulymph


def test_dir_lists_commands_and_stages():
    commands = {"annotate", "train", "evaluate", "retrain", "export", "cache", "SlidesFailed"}
    stages = {"open_slide", "Pipeline", "Bag", "CellTable", "build_dataset", "cross_validate"}
    assert commands | stages <= set(dir(qulymph))


@pytest.mark.parametrize("name", qulymph.__all__)
def test_public_name_resolves_to_function_or_class(name):
    assert getattr(qulymph, name).__name__ == name


def test_unknown_name_raises_attribute_error():
    assert not hasattr(qulymph, "missing_function")


def test_api_reference_is_current():
    generator = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "generate_api.py"))
    stored_page = generator["PAGE_PATH"].read_text("utf-8")
    assert stored_page == generator["render_page"](), "Run `python docs/generate_api.py`."
