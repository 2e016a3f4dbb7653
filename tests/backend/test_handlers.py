"""Every request of the plugin, with a fake in place of QuPath's side of the callbacks."""

import csv
import shutil
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
import shapely
from PIL import Image
from project_files import create_builder, create_metadata, write_project

from qulymph.backend import protocol
from qulymph.backend.handlers import RequestHandler
from qulymph.errors import QulymphError
from qulymph.progress import ignore_progress
from qulymph.qupath import gateway
from qulymph.storage.results import read_summary
from qulymph.storage.settings import get_current_model, load_corrections
from qulymph.storage.transfer import read_import_manifest, read_nucleus_polygons

FULL_REGION = shapely.box(-1, -1, 301, 301).wkb_hex


class FakePlugin:
    """An open project whose only image has a pixel size in QuPath's window, but none on disk."""

    def __init__(self, directory, rgb):
        Image.fromarray(rgb).save(directory / "a.png")
        stored_builder = create_builder((directory / "a.png").as_uri(), "ImageJServerBuilder")
        self.directory = directory
        self.project_path = write_project(directory, [stored_builder])
        self.builder = stored_builder | create_metadata(rgb.shape[1], rgb.shape[0])
        self.results_directory = directory / "data" / "1" / "qulymph"
        self.metadata = {}
        self.edits = []
        self.edit_warning = ""
        self.imports = []
        """The manifest of each import."""
        self.import_error = None
        self.has_duplicate_entry = False
        self.handler = RequestHandler(self.handle_callback, ignore_progress)

    @property
    def image(self):
        return protocol.ImageSnapshot(
            "1", "a", self.builder, str(self.results_directory), str(self.project_path)
        )

    @property
    def project(self):
        entries = [protocol.EntrySnapshot("1", self.builder, "a", self.metadata, is_open=True)]
        if self.has_duplicate_entry:
            entries.append(protocol.EntrySnapshot("2", self.builder, "b"))
        return protocol.ProjectSnapshot(str(self.project_path), entries)

    def handle_callback(self, callback):
        match callback:
            case gateway.ScanEditsCallback():
                return [dict(edit) for edit in self.edits]
            case gateway.MarkSyncedCallback():
                self.edits = []
                return self.edit_warning
            case gateway.GetAnnotationsCallback():
                return []
            case gateway.GetMaxCellCountCallback():
                return 10_000
            case gateway.GetAnalysisKeyCallback():
                return self.imports[-1]["key"] if self.imports else ""
            case gateway.HasResultsCallback():
                return bool(self.imports)
            case gateway.SetMetadataCallback():
                self.metadata |= callback.metadata
            case gateway.ImportResultsCallback():
                if error := self.import_error:
                    self.import_error = None
                    raise error
                self.imports.append(read_import_manifest(Path(callback.directory)))
                return ""

    def send_request(self, request):
        response = self.handler.handle_request(request)
        return protocol.decode_message(protocol.encode_message(response))

    def annotate_image(self, **options):
        return self.send_request(protocol.AnnotateRequest(self.image, **options))

    def update_tables(self, **options):
        return self.send_request(protocol.UpdateTablesRequest(self.project, **options))

    def retrain_model(self, staging_directory, is_retry=False):
        request = protocol.RetrainRequest(self.project, str(staging_directory), None, is_retry)
        return self.send_request(request)

    def revert_model(self, staging_directory, is_retry=False):
        request = protocol.RevertModelRequest(self.project, str(staging_directory), is_retry)
        return self.send_request(request)

    def roll_back(self, staging_directory):
        return self.send_request(protocol.RollbackRequest(self.project, str(staging_directory)))

    def request_review_positions(self):
        return self.send_request(protocol.ReviewRequest(self.image, self.project, seed=0)).positions

    def relabel_cells(self, cell_count, label):
        positions = self.request_review_positions()[:cell_count]
        self.edits = [{"x": x, "y": y, "label": label, "how": "relabelled"} for x, y in positions]

    def count_imported_cells(self, type_name):
        return self.imports[-1]["measurements"].get(f"qulymph count: {type_name}", 0)

    def read_results_row(self):
        with (self.directory / "qulymph" / "results.csv").open(encoding="utf-8-sig") as file:
            (row,) = csv.DictReader(file)
        return row


@pytest.fixture
def plugin(tmp_path, pixels):
    return FakePlugin(tmp_path, pixels[300:600, 300:600])


@pytest.fixture
def cell_count(plugin):
    return plugin.annotate_image().summary["cells"]


@pytest.fixture
def staging_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("staging")


def test_annotate_skips_current_results_only_on_request(plugin, cell_count):
    plugin.edit_warning = "Some classes came from a classifier."
    response = plugin.annotate_image(skip_current=True)
    assert response.skipped and len(plugin.imports) == 1
    assert response.note.endswith(plugin.edit_warning)
    assert not plugin.annotate_image().skipped and len(plugin.imports) == 2


def test_annotate_collects_deletions_first_and_restores_them_on_request(plugin, cell_count):
    x, y = plugin.request_review_positions()[0]
    plugin.edits = [{"x": x, "y": y, "how": "deleted"}]
    assert plugin.annotate_image().summary["cells"] == cell_count - 1
    assert plugin.annotate_image(restore_deleted=True).summary["cells"] == cell_count


def test_annotate_imports_cells_before_the_subtype_on_request(plugin, model):
    plugin.send_request(protocol.UseModelRequest(plugin.project, str(model)))
    plugin.annotate_image(region_wkb_hex=FULL_REGION, show_cells_first=True)
    has_subtype = ["qulymph subtype" in manifest["metadata"] for manifest in plugin.imports]
    assert has_subtype == [False, True]
    assert plugin.metadata == {}, "A selection must not set the entry's metadata."
    plugin.annotate_image()
    assert "qulymph subtype" in plugin.metadata


def test_cells_of_an_analysed_image_are_loaded_reviewed_and_mapped(plugin, cell_count):
    assert plugin.send_request(protocol.LoadCellsRequest(plugin.image, FULL_REGION)).z_index == 0
    loaded = read_nucleus_polygons(plugin.results_directory / "loaded" / "cells.bin", np.ones(2))
    assert len(loaded.centres_um) == cell_count
    positions = np.array(plugin.request_review_positions())
    distances = np.abs(positions[:, None] - loaded.centres_um).max(2).min(1)
    assert len(positions) and distances.max() < 0.01
    with urlopen(plugin.send_request(protocol.CellMapRequest(plugin.project)).url) as response:
        assert b"<canvas" in response.read()
    plugin.handler.map_server.server_close()


def test_corrections_are_synced_learned_reverted_and_withdrawn(
    plugin, cell_count, staging_directory, tmp_path_factory
):
    plugin.relabel_cells(12, "LBC")
    response = plugin.send_request(protocol.SyncCorrectionsRequest(plugin.image))
    assert [state["name"] for state in response.cell_states] == ["LBC"] * 12
    assert ["LBC", "12"] in [row[:2] for row in plugin.retrain_model(staging_directory).table]
    assert get_current_model(plugin.directory).name == "model-1"
    assert plugin.count_imported_cells("LBC") > 12
    response = plugin.revert_model(tmp_path_factory.mktemp("revert"))
    assert response.message == "The project uses no model again."
    assert plugin.count_imported_cells("LBC") == 12
    response = plugin.send_request(protocol.WithdrawCorrectionsRequest(plugin.image))
    assert response.withdrawn_count == 12


def test_area_correction_is_synced_learned_and_withdrawn(plugin, cell_count, staging_directory):
    area = shapely.box(20, 20, 150, 150).wkb_hex
    edit = {"how": "area annotation", "area": area, "label": "Tumour", "origin": "id"}
    plugin.edits = [edit | {"asked": True}]
    assert plugin.send_request(protocol.SyncCorrectionsRequest(plugin.image)).area_count == 1
    assert "from 1 area" in plugin.retrain_model(staging_directory).message
    assert plugin.imports[-1]["measurements"]["qulymph architecture: Tumour mm^2"] > 0
    response = plugin.send_request(protocol.WithdrawCorrectionsRequest(plugin.image, area))
    assert (response.withdrawn_count, response.area_count) == (1, 0)


def test_region_types_last_until_they_are_replaced(plugin):
    def annotate_with_types(region_types):
        summary = plugin.annotate_image(region_types=region_types).summary
        return summary["made_by"]["settings"]["region_types"]

    assert annotate_with_types(["Cleaved"]) == annotate_with_types(None) == ["Cleaved (by shape)"]
    assert annotate_with_types([]) == []


def test_upgrade_of_a_new_project_is_rejected(plugin, cell_count, staging_directory):
    request = protocol.RetrainRequest(
        plugin.project, str(staging_directory), upgrade_segmenter=True
    )
    with pytest.raises(QulymphError, match="already in use"):
        plugin.send_request(request)


def test_retrain_keeps_the_model_and_edits_if_no_image_can_be_reclassified(
    plugin, cell_count, staging_directory
):
    plugin.relabel_cells(12, "LBC")
    plugin.import_error = QulymphError("The disk is full.")
    with pytest.raises(QulymphError, match=r"keeps its model\. a: The disk is full"):
        plugin.retrain_model(staging_directory)
    assert get_current_model(plugin.directory) is None
    assert read_summary(plugin.results_directory)["made_by"]["model"] is None
    assert len(load_corrections(plugin.directory).list_active()) == 12


class ProcessKilled(BaseException):
    """Stands for the death of the backend process."""


def run_until_killed(plugin, send_request):
    """Call `send_request`, and stop it at its first import without any cleanup."""
    plugin.import_error = ProcessKilled()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ProcessKilled):
        patch.setattr("qulymph.commands.retrain.restore_slides", lambda *_: [])
        send_request()


@pytest.mark.parametrize("is_summary_missing", [False, True])
def test_rollback_restores_the_image_of_a_killed_retraining_once(
    plugin, cell_count, staging_directory, is_summary_missing
):
    plugin.relabel_cells(12, "LBC")
    run_until_killed(plugin, lambda: plugin.retrain_model(staging_directory))
    if is_summary_missing:  # As after a kill while the result files are being replaced.
        (plugin.results_directory / "summary.json").unlink()
    for _ in range(2):
        plugin.roll_back(staging_directory)
        assert len(plugin.imports) == 2 and plugin.count_imported_cells("LBC") == 12
        assert read_summary(plugin.results_directory)["made_by"]["model"] is None
    assert get_current_model(plugin.directory) is None


def test_rollback_after_the_commit_imports_nothing(plugin, cell_count, staging_directory):
    plugin.relabel_cells(12, "LBC")
    plugin.retrain_model(staging_directory)
    plugin.roll_back(staging_directory)
    assert len(plugin.imports) == 2 and plugin.count_imported_cells("LBC") > 12


def test_retry_names_the_crashed_image_and_finishes_the_others(
    plugin, cell_count, staging_directory, tmp_path_factory
):
    assert plugin.retrain_model(staging_directory, is_retry=True) == protocol.EmptyResponse()
    shutil.copytree(plugin.results_directory, plugin.directory / "data" / "2" / "qulymph")
    plugin.has_duplicate_entry = True
    plugin.relabel_cells(12, "LBC")
    run_until_killed(plugin, lambda: plugin.retrain_model(staging_directory))
    response = plugin.retrain_model(staging_directory, is_retry=True)
    assert response.table[1][:2] == ["LBC", "12"]
    assert "a: qulymph's Python stopped" in response.message
    assert get_current_model(plugin.directory).name == "model-1"
    assert len(plugin.imports) == 2 and plugin.count_imported_cells("LBC") > 12

    revert_directory = tmp_path_factory.mktemp("revert")
    run_until_killed(plugin, lambda: plugin.revert_model(revert_directory))
    message = plugin.revert_model(revert_directory, is_retry=True).message
    assert "no model again" in message and "a: qulymph's Python stopped" in message
    assert len(plugin.imports) == 3 and plugin.count_imported_cells("LBC") == 12


def test_unexpected_slide_error_is_logged_with_its_traceback(plugin, cell_count, caplog):
    plugin.import_error = KeyError("x")
    with caplog.at_level("DEBUG", "qulymph"), pytest.raises(QulymphError, match="KeyError"):
        plugin.annotate_image()
    assert "Traceback" in caplog.text


def test_results_table_follows_the_pixel_size_the_model_and_failures(plugin, cell_count, model):
    plugin.update_tables(errors_by_entry={"1": ""}, is_batch=True)
    assert plugin.read_results_row()["cells"] == str(cell_count)
    plugin.builder |= create_metadata(300, 300, mpp=0.45)
    plugin.update_tables()
    assert plugin.read_results_row()["status"] == "outdated"
    cell_count = plugin.annotate_image().summary["cells"]
    assert not (plugin.directory / "qulymph" / "results.csv").exists()
    plugin.update_tables(errors_by_entry={"1": ""})
    assert plugin.read_results_row()["cells"] == str(cell_count)
    response = plugin.send_request(protocol.UseModelRequest(plugin.project, str(model)))
    assert "tells apart" in response.message
    assert plugin.read_results_row()["status"] == "outdated"
    plugin.update_tables(errors_by_entry={"1": "a: the disk is full"})
    assert plugin.read_results_row()["error"] == "a: the disk is full"


@pytest.mark.parametrize("request_type", [protocol.TrainRequest, protocol.EvaluateRequest])
def test_training_reads_unsaved_diagnoses(plugin, request_type):
    plugin.metadata["diagnosis"] = "FL"
    with pytest.raises(QulymphError, match="only the diagnosis FL"):
        plugin.send_request(request_type(plugin.project, bag_type="slides"))


def test_analysis_plan_follows_the_results_and_the_cached_cells(plugin):
    def request_plan():
        plan = plugin.send_request(protocol.PlanRequest(plugin.project, "analyse"))
        return plan.images[0].note, plan.steps[0].seconds

    with pytest.MonkeyPatch.context() as patch:  # The speed that other tests measured is excluded.
        patch.setattr("qulymph.storage.timings._MIN_REFERENCE_SECONDS", np.inf)
        first_note, uncached_seconds = request_plan()
        plugin.annotate_image()
        second_note, current_seconds = request_plan()
        (plugin.results_directory / "summary.json").unlink()
        _, cached_seconds = request_plan()
    assert (first_note, second_note) == ("Not analysed", "Current")
    assert current_seconds < cached_seconds < uncached_seconds


def test_doctor_reports_the_cache_directory(plugin, home):
    assert str(home) in plugin.send_request(protocol.DoctorRequest()).message
