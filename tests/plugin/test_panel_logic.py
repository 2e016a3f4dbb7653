"""The state and the next step that the panel shows, tested without a window."""

import json

import pytest
from qupath_helpers import create_project, run_script, write_script
from stored_samples import extract_archive

pytestmark = pytest.mark.qupath

HELPERS = """
    import qulymph.core.*
    def image = getCurrentImageData()
    def states = [:]
    def recordState = { String name ->
        def project = ProjectState.read(getProject())
        def slide = new SlideState(new ResultFiles(image, ImageSession.getResultsDirectory(getProjectEntry(), image)), project)
        states[name] = [steps: NextStep.listApplicable(project, slide)*.name(), analysis: slide.describeAnalysis(),
            warnings: slide.listWarnings(), subtype: slide.describeSubtype(), reasons: slide.listSubtypeReasons(),
            model: slide.describeModel(), counts: slide.listCellCounts(), summary: slide.summary,
            metadataKeys: getProjectEntry().metadata.keySet().toList(),
            measurementNames: image.hierarchy.rootObject.measurementList.names.toList()]
        new File(args[0]).setText(qupath.lib.io.GsonTools.instance.toJson(states), 'UTF-8')
    }
"""


def record_states(project, code, tmp_path, *arguments):
    output_path = tmp_path / "states.json"
    script = write_script(tmp_path, HELPERS + code + "\nrecordState('end')")
    output = run_script(project, script, output_path, *arguments)
    states = json.loads(output_path.read_bytes()) if output_path.exists() else {}
    assert "end" in states, output
    return states


def test_next_step_follows_analysis_corrections_and_diagnoses(scripts, slide, tmp_path):
    code = """
        recordState('new')
        Qulymph.analyse()
        recordState('analysed')
        getDetectionObjects().findAll { it.classification == 'Large (by shape)' }.take(12)*.setClassification('LBC')
        recordState('relabelled')
        Qulymph.confirm([])
        recordState('stored')
        Qulymph.retrain()
        recordState('retrained')
        getProjectEntry().metadata.put('Diagnosis ', 'FL')
        getProject().addImage(image.serverBuilder).metadata.put('diagnosis', 'DLBCL')
        recordState('diagnosed')
        setPixelSizeMicrons(0.25, 0.25)
    """
    states = record_states(create_project(tmp_path / "project", [slide]), code, tmp_path)
    assert {name: state["steps"][0] for name, state in states.items()} == {
        "new": "ANALYSE_IMAGE",
        "analysed": "REVIEW_CELLS",
        "relabelled": "RETRAIN",
        "stored": "RETRAIN",
        "retrained": "ENTER_DIAGNOSES",
        "diagnosed": "MEASURE_ACCURACY",
        "end": "ANALYSE_IMAGE",
    }
    analysed = states["analysed"]
    assert analysed["analysis"].startswith(f"{analysed['summary']['cells']:,.0f} cells in ")
    counts = {name: int(count.replace(",", "")) for name, count, _ in analysed["counts"]}
    assert counts == {name: n for name, n in analysed["summary"]["cell_types"].items() if n}
    assert analysed["warnings"] == states["retrained"]["warnings"] == []
    assert states["end"]["warnings"] == ["The pixel size has changed since the analysis."]


def test_subtype_is_shown_with_its_limits_until_the_model_changes(scripts, model, tmp_path):
    code = """
        def session = new ProjectSession(project: getProject())
        session.useModel(args[1])
        Qulymph.analyse()
        recordState('called')
        session.useModel(null)
        recordState('outdated')
        Qulymph.analyse()
    """
    project = create_project(tmp_path / "project", [model.parent / "slides/case-02.tif"])
    states = record_states(project, code, tmp_path, model)
    called, summary = states["called"], states["called"]["summary"]
    probability = summary["probabilities"][summary["subtype"]]
    assert called["subtype"] == f"{summary['subtype']}, {probability:.0%}"
    assert called["steps"] == ["SHOW_EVIDENCE"]
    assert "18 synthetic cases" in called["model"]
    assert called["warnings"] == summary["model_notes"] != []
    assert "qulymph model note" in called["metadataKeys"]
    assert "qulymph probabilities unreliable" in called["measurementNames"]

    assert "not made with the project's current model" in states["outdated"]["warnings"][0]
    assert states["outdated"]["steps"][0] == "ANALYSE_IMAGE"
    end = states["end"]
    assert "subtype" not in end
    assert end["warnings"] == end["metadataKeys"] == []
    assert "qulymph probabilities unreliable" not in end["measurementNames"]


def test_results_of_an_earlier_release_are_shown(scripts, tmp_path):
    extract_archive("project-0.4.0", tmp_path)
    state = record_states(tmp_path / "project/project.qpproj", "", tmp_path)["end"]
    assert state["analysis"].startswith(f"{state['summary']['cells']:,.0f} cells in ")
    assert state["counts"] and state["warnings"] == []
