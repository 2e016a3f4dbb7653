"""A crash of the backend on one image does not stop the plugin's retraining."""

import pytest
from factories import add_corrections
from qupath_helpers import create_project, run_script, write_script

import qulymph
from qulymph.data.synthetic.rendering import save_slide

pytestmark = pytest.mark.qupath


def test_retraining_names_the_image_that_crashed_the_backend_and_commits(
    scripts, pixels, node, tmp_path
):
    slides = [tmp_path / "a.tif", tmp_path / "b.tif"]
    save_slide(slides[0], pixels[600:900, 600:900])
    save_slide(slides[1], pixels[300:600, 300:600])
    project = create_project(tmp_path / "project", slides)
    qulymph.annotate(project)
    centres_px = node.centres_um[node.cell_types == 2] / 0.5 - 300
    is_inside = ((centres_px > 20) & (centres_px < 280)).all(1)
    add_corrections(project.parent, slides[1], centres_px[is_inside][:20], "LBC")
    code = """
        getProjectEntry().metadata.put('case', 12)
        boolean shouldCrash = true
        def session = new qulymph.core.ProjectSession(project: getProject(), progress: { stage, done, total ->
            if (shouldCrash && stage == 'Adding the results to QuPath') {
                shouldCrash = false
                qulymph.core.Backend.process.destroyForcibly().waitFor()
            }
        })
        println session.retrain(null)
        println session.revertModel()
        System.exit(0)
    """
    output = run_script(project, write_script(tmp_path, code))
    assert "a.tif: qulymph's Python stopped" in output and "b.tif: " not in output
    assert "[LBC, " in output and "no model again" in output
    assert (project.parent / "qulymph/models/model-1").is_dir()
