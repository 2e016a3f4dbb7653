"""The installed plugin, run by QuPath's headless `script` command."""

import shutil
import sys

import numpy as np
import pytest
from factories import add_corrections, render_nuclei, run_command
from qupath_helpers import create_project, read_cell_centres, run_in_image, run_script, write_script
from stored_samples import extract_archive

import qulymph
from qulymph.data.synthetic.rendering import save_slide
from qulymph.qupath.project import ClosedProject

pytestmark = pytest.mark.qupath


def test_headless_script_matches_batch_and_records_failure(scripts, slide, model, tmp_path):
    directory = tmp_path / "Lab Daten ü"
    directory.mkdir()
    slides = [shutil.copy(slide, directory / name) for name in ("a.tif", "b.tif")]
    project = create_project(directory / "project", slides)
    # Without stored metadata, QuPath would fail on this image before it starts the script.
    run_in_image(project, "image.server; 0", 1, save=True)
    slides[1].write_bytes(slide.read_bytes()[:-9000])
    run_script(project, scripts / "analyse_image.groovy", model)
    status_directory = project.parent / "qulymph" / "status"
    assert sorted(path.name for path in status_directory.iterdir()) == ["1.ok", "2.failed"]
    assert "truncated" in (status_directory / "2.failed").read_text("utf-8")

    (batch_result,) = qulymph.annotate(project, model=model, names=["a.tif"])
    assert batch_result.skipped
    assert len(read_cell_centres(project)) == batch_result.summary["cells"]
    assert run_in_image(project, "entry.metadata['qulymph subtype']") == "Synthetic diffuse"

    run_in_image(project, "cells[0].pathClass = PathClass.fromString('Custom'); 0", save=True)
    run_script(project, scripts / "remove_results.groovy")
    remaining_classes, metadata = run_in_image(
        project, "[hierarchy.getAllObjects(false)*.pathClass*.toString(), entry.metadata]"
    )
    assert remaining_classes == ["Custom"]
    assert metadata == {}


def test_selection_beyond_image_bounds_gives_editable_cells_at_true_positions(scripts, tmp_path):
    save_slide(tmp_path / "a.tif", render_nuclei((500, 320), [(40, 60), (300, 200)]))
    project = create_project(tmp_path / "project", [tmp_path / "a.tif"])
    code = """
        def area = PathObjects.createAnnotationObject(ROIs.createRectangleROI(-100, -100, 250, 250))
        addObject(area)
        2.times { Qulymph.analyse(selection: [area], editable: true) }
    """
    run_script(project, write_script(tmp_path, code))
    centroids = run_in_image(
        project,
        """hierarchy.annotationObjects.findAll { 'Solidity' in it.measurements.keySet() }
            .collect { [it.ROI.centroidX, it.ROI.centroidY] }""",
    )
    assert np.array(centroids) == pytest.approx(np.array([[40, 60]]), abs=1)
    cell_counts = run_in_image(
        project, "hierarchy.annotationObjects*.measurements*.get('qulymph cells')"
    )
    assert cell_counts.count(1) == 1


def test_import_keeps_label_assigned_during_analysis(scripts, slide, tmp_path):
    project = create_project(tmp_path / "project", [slide])
    (initial_result,) = qulymph.annotate(project)
    code = """
        def cell = getDetectionObjects().find { !it.tile }
        def image = getCurrentImageData()
        def labelCell = { stage, completedCount, totalCount -> if (completedCount) cell.classification = 'Custom' }
        new qulymph.core.ImageSession(project: getProject(), entry: getProjectEntry(), findOpenImage: { image },
            redo: true, progress: labelCell).analyse()
    """
    run_script(project, write_script(tmp_path, code))
    cell_count, labelled_count = run_in_image(
        project, "[cells.size(), cells.count { it.classification == 'Custom' }]"
    )
    assert cell_count == initial_result.summary["cells"]
    assert labelled_count == 1


def test_script_fails_while_batch_locks_project(scripts, slide, tmp_path):
    project = create_project(tmp_path / "project", [slide])
    with ClosedProject(project):
        assert "batch is writing" in run_script(project, scripts / "analyse_image.groovy")
    assert (project.parent / "qulymph/status/1.failed").exists()


def test_backend_starts_from_path_with_spaces_and_accents(scripts, pixels, tmp_path, monkeypatch):
    directory = tmp_path / "Lab Daten ü"
    directory.mkdir()
    (directory / "python").symlink_to(sys.prefix)
    slide = directory / "$(a) 'b' ${c}.tif"
    save_slide(slide, pixels[300:600, 300:600])
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(directory / "python/bin/python"))
        qulymph.install()
    project = create_project(directory / "project", [slide])
    run_script(project, scripts / "analyse_image.groovy")
    qulymph.install()  # Restores the real executable for the other tests.
    assert len(read_cell_centres(project)) > 100


def test_retraining_continues_after_corrupt_image(scripts, slide, pixels, node, tmp_path):
    save_slide(tmp_path / "b.tif", pixels[300:600, 300:600])
    project = create_project(tmp_path / "project", [slide, tmp_path / "b.tif"])
    qulymph.annotate(project)
    add_corrections(project.parent, slide, node.centres_um[node.cell_types == 2][:20] / 0.5, "LBC")
    (project.parent / "data/2/data.qpdata").write_bytes(b"cut")
    output = run_script(project, write_script(tmp_path, "println Qulymph.retrain()"))
    assert "LBC\t" in output
    assert "b.tif: " in output


def test_script_upgrades_the_segmenter_of_an_old_project_and_goes_back(scripts, tmp_path):
    extract_archive("project-0.4.0", tmp_path)
    project = tmp_path / "project/project.qpproj"
    code = """
        if (getProjectEntry().ID != '1')
            return
        def files = new qulymph.core.ResultFiles(getCurrentImageData(), getProjectEntry().entryPath.resolve('qulymph'))
        assert new qulymph.core.Heatmap(files, qulymph.core.Heatmap.listLayers(files).last()).maxValue > 1
        def describeImage = { [
            segmenter: Qulymph.analyse().made_by.settings.segmenter,
            labelCount: getDetectionObjects().count { it.classification == 'LBC' && it.measurements['Corrected'] },
            names: getAllObjects()*.name.findAll { it in ['Look again', 'Mine'] }.sort()] }
        def original = describeImage()
        assert original.labelCount == 5 && original.names == ['Look again', 'Mine']
        assert Qulymph.retrain(upgrade: true).contains('every correction is kept')
        def upgraded = describeImage()
        assert upgraded.segmenter != original.segmenter
        assert upgraded + [segmenter: original.segmenter] == original
        Qulymph.retrain(back: true)
        assert describeImage() == original
        println 'Assertions passed'
    """
    output = run_script(project, write_script(tmp_path, code))
    assert "Assertions passed" in output, output


def test_doctor_reports_menu_state_and_uninstall_keeps_edited_script(scripts):
    edited_script = scripts / "analyse_image.groovy"
    edited_script.write_text("// edited")
    assert run_command("install").exit_code == 0
    assert run_command("doctor").exit_code == 0
    assert run_command("install", "--uninstall").exit_code == 0
    (failed_check,) = [check for check in qulymph.doctor() if not check.ok]
    assert failed_check.name == "Menu"
    assert "qulymph install" in failed_check.message
    assert list(scripts.iterdir()) == [edited_script]
    assert edited_script.read_text() == "// edited"
    edited_script.unlink()
    qulymph.install()  # Restores the plugin for the other tests.


def test_undone_import_is_not_deletion_and_deleted_cells_are_restored(scripts, slide, tmp_path):
    project = create_project(tmp_path / "project", [slide])
    code = """
        def createSquare = { x -> PathObjects.createAnnotationObject(ROIs.createRectangleROI(x, 400, 200, 200)) }
        def findCells = { getDetectionObjects().findAll { !it.tile } }
        Qulymph.analyse(selection: [createSquare(200)])
        def firstCells = findCells()
        Qulymph.analyse(selection: [createSquare(600)])
        removeObjects(findCells() - firstCells + firstCells.take(5))
        def reportedCount = Qulymph.analyse().cells
        def objectCount = findCells().size()
        def totalCount = Qulymph.analyse(restoreDeleted: true).cells
        println "Missing: ${totalCount - reportedCount}, ${totalCount - objectCount}. Then: ${totalCount - findCells().size()}"
    """
    output = run_script(project, write_script(tmp_path, code))
    assert "Missing: 5.0, 5.0. Then: 0.0" in output
