"""Python and Groovy must both preserve every message of protocol_messages.json."""

import json
import math
import re
from pathlib import Path

import pytest

from qulymph.backend import protocol
from qulymph.qupath.jvm import get_resource_directory, load_plugin_class
from qulymph.storage.corrections import MAX_LABEL_LENGTH

MESSAGES = json.loads(Path(__file__).with_name("protocol_messages.json").read_bytes())
MESSAGE_NAMES = [message["type"] for message in MESSAGES]


def read_groovy_source(class_name):
    path = get_resource_directory("plugin") / "qulymph" / "core" / f"{class_name}.groovy"
    return path.read_text("utf-8")


def read_groovy_constant(class_name, constant_name):
    return int(re.search(rf"int {constant_name} = (\d+)", read_groovy_source(class_name))[1])


def test_fixtures_cover_every_message_type_of_both_languages():
    record_names = re.findall(r"record (\w+)\([^)]*\) implements", read_groovy_source("Protocol"))
    assert sorted(MESSAGE_NAMES) == sorted(protocol.MESSAGE_TYPES) == sorted(record_names)


def test_constants_are_equal_in_both_languages():
    assert read_groovy_constant("Protocol", "VERSION") == protocol.PROTOCOL_VERSION
    assert read_groovy_constant("CellLabels", "MAX_LABEL_LENGTH") == MAX_LABEL_LENGTH


@pytest.mark.parametrize("message", MESSAGES, ids=MESSAGE_NAMES)
def test_python_round_trip_preserves_every_field(message):
    decoded = protocol.decode_message(json.dumps(message))
    assert json.loads(protocol.encode_message(decoded)) == message


@pytest.mark.qupath
def test_groovy_round_trip_preserves_every_field():
    groovy_protocol = load_plugin_class("Protocol")
    for message in MESSAGES:
        decoded = groovy_protocol.decodeMessage(json.dumps(message))
        assert json.loads(str(groovy_protocol.encodeMessage(decoded))) == message


@pytest.mark.qupath
def test_groovy_reports_a_response_without_type_as_version_mismatch():
    with pytest.raises(Exception, match="different versions"):
        load_plugin_class("Protocol").decodeMessage('{"error": "Something went wrong"}')


def test_decoding_accepts_nan_in_a_server_builder():
    entry = {"entryId": "1", "serverBuilder": {"magnification": math.nan}}
    line = json.dumps({"type": "CellMapRequest", "project": {"path": "p", "entries": [entry]}})
    (decoded_entry,) = protocol.decode_message(line).project.entries
    assert math.isnan(decoded_entry.server_builder["magnification"])


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ('{"job": "doctor"}', "None is unknown"),
        ('{"type": "Request"}', "'Request' is unknown"),
        ('{"type": "HandshakeRequest"}', "protocolVersion"),
        ('{"type": "HandshakeRequest", "protocolVersion": "1"}', "Expected `int`"),
    ],
)
def test_decoding_rejects_an_invalid_message(line, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        protocol.decode_message(line)
