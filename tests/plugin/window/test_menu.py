"""The menu's commands that belong to no dialog of their own."""

import pytest
from qupath_helpers import create_project

pytestmark = pytest.mark.qupath


def test_command_without_image_names_the_cause(window):
    text = window.run("fireMenuItem('Analyse this image'); readText(waitForWindow())")
    assert "No image is open" in text


def test_directory_without_model_is_refused(window, slide, tmp_path):
    window.open_project(create_project(tmp_path / "project", [slide]))
    code = (
        "chooseFile(path); fireMenuItem('Choose a model'); waitForIdle(); readText(waitForWindow())"
    )
    assert str(tmp_path) in window.run(code, path=tmp_path)
