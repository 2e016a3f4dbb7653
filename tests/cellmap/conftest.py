import shutil

import pytest

import qulymph
from qulymph.data.synthetic.rendering import save_slide
from qulymph.storage.settings import load_corrections, set_current_model


@pytest.fixture(scope="session")
def map_slides(pixels, tmp_path_factory):
    """Two small synthetic slides. The second name has markup, which must stay text."""
    directory = tmp_path_factory.mktemp("map-slides")
    paths = directory / "a.tif", directory / "b &amp; c.tif"
    save_slide(paths[0], pixels[300:520, 300:520])
    save_slide(paths[1], pixels[620:750, 300:430])
    return paths


@pytest.fixture(scope="session")
def results_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("map-results")


@pytest.fixture(scope="session")
def shared_server(map_slides, results_directory):
    with qulymph.cell_map(map_slides, results=results_directory) as map_server:
        yield map_server


@pytest.fixture
def server(shared_server, results_directory):
    """The map of both slides, with no active correction, model or results."""
    store = load_corrections(results_directory)
    store.withdraw([correction.id for correction in store.list_active()])
    set_current_model(results_directory, None)
    for summary_path in list(results_directory.glob("*/summary.json")):
        shutil.rmtree(summary_path.parent)
    return shared_server
