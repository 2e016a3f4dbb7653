"""Validation of model directories."""

import json
import shutil

import pytest
from factories import run_expecting_error
from stored_samples import extract_release_sample

from qulymph.filesystem import compute_digest, compute_file_digest


def make_encoder_edit(**changes):
    return lambda metadata: metadata["recipe"]["encoders"][0].update(changes)


@pytest.mark.parametrize(
    ("edit_metadata", "expected_message"),
    [
        (lambda metadata: metadata.update(members=10**9), "20 members"),
        (lambda metadata: metadata["recipe"]["widths"].update(image=10**9), "100,000 inputs"),
        (lambda metadata: metadata["recipe"].update(detail_mpp=1e-6), "pixel size"),
        (lambda metadata: metadata["recipe"].update(method="os.system"), "unknown"),
        (lambda metadata: metadata.update(segmenter="other"), "segmenter 'other' is unknown"),
        (lambda metadata: metadata.update(classes=["a", "b", "c"]), "not a complete"),
        (lambda metadata: metadata["training"].update(slides="six"), "$.slides"),
        (lambda metadata: metadata["lessons"][0].pop("classes"), "not a complete"),
        (lambda metadata: metadata.update(training={"x": "x" * 10**7}), "limits for a model"),
        (make_encoder_edit(weights_digest="../../x"), "no valid name"),
        (make_encoder_edit(hub_id="timm/local-dir:/x"), "no valid name"),
    ],
)
def test_annotate_rejects_invalid_model_metadata(edit_metadata, expected_message, tmp_path):
    """The key is recomputed, so that only validation can reject the model."""
    slide_path, _, model_directory = extract_release_sample("0.4.0", tmp_path)
    metadata_file = model_directory / "model.json"
    metadata = json.loads(metadata_file.read_bytes())["card"]
    edit_metadata(metadata)
    file_digests = [
        compute_file_digest(model_directory / f"{stem}.safetensors")
        for stem in ("segmenter", "subtyper", "typer", "familiar")
    ]
    key = compute_digest(file_digests, json.dumps(metadata, sort_keys=True))
    metadata_file.write_text(json.dumps({"format": 3, "key": key, "card": metadata}))
    options = "--model", model_directory, "--out", tmp_path / "out"
    assert expected_message in run_expecting_error("annotate", slide_path, *options)


def test_model_contains_no_slide_name_case_id_or_path(model):
    private_strings = b"case-", b".tif", str(model.parent).encode()
    for file in model.iterdir():
        assert file.suffix in (".json", ".safetensors")
        assert not any(text in file.read_bytes() for text in private_strings)


def test_annotate_rejects_modified_model(slide, model, tmp_path):
    metadata_file = shutil.copytree(model, tmp_path / "model") / "model.json"
    metadata_file.write_text(metadata_file.read_text().replace("Synthetic diffuse", "DLBCL"))
    assert "has changed" in run_expecting_error("annotate", slide, "--model", metadata_file.parent)
