"""One QuPath window for all window tests, since starting one takes longer than most tests."""

import shutil

import pytest
from qupath_window import open_window


@pytest.fixture(scope="session")
def shared_window(scripts, tmp_path_factory):
    if not shutil.which("Xvfb"):
        pytest.skip("needs Xvfb")
    with open_window(tmp_path_factory.mktemp("window")) as window:
        yield window


@pytest.fixture
def window(shared_window):
    """The window, with no project, image or dialog open."""
    yield shared_window
    shared_window.run("resetWindow()")
