import os
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import qulymph
from qulymph.data.synthetic.layout import SYNTHETIC_CLASSES, generate_node_layout
from qulymph.data.synthetic.rendering import render_node, save_slide
from qulymph.runtime.inference import choose_device

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a slow fixture run in one process, so that it is built once."""
    for item in items:
        for name in {"demo", "cohort_rows", "shared_window"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(name))


def pytest_runtest_setup(item):
    if item.get_closest_marker("qupath") and not os.environ.get("PAQUO_QUPATH_DIR"):
        pytest.skip("needs a real QuPath in PAQUO_QUPATH_DIR")
    if item.get_closest_marker("gpu") and choose_device() == "cpu":
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Isolate the cache and QuPath's preferences from the user's."""
    directory = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QULYMPH_HOME", str(directory))
        patch.setenv(
            "_JAVA_OPTIONS", f"-Duser.home={directory} -Djava.util.prefs.userRoot={directory}"
        )
        yield directory


@pytest.fixture(scope="session")
def data():
    """The public images, labels and QuPath files, which are not part of the repository."""
    directory = Path(
        os.environ.get("QULYMPH_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")
    )
    if not directory.is_dir():
        pytest.skip("needs the public data in QULYMPH_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def node():
    return generate_node_layout(SYNTHETIC_CLASSES[2], 560, np.random.default_rng(1))


@pytest.fixture(scope="session")
def pixels(node):
    return render_node(node, np.random.default_rng(1))


@pytest.fixture(scope="session")
def slide(pixels, tmp_path_factory):
    """A synthetic node that spans four tiles."""
    path = tmp_path_factory.mktemp("slides") / "node.tif"
    save_slide(path, pixels)
    return path


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    return qulymph.demo(tmp_path_factory.mktemp("demo"))


@pytest.fixture(scope="session")
def model(demo):
    return demo.folder.parents[1] / "model"


@pytest.fixture(scope="session")
def scripts():
    """Install the plugin and return the directory of its scripts."""
    if sys.platform != "linux":
        pytest.skip("would change the user's QuPath installation")
    return qulymph.install().parents[1] / "scripts" / "qulymph"
