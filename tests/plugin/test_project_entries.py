"""Projects as users make them, on the real QuPath."""

import csv

import cv2
import numpy as np
import pytest
import slide_files
import tifffile
from factories import render_nuclei
from PIL import Image, ImageCms
from project_files import create_builder, write_project
from qupath_helpers import (
    create_project,
    read_cell_centres,
    run_groovy,
    run_in_image,
    run_script,
    write_script,
)

import qulymph
from qulymph.cells.rule_based import RULE_BASED_TYPES
from qulymph.filesystem import compute_digest, compute_file_digest
from qulymph.qupath.entries import read_entries
from qulymph.qupath.jvm import start_qupath
from qulymph.storage.cache import compute_slide_identity
from qulymph.storage.corrections import Correction
from qulymph.storage.identity import resolve_slide_identity
from qulymph.storage.settings import load_corrections

pytestmark = pytest.mark.qupath

CENTRES = [(40, 60), (250, 100)]
PLANES = "hierarchy.getAllObjects(false).collect { it.ROI.z }.unique()"


@pytest.fixture
def rgb():
    return render_nuclei((320, 256), CENTRES)


def read_table(project, name):
    with (project.parent / "qulymph" / name).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_saved_centres(project, entry_id):
    """Return the saved cell centres; unlike `read_cell_centres`, without an image server."""
    code = """PathIO.readHierarchy(new File(path)).detectionObjects.findAll { !it.tile }
        .collect { [it.ROI.centroidX, it.ROI.centroidY] }.sort { it[0] }"""
    return np.array(run_groovy(code, path=project.parent / "data" / str(entry_id) / "data.qpdata"))


def get_identity(project):
    with read_entries(project)[0].open_slide() as slide:
        return compute_slide_identity(slide)


@pytest.mark.parametrize(
    ("write_slide", "name", "rotation"),
    [
        (slide_files.write_svs, "a.svs", "NONE"),
        (slide_files.write_generic_tiff, "a.tif", "90"),
        (slide_files.write_imagej_tiff, "a.tif", "NONE"),
    ],
)
def test_results_stay_current_after_the_first_save(tmp_path, rgb, write_slide, name, rotation):
    write_slide(tmp_path / name, rgb)
    project = create_project(tmp_path / "project", [tmp_path / name], rotation=rotation)
    assert "metadata" not in read_entries(project)[0].builder
    identity = get_identity(project)
    assert qulymph.annotate(project)[0].summary["cells"] == 2
    expected = CENTRES if rotation == "NONE" else [(156, 250), (196, 40)]
    assert read_cell_centres(project) == pytest.approx(np.array(expected), abs=1)
    run_in_image(project, "image.server; 0", save=True)
    assert read_entries(project)[0].declared_mpp == (0.5, 0.5)
    assert get_identity(project) == identity and qulymph.annotate(project)[0].skipped


def test_sparse_tiff_cells_use_qupath_coordinates(tmp_path):
    rgb = render_nuclei((384, 384), [(250, 200)])
    tags = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER", "compression": "zlib"}
    tifffile.imwrite(tmp_path / "a.tif", rgb, tile=(128, 128), **tags)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for name in "TileOffsets", "TileByteCounts":  # Remove the first row and column.
            tag = tiff.pages.first.tags[name]
            tag.overwrite([value * (i in (4, 5, 7, 8)) for i, value in enumerate(tag.value)])
    project = create_project(tmp_path / "project", [tmp_path / "a.tif"])
    qulymph.annotate(project)
    cropped_px = 384 - run_in_image(project, "image.server.width")
    assert read_cell_centres(project) == pytest.approx(np.array([[250, 200]]) - cropped_px, abs=1)


def test_a_project_made_by_paquo_is_annotated(tmp_path, rgb):
    start_qupath()
    from paquo.projects import QuPathProject

    slide_files.write_svs(tmp_path / "a.svs", rgb)
    with QuPathProject(tmp_path / "project", mode="x") as created:
        created.add_image(tmp_path / "a.svs")
    qulymph.annotate(project := tmp_path / "project" / "project.qpproj")
    assert read_cell_centres(project) == pytest.approx(np.array(CENTRES), abs=1)


def test_a_project_from_a_windows_share_is_annotated(tmp_path, rgb):
    slide_files.write_svs(tmp_path / "a.svs", rgb)
    slide_files.write_imagej_tiff(tmp_path / "b.tif", rgb)
    project = create_project(tmp_path / "project", [tmp_path / "a.svs", tmp_path / "b.tif"])
    project.write_text(project.read_text().replace(f"file:{tmp_path}", "file:////nas/share/lab"))
    assert [result.summary["cells"] for result in qulymph.annotate(project)] == [2, 2]
    assert read_saved_centres(project, 2) == pytest.approx(np.array(CENTRES), abs=1)


def test_an_ome_zarr_entry_is_annotated(tmp_path, rgb):
    slide_files.write_ome_zarr(tmp_path / "a.ome.zarr", [rgb])
    uri = (tmp_path / "a.ome.zarr").as_uri() + "/"
    builder = create_builder(uri, "bioformats.BioFormatsServerBuilder", ["--series", "0"])
    qulymph.annotate(project := write_project(tmp_path / "project", [builder]))
    assert read_saved_centres(project, 1) == pytest.approx(np.array(CENTRES), abs=1)


def test_an_icc_profile_is_applied_as_qupath_applies_it(tmp_path, rgb):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    slide_files.write_generic_tiff(tmp_path / "a.tif", rgb, iccprofile=swapped)
    project = create_project(
        tmp_path / "project", [tmp_path / "a.tif"], arguments=["--icc-profile"]
    )
    run_in_image(project, "image.server; 0", save=True)
    expected = run_in_image(
        project,
        """def colour = new java.awt.Color(image.server.readRegion(1, 0, 0, 320, 256).getRGB(40, 60))
        [colour.red, colour.green, colour.blue]""",
    )
    # 0.4.0 read a saved entry with its own reader, under this identity.
    old_identity = compute_digest(
        [compute_file_digest(tmp_path / "a.tif")], (320, 256, np.eye(3).tolist()), ""
    )
    store = load_corrections(project.parent)
    store.add([Correction(old_identity, "a.tif", 40.0, 60.0, "LBC", "point")])
    with read_entries(project)[0].open_slide() as slide:
        assert len(store.list_active(resolve_slide_identity(store, slide))) == 1
        assert (
            slide.read_region(40, 60, 1, 1, 0.5)[0, 0].tolist() == expected != rgb[60, 40].tolist()
        )


def test_z_stack_is_analysed_in_the_sharpest_or_selected_plane(scripts, tmp_path, rgb):
    planes = np.array([cv2.GaussianBlur(rgb, (0, 0), 3), cv2.GaussianBlur(rgb, (0, 0), 1), rgb])
    metadata = {"axes": "ZYXS", "unit": "micron"}
    tifffile.imwrite(tmp_path / "a.tif", planes, imagej=True, resolution=(2, 2), metadata=metadata)
    project = create_project(tmp_path / "project", [tmp_path / "a.tif"])
    (result,) = qulymph.annotate(project)
    assert result.summary["made_by"]["settings"]["z_index"] == 2
    assert run_in_image(project, PLANES) == [2] and len(read_cell_centres(project)) == 2
    code = """
        def roi = ROIs.createRectangleROI(0, 0, 320, 256, ImagePlane.getPlane(1, 0))
        def summary = Qulymph.analyse(selection: [PathObjects.createAnnotationObject(roi)])
        println "Selection: $summary.made_by.settings.z_index ${getDetectionObjects()*.ROI*.z.unique()}"
        def image = getCurrentImageData()
        new qulymph.core.ImageSession(project: getProject(), entry: getProjectEntry(), findOpenImage: { image }, zIndex: 1).analyse()
    """
    assert "Selection: 1.0 [1]" in run_script(project, write_script(tmp_path, code))
    (result,) = qulymph.annotate(project, redo=True)
    assert result.summary["made_by"]["settings"]["z_index"] == 1
    assert run_in_image(project, PLANES) == [1] and len(read_cell_centres(project)) == 2


def test_unsaved_pixel_size_is_used_and_tables_are_updated(scripts, tmp_path, pixels):
    Image.fromarray(pixels[300:600, 300:600]).save(tmp_path / "a.png")
    project = create_project(tmp_path / "project", [tmp_path / "a.png"])
    with pytest.raises(qulymph.QulymphError, match="no pixel size"):
        qulymph.annotate(project)
    code = """
        setPixelSizeMicrons(0.5, 0.5)
        def area = PathObjects.createAnnotationObject(ROIs.createRectangleROI(0, 0, 50, 50))
        addObject(area)
        Qulymph.analyse()
        println "Counts: ${area.measurements.findAll { it.key.startsWith('qulymph count') }.size()}"
        def table = new File(buildPathInProject('qulymph', 'results.csv'))
        new File(table.parent, 'analysed.csv').bytes = table.bytes
        def cells = getDetectionObjects().findAll { !it.tile }.take(12)
        Qulymph.labelCells(cells.collect { PathObjects.createAnnotationObject(it.ROI, getPathClass('LBC')) })
        println Qulymph.retrain()
        Qulymph.removeResults()
    """
    output = run_script(project, write_script(tmp_path, code))
    assert "LBC\t" in output and "no pixel size" not in output
    assert f"Counts: {len(RULE_BASED_TYPES)}" in output
    assert int(read_table(project, "analysed.csv")[0]["cells"]) > 100
    assert "were removed" in read_table(project, "results.csv")[0]["error"]


def test_imported_real_slides_support_annotate_retrain_train_and_evaluate(tmp_path, data):
    """Crops of one node stand for six cases, so the figures mean nothing."""
    node = tifffile.imread(data / "slides" / "node_with_follicles_20x.tif")
    paths = [tmp_path / f"{index}.svs" for index in range(6)]
    for index, path in enumerate(paths):
        slide_files.write_svs(path, node[3000:3540, 2000 + 540 * index : 2540 + 540 * index])
    project = create_project(tmp_path / "project", paths)
    results = qulymph.annotate(project)
    assert len(read_cell_centres(project)) == results[0].summary["cells"] > 200
    relabel = """cells.sort { it.ROI.getArea() }
        cells.takeRight(10)*.setClassification('LBC'); cells[50..<60]*.setClassification('CC'); 0"""
    for index in 0, 1:
        run_in_image(project, relabel, index, save=True)
    qulymph.retrain(project)
    assert len(load_corrections(project.parent).list_active()) == 40
    assert run_in_image(project, "cells.count { it.classification == 'LBC' }", 2) > 0
    run_groovy(
        """def project = ProjectIO.loadProject(new File(path), BufferedImage)
        project.imageList.eachWithIndex { entry, index ->
            entry.metadata.putAll(['case': 'P' + index, diagnosis: index % 2 ? 'A' : 'B']) }
        project.syncChanges(); 0""",
        path=project,
    )
    assert (
        qulymph.train(project, tmp_path / "model", method="graph").metadata.training.case_count == 6
    )
    assert qulymph.evaluate(project, tmp_path / "evaluation", methods=["graph"]).report.exists()
