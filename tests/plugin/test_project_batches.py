import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import tifffile
from factories import (
    compute_centroids,
    read_features,
    render_nuclei,
    run_command,
    run_expecting_error,
)
from PIL import Image
from qupath_helpers import create_project, read_cell_centres, run_groovy, run_in_image
from scipy import ndimage
from scipy.spatial import KDTree

import qulymph
from qulymph.cells.rule_based import RULE_BASED_TYPES
from qulymph.cells.segmenters.contours import trace_contours
from qulymph.cells.table import MEASUREMENTS, CellTable
from qulymph.data.synthetic.layout import LARGE
from qulymph.data.synthetic.rendering import SYNTHETIC_MPP, save_slide
from qulymph.qupath.project import ClosedProject
from qulymph.reporting.geojson import write_cells

pytestmark = pytest.mark.qupath

COUNTS = "[cells.size(), hierarchy.tileObjects.size(), hierarchy.annotationObjects.size()]"


@pytest.fixture
def lab_directory(tmp_path):
    (tmp_path / "Lab Daten ü").mkdir()
    return tmp_path / "Lab Daten ü"


@pytest.fixture
def project(lab_directory, slide):
    return create_project(lab_directory / "project", [shutil.copy(slide, lab_directory)])


def test_geojson_files_and_project_hold_the_same_objects(project, slide, model, lab_directory):
    (file_result,) = qulymph.annotate(slide, model=model, out=lab_directory / "out")
    (project_result,) = qulymph.annotate(project, model=model)
    describe = """.collect { [it.class.simpleName, it.pathClass?.toString(), it.name,
        it.ROI.centroidX, it.ROI.centroidY, it.ROI.getArea(), it.measurements.values().sum(0)] }"""
    # The viewer draws the fine heatmap from its file.
    files = sorted(
        set(file_result.folder.glob("*.geojson*")) - {file_result.folder / "fine-heatmap.geojson"}
    )
    opened = run_groovy(
        "files.collectMany { PathIO.readObjects(new File(it)) }" + describe, files=files
    )
    saved = run_in_image(project, "hierarchy.getAllObjects(false)" + describe)
    feature_count = sum(len(read_features(file_result.folder, file.name)) for file in files)
    assert len(opened) == len(saved) == feature_count
    for object_key in {tuple(row[:3]) for row in opened}:
        expected = np.array([row[3:] for row in opened if tuple(row[:3]) == object_key])
        actual = np.array([row[3:] for row in saved if tuple(row[:3]) == object_key])
        nearest = KDTree(actual[:, :2]).query(expected[:, :2])[1]
        assert actual[nearest] == pytest.approx(expected, abs=0.05, rel=0.01)
    measurements, metadata, classes = run_in_image(
        project,
        "[hierarchy.rootObject.measurements, entry.metadata, project.pathClasses*.toString()]",
    )
    assert project_result.summary["subtype"] == metadata["qulymph subtype"] == "Synthetic diffuse"
    for name, probability in file_result.summary["probabilities"].items():
        assert measurements[f"qulymph probability: {name}"] == pytest.approx(probability, abs=1e-6)
    assert set(file_result.summary["cell_types"]) < set(classes)


def test_batch_continues_after_a_corrupt_slide_and_rerun_adds_no_duplicates(lab_directory, pixels):
    slides = [lab_directory / f"{name}.tif" for name in "abc"]
    for index, path in enumerate(slides):
        save_slide(path, pixels[300 + index : 600, 300:600])
    project = create_project(lab_directory / "project", slides)
    slides[1].write_bytes(slides[1].read_bytes()[:9000])
    assert "b.tif" in run_expecting_error("annotate", project)
    first = [run_in_image(project, COUNTS, index) for index in (0, 2)]
    assert first[0][0] > 100 and first[1][0] > 100
    assert not (project.parent / "data/2/data.qpdata").exists()
    rerun = run_command("annotate", project)
    redone = run_command("annotate", project, "--redo")
    assert rerun.exit_code == redone.exit_code == 1
    assert rerun.stdout.count("already current") == 2 and "already current" not in redone.stdout
    assert [run_in_image(project, COUNTS, index) for index in (0, 2)] == first
    run_in_image(project, "entry.metadata.put('Site', 'Bern'); 0", 2, save=True)
    assert [r.name for r in qulymph.annotate(project, where={"site": "bern"})] == ["c.tif"]
    assert [r.name for r in qulymph.annotate(project, names=["A*"])] == ["a.tif"]


USER_EDITS = """
    def box = { x, y, size -> ROIs.createRectangleROI(x, y, size, size) }
    def outer = PathObjects.createAnnotationObject(box(100, 100, 600), PathClass.fromString('Tumor'))
    outer.addChildObject(PathObjects.createAnnotationObject(box(200, 200, 50)))
    outer.addChildObject(cells.find { outer.ROI.contains(it.ROI.centroidX - 90, it.ROI.centroidY - 90) })
    outer.metadata.put('note', 'mine')
    hierarchy.addObject(outer)
    hierarchy.addObject(PathObjects.createDetectionObject(box(5, 5, 9)))
    hierarchy.setTMAGrid(DefaultTMAGrid.create([PathObjects.createTMACoreObject(900, 900, 200, false)], 1))
    cells[10].pathClass = PathClass.fromString('Centroblast')
    cells[11].name = 'odd one'
    hierarchy.tileObjects[7].pathClass = PathClass.fromString('Tumor')
    def region = hierarchy.annotationObjects.find { it.name ==~ /1\\. .*/ }
    region.ROI = region.ROI.translate(3, 0)
    hierarchy.removeObject(cells[1000], true)
    entry.metadata.putAll(['case': '007', 'qulymph reviewed': 'yes'])
    hierarchy.rootObject.measurements.put('Mine', 1)
    [outer, *outer.childObjects.findAll { it.annotation }, cells[11], region,
     *hierarchy.tileObjects.findAll { it.pathClass }, *hierarchy.getTMAGrid().getTMACoreList()]*.ID*.toString()
"""
OBJECTS_BY_ID = """hierarchy.getAllObjects(false).collectEntries { [it.ID.toString(),
    [it.pathClass?.toString(), it.name, it.ROI.centroidX, it.parent.ID.toString(), it.metadata]] }"""


@pytest.mark.parametrize("mpp", [None, 0.51])
def test_rerun_preserves_user_objects_and_edits(project, model, mpp):
    """Another pixel size moves every outline, as a new segmenter would."""
    qulymph.annotate(project)
    deleted = read_cell_centres(project)[1000]
    user_object_ids = run_in_image(project, USER_EDITS, save=True)
    before = run_in_image(project, OBJECTS_BY_ID)
    data = project.parent / "data/1/data.qpdata"
    data.chmod(0o666)
    (result,) = qulymph.annotate(project, model=model, mpp=mpp, redo=True)
    after = run_in_image(project, OBJECTS_BY_ID)
    assert data.stat().st_mode & 0o777 == 0o666
    assert [after[name] for name in user_object_ids] == [before[name] for name in user_object_ids]
    assert "Kept 3 objects" in result.note and "Left out 1 cells" in result.note
    centres = read_cell_centres(project)
    assert len(centres) == result.summary["cells"] + 1  # One is the user's.
    assert KDTree(centres).query(deleted)[0] > 3
    assert run_in_image(project, "cells.count { it.classification == 'Centroblast' }") == 1
    case, user_measurement, attention = run_in_image(
        project,
        """[entry.metadata['case'] + entry.metadata['qulymph reviewed'], hierarchy.rootObject.measurements['Mine'],
            hierarchy.tileObjects.sum { it.measurements['Attention: Synthetic diffuse'] ?: 0 }]""",
    )
    assert (case, user_measurement) == ("007yes", 1)
    assert attention == pytest.approx(result.summary["scores"]["Synthetic diffuse"], abs=1e-5)


def test_rerun_restores_cells_after_all_were_deleted(project):
    (first,) = qulymph.annotate(project)
    run_in_image(project, "hierarchy.removeObjects(cells, true); 0", save=True)
    qulymph.annotate(project)
    assert len(read_cell_centres(project)) == first.summary["cells"]


def test_overwritten_results_are_restored_with_a_warning(project):
    run_in_image(project, "0", save=True)
    stale = (project.parent / "data/1/data.qpdata").read_bytes()
    qulymph.annotate(project)
    (project.parent / "data/1/data.qpdata").write_bytes(stale)
    (project.parent / "data/1/summary.json").unlink()
    (again,) = qulymph.annotate(project)
    assert (
        "were missing" in again.note and len(read_cell_centres(project)) == again.summary["cells"]
    )


@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.99999])
def test_truncated_objects_are_an_error_that_changes_nothing(project, kept_fraction):
    qulymph.annotate(project)
    data = project.parent / "data/1/data.qpdata"
    data.write_bytes(truncated := data.read_bytes()[: int(kept_fraction * data.stat().st_size)])
    assert "data.qpdata" in run_expecting_error("annotate", project, "--redo")
    assert data.read_bytes() == truncated


def test_missing_slide_error_names_the_file(project, lab_directory):
    (lab_directory / "node.tif").unlink()
    assert "node.tif does not exist" in run_expecting_error("annotate", project)
    assert not (project.parent / "data/1/data.qpdata").exists()


def test_locked_project_rejects_a_second_batch(project):
    with ClosedProject(project):
        command = [sys.executable, "-m", "qulymph", "annotate", project]
        second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 1 and "another batch" in second.stderr


def test_concurrent_batches_leave_every_image_intact(slide, pixels, lab_directory):
    save_slide(lab_directory / "b.tif", pixels[300:600, 300:600])
    project = create_project(lab_directory / "two", [slide, lab_directory / "b.tif"])
    command = [sys.executable, "-m", "qulymph", "annotate", project]
    runs = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    exit_states = [
        ("another batch" in process.communicate()[1], process.returncode) for process in runs
    ]
    assert sorted(exit_states) in ([(False, 0), (True, 1)], [(False, 0)] * 2)
    for index, result in enumerate(qulymph.annotate(project)):
        assert result.skipped and len(read_cell_centres(project, index)) == result.summary["cells"]


def test_degenerate_masks_give_polygons_that_are_valid_in_qupath(tmp_path):
    mask = np.zeros((24, 32), bool)
    mask[2:6, 2:6] = mask[6:10, 6:10] = mask[18, 3:28] = True
    labels, count = ndimage.label(mask, np.ones((3, 3)))
    contours = trace_contours(labels, count, np.where(mask, 1, -1).astype("f4"), 32.0, 24.0)
    cells = CellTable(
        *contours, np.full((2, len(MEASUREMENTS)), np.nan, "f4"), np.zeros((2, 1), "f2")
    )
    write_cells(tmp_path, [(cells, np.zeros(2, "u1"))], RULE_BASED_TYPES, np.ones(2))
    valid = "PathIO.readObjects(new File(file))*.ROI*.geometry*.isValid()"
    assert run_groovy(valid, file=tmp_path / "cells-001.geojson.gz") == [True, True]


def test_a_moved_project_keeps_its_slides_model_and_results(project, lab_directory, model):
    qulymph.annotate(project, model=shutil.copytree(model, project.parent / "model"))
    moved = lab_directory.rename(lab_directory.with_name("Anderswo")) / "project" / "project.qpproj"
    (result,) = qulymph.annotate(moved)
    assert result.skipped and result.summary["subtype"] == "Synthetic diffuse"
    run_groovy("ProjectIO.loadProject(new File(path), BufferedImage).syncChanges(); 0", path=moved)
    assert not qulymph.annotate(moved, redo=True)[0].error


ROTATE = "new TransformedServerBuilder(it).rotate(RotatedImageServer.Rotation.ROTATE_{}).build()"
CROP = "new TransformedServerBuilder(it).crop(ImageRegion.createInstance(90, 40, 300, 200, 0, 0)).build()"
AFFINE_TRANSFORM = """new TransformedServerBuilder(it).transform(
    java.awt.geom.AffineTransform.getRotateInstance(0.5)).build()"""
RECALIBRATE = """it.tap { metadata = new ImageServerMetadata.Builder(metadata)
    .pixelSizeMicrons(0.45, 0.45).build() }"""
NUCLEUS_CENTROID = """
    def server = image.server
    def rgb = server.readRegion(1, 0, 0, server.width, server.height)
    def dark = []
    for (int y = 0; y < rgb.height; y++) for (int x = 0; x < rgb.width; x++) {
        def colour = new java.awt.Color(rgb.getRGB(x, y))
        if (colour.red < 144 && colour.blue > colour.red + 15) dark << [x + 0.5, y + 0.5]
    }
    dark.transpose()*.average()
"""


@pytest.mark.parametrize(
    "view", ["it", ROTATE.format(90), ROTATE.format(270), CROP, AFFINE_TRANSFORM, RECALIBRATE]
)
def test_transformed_entry_cells_use_qupath_coordinates(lab_directory, view):
    save_slide(lab_directory / "a.tif", render_nuclei((500, 320), [(203.3, 110.6)]))
    project = create_project(lab_directory / "project", [lab_directory / "a.tif"], view)
    (result,) = qulymph.annotate(project)
    assert KDTree(read_cell_centres(project)).query(run_in_image(project, NUCLEUS_CENTROID))[0] < 1
    assert result.summary["made_by"]["settings"]["mpp"][0] == (0.45 if view == RECALIBRATE else 0.5)


@pytest.mark.parametrize(("arguments", "shift"), [([], (0, 0)), (["--no-crop"], (1000, 600))])
def test_slide_with_bounds_uses_qupath_coordinates(lab_directory, data, arguments, shift):
    """QuPath's sample of a Leica slide, with a nucleus in place of its marker."""
    with (
        tifffile.TiffFile(data / "qupath_golden/offset.scn") as sample,
        tifffile.TiffWriter(lab_directory / "a.scn", bigtiff=True) as copy,
    ):
        for page in sample.pages:
            rgb = page.asarray()
            if rgb.shape[:2] == (512, 768):
                rgb = scanned = render_nuclei((768, 512), [(210, 110)])
            elif rgb.shape[:2] == (128, 192):
                rgb = np.asarray(Image.fromarray(scanned).reduce(4))
            tags = {
                key: getattr(page, key) for key in ("description", "resolution", "resolutionunit")
            }
            copy.write(rgb, tile=(256, 256), metadata=None, **tags)
    project = create_project(
        lab_directory / "project", [lab_directory / "a.scn"], arguments=arguments
    )
    qulymph.annotate(project)
    (centres,) = read_cell_centres(project)
    assert centres == pytest.approx(np.add((210, 110), shift), abs=1)


def test_external_detections_are_classified_without_replacement(project, node):
    # The type depends on the pixels too, so the large outline lies on a large nucleus.
    large_px = node.centres_um[node.cell_types == LARGE] / SYNTHETIC_MPP
    x, y = large_px[KDTree(large_px).query((560, 560))[1]].tolist()
    run_in_image(
        project,
        f"def large = {{ w, h -> ROIs.createEllipseROI({x} - w / 2, {y} - h / 2, w, h) }}\n"
        """def oval = { x, w, h -> ROIs.createEllipseROI(x, 500, w, h) }
        hierarchy.addObjects([
            PathObjects.createDetectionObject(oval(400, 11, 11)),
            PathObjects.createCellObject(large(80, 24), large(20, 20)),
            PathObjects.createDetectionObject(oval(700, 300, 300)),
            PathObjects.createDetectionObject(ROIs.createPolygonROI([20, 40, 20, 40] as double[], [20, 20, 40, 40] as double[])),
            PathObjects.createDetectionObject(oval(600, 11, 11), PathClass.fromString('Mine'))]); 0""",
        save=True,
    )
    (result,) = qulymph.annotate(project, nuclei="existing")
    classes = run_in_image(project, "cells*.pathClass.findAll()*.toString()")
    assert classes == ["Small round (by shape)", "Large (by shape)", "Mine"]
    assert result.summary["cells"] == 3 and qulymph.annotate(project, nuclei="existing")[0].skipped


def test_cells_imported_from_geojson_are_not_duplicated(project, slide, lab_directory):
    (file_result,) = qulymph.annotate(slide, out=lab_directory / "out")
    file = json.dumps(str(file_result.folder / "cells-001.geojson.gz"))
    run_in_image(project, f"hierarchy.addObjects(PathIO.readObjects(new File({file})))", save=True)
    qulymph.annotate(project)
    assert len(read_cell_centres(project)) == len(
        compute_centroids(read_features(file_result.folder, "cells*"))
    )


def test_batch_killed_while_writing_preserves_user_data(project):
    """Each run has new results to write, and is killed at a random time while it writes."""
    qulymph.annotate(project)
    user_object_ids = run_in_image(project, USER_EDITS, save=True)
    script = """if True:
        import sys, qulymph
        def progress(stage, done, total):
            if stage == "Writing to the project" and not done:
                print(flush=True)
        qulymph.annotate(sys.argv[1], mpp=float(sys.argv[2]), progress=progress)
        print(flush=True)
    """

    def start_batch_and_wait_for_write(mpp):
        batch = subprocess.Popen(
            [sys.executable, "-c", script, project, mpp], stdout=subprocess.PIPE
        )
        assert batch.stdout.readline()
        return batch

    with start_batch_and_wait_for_write("0.49") as batch:
        start = time.monotonic()
        batch.stdout.readline()
        duration = time.monotonic() - start
    for run_index, fraction in enumerate(np.random.default_rng(0).uniform(0, 1.1, 20)):
        with start_batch_and_wait_for_write(f"0.5{run_index:02}") as batch:
            time.sleep(fraction * duration)
            batch.kill()
        assert set(user_object_ids) <= set(run_in_image(project, OBJECTS_BY_ID))
        assert run_in_image(project, "entry.metadata['case']") == "007"
    assert not qulymph.annotate(project)[0].error
