"""`qulymph serve` as a subprocess, driven as the plugin drives it."""

import json
import subprocess
import sys

import numpy as np
import pytest
import shapely
from factories import render_nuclei
from PIL import Image
from project_files import create_metadata, write_project

from qulymph.backend import protocol
from qulymph.qupath import gateway
from qulymph.storage.transfer import read_nucleus_polygons

CALLBACK_REPLIES = {
    gateway.GetAnnotationsCallback: gateway.CallbackResult([]),
    gateway.GetMaxCellCountCallback: gateway.CallbackResult(100),
    gateway.ImportResultsCallback: gateway.CallbackResult("Imported."),
}


class BackendClient:
    """Sends requests to a backend process, and records the warnings that it sends."""

    def __init__(self, process):
        self.process = process
        self.warnings = []

    def write_line(self, line):
        print(line, file=self.process.stdin, flush=True)

    def send_request(self, request, callback_replies=CALLBACK_REPLIES):
        self.write_line(protocol.encode_message(request))
        for message in map(protocol.decode_message, self.process.stdout):
            if isinstance(message, protocol.Response):
                return message
            if isinstance(message, protocol.WarningEvent):
                self.warnings += message.warnings
            elif isinstance(message, gateway.Callback):
                self.write_line(protocol.encode_message(callback_replies[type(message)]))
        pytest.fail("The backend exited without a response.")


@pytest.fixture
def client():
    command = [sys.executable, "-m", "qulymph", "serve"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield BackendClient(process)
    assert process.returncode == 0, "The backend must exit cleanly when its input closes."


def test_server_rejects_requests_without_a_matching_handshake(client):
    client.write_line('{"job": "doctor"}')  # As the plugin of 0.5 sends it.
    reply = json.loads(client.process.stdout.readline())
    assert "installer again" in reply["error"] and "stage" not in reply
    newer_handshake = protocol.HandshakeRequest(protocol.PROTOCOL_VERSION + 1)
    assert "different versions" in client.send_request(newer_handshake).error
    assert "different versions" in client.send_request(protocol.UseModelRequest()).error


def test_server_keeps_answering_after_errors_and_reports_warnings(client, tmp_path):
    handshake = protocol.HandshakeRequest(protocol.PROTOCOL_VERSION)
    assert client.send_request(handshake) == protocol.EmptyResponse()
    response = client.send_request(protocol.UseModelRequest(model_directory=str(tmp_path)))
    assert "not a complete" in response.error

    image_path = tmp_path / "ü.png"
    Image.fromarray(render_nuclei((300, 200), [(40, 60), (250, 100)])).save(image_path)
    builder = {"builderType": "uri", "uri": image_path.as_uri()} | create_metadata(300, 200)
    image = protocol.ImageSnapshot("", "ü", builder, str(tmp_path / "out"))
    request = protocol.AnnotateRequest(image, shapely.box(-100, -100, 150, 150).wkb_hex)
    failure = {gateway.ImportResultsCallback: gateway.CallbackError("The image was closed.")}
    assert client.send_request(request, CALLBACK_REPLIES | failure).error == "The image was closed."
    response = client.send_request(request)
    assert response.summary["cells"] == 1 and response.note.endswith("Imported.")
    cells = read_nucleus_polygons(tmp_path / "out/selection/cells.bin", np.full(2, 0.5))
    assert np.abs(cells.centres_um - (20, 30)).max() < 0.5

    project_path = write_project(tmp_path / "project", [])
    (project_path.parent / "qulymph" / "cases.csv").mkdir(parents=True)
    client.warnings.clear()
    client.send_request(
        protocol.UpdateTablesRequest(protocol.ProjectSnapshot(str(project_path), []))
    )
    (warning,) = client.warnings
    assert "cases.csv" in warning
