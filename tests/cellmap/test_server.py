"""The map's endpoints over HTTP, without a browser."""

import http.client
import json
from urllib.parse import urlparse

import numpy as np
import pytest
from factories import add_corrections

import qulymph
from qulymph.cells.segmenters.unet import LEGACY_WEIGHTS
from qulymph.storage.settings import load_corrections, set_current_model

pytestmark = pytest.mark.xdist_group("cellmap")


def send_request(server, method, path, body=None, **headers):
    """Return the status and the content of the response."""
    connection = http.client.HTTPConnection(urlparse(server.url).netloc)
    connection.request(method, path, None if body is None else json.dumps(body), headers)
    with connection.getresponse() as response:
        return response.status, response.read()


def call_endpoint(server, route, expected_status=200, **body):
    status, content = send_request(server, "POST", f"/{server.token}/{route}", body)
    assert status == expected_status, content
    return json.loads(content) if status == 200 else content.decode()


def test_server_rejects_requests_with_an_incorrect_token_host_or_origin(server):
    root = urlparse(server.url).path

    def get_status(method, path, **headers):
        return send_request(server, method, path, {} if method == "POST" else None, **headers)[0]

    assert server.server_address[0] == "127.0.0.1"
    assert get_status("GET", root) == 200
    assert get_status("POST", root + "state") == 200
    assert get_status("GET", "/") == 403
    assert get_status("GET", root + "session.py") == 403
    assert get_status("POST", "/wrong/undo") == 403
    assert get_status("POST", root + "undo", Origin="http://other.test") == 403
    assert get_status("GET", root, Host="other.test") == 403
    assert get_status("POST", root + "label") == 400


@pytest.mark.parametrize(
    ("cell_indices", "class_name", "expected_error"),
    [
        ([0, -1], "LBC", "cell_indices"),
        ([10**9], "LBC", "cell_indices"),
        ([0.5], "LBC", "cell_indices"),
        ([0], "  ", "needs a name"),
        ([0], "LBC:", "colon"),
    ],
)
def test_invalid_labels_store_nothing(
    server, results_directory, cell_indices, class_name, expected_error
):
    body = {"page_id": "invalid", "cell_indices": cell_indices, "class_name": class_name}
    assert expected_error in call_endpoint(server, "label", 400, **body)
    assert not load_corrections(results_directory).list_active()
    assert call_endpoint(server, "state", page_id="invalid")["undo"] is None


def test_repeated_requests_take_effect_once(server, results_directory):
    def call_twice(route, **body):
        states = [call_endpoint(server, route, page_id="repeated", **body) for _ in range(2)]
        assert states[0]["revision"] == states[1]["revision"]
        return states[1]

    def list_labels():
        return [item.label for item in load_corrections(results_directory).list_active()]

    call_twice("label", cell_indices=[0, 1], class_name="lbc")
    state = call_twice("label", cell_indices=[1], class_name="CC")
    assert list_labels() == ["LBC", "LBC", "CC"]
    state = call_twice("undo", labelling_id=state["undo"]["id"])
    assert list_labels() == ["LBC", "LBC"]
    assert state["cellTypes"][state["labelIndices"][1]]["name"] == "LBC"
    call_twice("redo", labelling_id=state["redo"]["id"])
    assert list_labels() == ["LBC", "LBC", "CC"]


def test_deleted_and_redrawn_cells_are_not_labelled(server, map_slides, results_directory):
    layout = call_endpoint(server, "layout")
    positions_px = np.c_[layout["xUm"], layout["yUm"]][:2] / layout["slides"][0]["mpp"]
    polygon_px = (positions_px[1] + [[-3, -3], [3, -3], [3, 3], [-3, 3]]).tolist()
    add_corrections(results_directory, map_slides[0], positions_px[:1], None, "deleted")
    add_corrections(results_directory, map_slides[0], positions_px[1:], "CC", "drawn", polygon_px)
    state = call_endpoint(server, "label", page_id="a", cell_indices=[0, 1, 2], class_name="RM")
    assert state["storedCount"] == 1
    assert state["labelIndices"][:2] == [None, None]


def test_an_unreadable_model_causes_a_warning_until_it_is_replaced(server, results_directory):
    set_current_model(results_directory, results_directory / "missing")
    assert "may be outdated" in call_endpoint(server, "state")["warning"]
    set_current_model(results_directory, None)
    assert call_endpoint(server, "state")["warning"] == ""


def test_a_model_with_another_segmenter_causes_a_warning(server, map_slides, results_directory):
    previous_state = call_endpoint(
        server, "label", page_id="b", cell_indices=list(range(20)), class_name="CC"
    )
    qulymph.retrain(map_slides[0], results=results_directory, weights=LEGACY_WEIGHTS)
    state = call_endpoint(server, "state")
    assert "Open the map again" in state["warning"]
    assert state["revision"] != previous_state["revision"]
    assert state["predictedIndices"] == previous_state["predictedIndices"]


def test_polling_does_not_postpone_the_idle_timeout(server):
    server.last_used = 0
    call_endpoint(server, "revision")
    assert server.last_used == 0
    call_endpoint(server, "state")
    assert server.last_used > 0
