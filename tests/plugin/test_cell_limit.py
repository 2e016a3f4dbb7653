import numpy as np
import pytest
import shapely
from factories import compute_centroids, read_features
from qupath_helpers import create_project, read_cell_centres, run_in_image, run_script, write_script

import qulymph
from qulymph.data.synthetic.rendering import save_slide
from qulymph.storage.settings import load_corrections

pytestmark = pytest.mark.qupath


def test_cells_over_the_limit_are_counted_and_loaded_on_demand(
    scripts, slide, tmp_path, monkeypatch
):
    all_centres = compute_centroids(
        read_features(qulymph.annotate(slide, out=tmp_path)[0].folder, "cells*")
    )
    project = create_project(tmp_path / "project", [slide])
    max_cell_count = len(all_centres) // 2
    monkeypatch.setenv("QULYMPH_MOST_CELLS", str(max_cell_count))
    boxes = [(0, 0, 1120, 1120), (0, 0, 1120, 480), (0, 640, 1120, 480)]
    setup = f"""def areas = {[list(box) for box in boxes]}.collect {{
        PathObjects.createAnnotationObject(ROIs.createRectangleROI(*it)).tap {{ area -> area.name = "Area $it" }} }}
        addObjects(areas)
    """
    first = "println Qulymph.describe(Qulymph.analyse())"
    assert "no room" in run_script(project, write_script(tmp_path, setup + first))
    inside = [
        shapely.contains_xy(shapely.box(x, y, x + w, y + h), all_centres) for x, y, w, h in boxes
    ]
    areas = "def areas = hierarchy.annotationObjects.findAll { it.name?.startsWith('Area') }.sort { it.ROI.boundsY - it.ROI.getArea() }\n"

    def check_counts(deleted=0):
        counts = run_in_image(project, areas + "areas*.measurements*.get('qulymph cells')")
        assert counts == pytest.approx(np.sum(inside, 1) - [deleted, deleted, 0], abs=1)

    assert 0 < len(read_cell_centres(project)) <= max_cell_count / 2
    check_counts()
    load = "def hierarchy = getCurrentHierarchy()\n" + areas + "Qulymph.loadCells([areas[%d]])"
    run_script(project, write_script(tmp_path, load % 1))
    assert (read_cell_centres(project)[:, 1] < 480).sum() == pytest.approx(inside[1].sum(), abs=3)
    edit = """cells.findAll { it.ROI.centroidY < 400 }[5].measurements['Mine'] = 7
        def top = cells.findAll { it.ROI.centroidY < 400 }
        top[0].pathClass = PathClass.fromString('LBC'); hierarchy.removeObject(top[1], true); 0"""
    run_in_image(project, edit, save=True)
    # The second area unloads the first, which must not count as a deletion.
    output = run_script(
        project, write_script(tmp_path, load % 2 + "; Qulymph.loadCells([areas[0]])")
    )
    assert "smaller one" in output
    run_script(project, write_script(tmp_path, load % 2))
    assert inside[2].sum() <= len(read_cell_centres(project)) <= max_cell_count
    check_counts(deleted=1)
    run_script(project, scripts / "analyse_image.groovy")
    assert sorted(c.source for c in load_corrections(project.parent).list_active()) == [
        "deleted",
        "relabelled",
    ]
    assert run_in_image(project, "cells.count { it.classification == 'LBC' }") == 1
    assert run_in_image(project, "cells.count { it.measurements['Mine'] == 7 }") == 1
    check_counts(deleted=1)


def test_parallel_batch_writes_every_image(pixels, tmp_path):
    for index in range(3):
        save_slide(tmp_path / f"{index}.tif", pixels[300 : 600 + 50 * index, 300:600])
    project = create_project(tmp_path / "project", sorted(tmp_path.glob("*.tif")))
    results = qulymph.annotate(project, workers=2)
    assert [len(read_cell_centres(project, n)) for n in range(3)] == [
        r.summary["cells"] for r in results
    ]
    assert all(result.skipped for result in qulymph.annotate(project))
