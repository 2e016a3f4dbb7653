"""Only manual changes are labels, and a label is withdrawn with the annotation that gave it."""

import shutil
from collections import Counter

import pytest
from qupath_helpers import create_project, run_groovy, run_in_image, run_script, write_script

import qulymph
from qulymph.data.synthetic.rendering import save_slide

pytestmark = pytest.mark.qupath

GROOVY_HELPERS = """
    def parseClass = { it ? PathClass.fromString(it) : null }
    def buildThreshold = { int aboveCount, String above, String below = null ->
        new qupath.lib.classifiers.object.ObjectClassifiers.ClassifyByMeasurementBuilder('Area µm^2')
            .threshold(cells*.measurements*.get('Area µm^2').sort()[-aboveCount - 1])
            .above(parseClass(above)).tap { if (below) it.belowEquals(below) }.filter(PathObjectFilter.DETECTIONS_ALL).build()
    }
    def runClassifier = { classifier, boolean reset = true ->
        def objects = classifier.getCompatibleObjects(image)
        classifier.classifyObjects(image, objects, reset)
        hierarchy.fireObjectClassificationsChangedEvent(classifier, objects)
    }
    // Writes only the class names, since QuPath needs OpenCV to serialise a complete classifier.
    def saveClassifier = { name, classifier ->
        def file = project.path.resolveSibling("classifiers/object_classifiers/${name}.json").toFile()
        file.parentFile.mkdirs()
        file.text = GsonTools.instance.toJson([object_classifier_type: 'SimpleClassifier', pathClasses: classifier.pathClasses])
    }
    def addStep = { name, script -> image.historyWorkflow.addStep(new qupath.lib.plugins.workflow.DefaultScriptableWorkflowStep(name, script)) }
    def labelFiveCells = { name -> cells[100..104].each { it.classification = name } }
    def addAnnotation = { roi, name -> PathObjects.createAnnotationObject(roi, parseClass(name)).tap { hierarchy.addObject(it) } }
    def createPoints = { range -> ROIs.createPointsROI(cells[range].collect {
        new qupath.lib.geom.Point2(it.ROI.centroidX + 1, it.ROI.centroidY) }, ImagePlane.defaultPlane) }
    def findPoints = { hierarchy.annotationObjects.find { it.ROI.isPoint() } }
"""
# A thresholder's output image, in which a strip on the left has the class LBC.
CLASSIFY_BY_CENTROID = """
    def mask = new BufferedImage(image.server.width, image.server.height, BufferedImage.TYPE_BYTE_GRAY)
    mask.createGraphics().fillRect(0, 0, (int) cells[20].ROI.centroidX, mask.height)
    def output = new WrappedBufferedImageServer('mask', mask)
    output.metadata = new ImageServerMetadata.Builder(output.metadata).channelType(ImageServerMetadata.ChannelType.CLASSIFICATION)
        .classificationLabels([0: parseClass('Background'), 255: parseClass('LBC')]).build()
    qupath.opencv.ml.pixel.PixelClassifierTools.classifyObjectsByCentroid(output, hierarchy.detectionObjects, true)
"""
RUN_SAVED_CLASSIFIER = """
    def classifier = buildThreshold(12, 'LBC')
    saveClassifier('Large cells', classifier)
    runClassifier(classifier)
    addStep('Run object classifier', 'runObjectClassifier("Large cells")')
"""
RESET_CLASSES = "qupath.lib.scripting.QP.resetClassifications(hierarchy, PathDetectionObject);"
SET_INTENSITY_CLASSES = (
    "PathObjectTools.setIntensityClassifications(cells, 'Area µm^2', 20d, 30d, 40d);"
)


@pytest.fixture(scope="module")
def analysed_project(pixels, tmp_path_factory):
    """A project with one small analysed image. Tests modify only copies of it."""
    directory = tmp_path_factory.mktemp("labels")
    save_slide(directory / "crop.tif", pixels[300:840, 300:840])
    project = create_project(directory / "project", [directory / "crop.tif"])
    qulymph.annotate(project)
    return project


def copy_project(project, directory):
    """Copy `project` to `directory`, and return the path of the new project file."""
    return shutil.copytree(project.parent, directory) / project.name


@pytest.fixture
def project(analysed_project, tmp_path):
    """A copy of `analysed_project`."""
    return copy_project(analysed_project, tmp_path / "project")


def edit_image(project, code, index=0):
    """Run `code`, which can use GROOVY_HELPERS, on entry `index`, and save the image."""
    run_in_image(project, f"{GROOVY_HELPERS}\n{code}\n0", index, save=True)


def count_labels(project):
    """Collect the project's edits, and return the number of active corrections by label."""
    return Counter(correction.label for correction in qulymph.corrections(project).active)


@pytest.mark.parametrize(
    ("code", "expected_counts"),
    [
        ("runClassifier(buildThreshold(12, 'LBC'), false)", {}),
        ("runClassifier(buildThreshold(12, 'LBC'))", {}),
        ("runClassifier(buildThreshold(12, 'LBC', 'RM'))", {}),
        (
            "runClassifier(qupath.lib.classifiers.object.ObjectClassifiers.createCompositeClassifier("
            "buildThreshold(30, 'LBC'), buildThreshold(8, 'Huge')))",
            {},
        ),
        (CLASSIFY_BY_CENTROID, {}),
        (RESET_CLASSES, {}),
        ("labelFiveCells('CC'); runClassifier(buildThreshold(500, 'LBC'), false)", {"CC": 5}),
        ("runClassifier(buildThreshold(12, 'LBC'), false); labelFiveCells('LBC')", {"LBC": 5}),
        ("runClassifier(buildThreshold(12, 'LBC', 'RM')); labelFiveCells('CC')", {"CC": 5}),
        ("cells.each { it.setPathClass(parseClass('RM'), 0.8) }; labelFiveCells('RM')", {"RM": 5}),
        ("labelFiveCells('CC');" + SET_INTENSITY_CLASSES, {"CC": 5}),
        (RUN_SAVED_CLASSIFIER + "labelFiveCells('CC')", {"CC": 5}),
        (RESET_CLASSES + "addStep('Reset classifications', ''); labelFiveCells('CC')", {"CC": 5}),
    ],
    ids=[
        "derived",
        "few above",
        "above and below",
        "composite",
        "by centroid",
        "reset",
        "before derived",
        "after derived",
        "after threshold",
        "after probabilities",
        "before intensity",
        "after saved",
        "after reset",
    ],
)
def test_scan_ignores_classifier_output_and_keeps_manual_labels(project, code, expected_counts):
    edit_image(project, code)
    assert count_labels(project) == expected_counts
    # The output is now recorded as automatic, so a later label counts even in one of its classes.
    edit_image(project, "cells[200..202].each { it.classification = 'Huge' }")
    assert count_labels(project) == expected_counts | {"Huge": 3}


def test_scan_ignores_saved_classifier_that_changes_few_cells(project, caplog):
    edit_image(
        project,
        """def classifier = buildThreshold(12, 'LBC')
        saveClassifier('Large cells', classifier)
        classifier.classifyObjects(image, cells.toSorted { it.measurements['Area µm^2'] }.takeRight(6), true)
        addStep('Run object classifier', 'runObjectClassifier("Large cells")')
        labelFiveCells('CC')""",
    )
    assert count_labels(project) == {"CC": 5}
    assert "6 cells have a class that a classifier" in caplog.text


def test_class_change_log_keeps_any_number_of_manual_labels(scripts, project, tmp_path):
    code = f"""
        import qupath.lib.objects.*
        def image = getCurrentImageData(), hierarchy = image.hierarchy
        def cells = hierarchy.detectionObjects.findAll {{ !it.tile }}.sort {{ it.ROI.centroidX }}
        {GROOVY_HELPERS}
        qulymph.core.ClassChangeLog.attach(image) {{ it.run() }}
        def tool = qupath.lib.gui.viewer.tools.handlers.PathToolEventHandlers.createRectangleEventHandler()
        def autoSet = {{ objects, name ->
            objects.each {{ it.classification = name }}
            hierarchy.fireObjectClassificationsChangedEvent(tool, objects)
        }}
        autoSet(cells[0..<400], 'RM')
        def snapshot = new ByteArrayOutputStream()
        snapshot.withObjectOutputStream {{ it.writeObject(hierarchy) }}
        autoSet(cells[390..<410], 'Undone')
        hierarchy.setHierarchy(new ObjectInputStream(new ByteArrayInputStream(snapshot.toByteArray())).readObject())
        cells = hierarchy.detectionObjects.findAll {{ !it.tile }}.sort {{ it.ROI.centroidX }}
        runClassifier(buildThreshold(12, 'LBC'))
        autoSet(cells.findAll {{ it.pathClass == null }}.takeRight(5), 'LBC')
        println 'Assertions passed'
    """
    assert "Assertions passed" in run_script(project, write_script(tmp_path, code))
    assert count_labels(project) == {"RM": 400, "LBC": 5}


def test_deleting_or_reclassifying_annotation_withdraws_its_labels(project):
    edit_image(
        project,
        """addAnnotation(createPoints(10..13), 'CC')
        addAnnotation(ROIs.createEllipseROI(300, 300, 16, 14), 'LBC').name = 'nucleus'
        cells[50].classification = 'RM'""",
    )
    assert count_labels(project) == {"CC": 4, "LBC": 1, "RM": 1}
    data_file = project.parent / "data/1/data.qpdata"
    saved_bytes = data_file.read_bytes()
    edit_image(project, "findPoints().classification = 'RM'")
    assert count_labels(project) == {"LBC": 1, "RM": 5}
    edit_image(project, "findPoints().classification = 'Tumor'")
    assert count_labels(project) == {"LBC": 1, "RM": 1}
    edit_image(project, "hierarchy.removeObjects(hierarchy.annotationObjects, true)")
    assert qulymph.annotate(project)[0].summary["corrections"]["labelled"] == 1

    data_file.write_bytes(saved_bytes)
    assert count_labels(project) == {"CC": 4, "LBC": 1, "RM": 1}
    # An explicitly withdrawn label stays withdrawn, although its annotation exists.
    active_corrections = qulymph.corrections(project).active
    point_correction = next(
        correction for correction in active_corrections if correction.label == "CC"
    )
    qulymph.corrections(project, withdraw=[point_correction.id])
    edit_image(project, "")
    assert count_labels(project) == {"CC": 3, "LBC": 1, "RM": 1}


def test_area_labels_return_after_undo_or_closing_without_saving(scripts, project, tmp_path):
    code = """
        def countCorrected = { getDetectionObjects().findAll { it.measurements['Corrected'] }.countBy { it.classification } }
        def area = PathObjects.createAnnotationObject(ROIs.createRectangleROI(200, 200, 100, 100), getPathClass('Custom'))
        addObject(area)
        Qulymph.labelCells([area])
        int cellCount = countCorrected().Custom
        def cells = getDetectionObjects().findAll { it.classification == 'Custom' }
        cells[0].classification = 'CC'
        Qulymph.confirm([cells[1]])
        removeObject(area)
        Qulymph.analyse()
        assert countCorrected() == [CC: 1, Custom: 1]
        addObject(area)
        Qulymph.analyse()
        assert countCorrected() == [CC: 1, Custom: cellCount - 1]
        println 'Assertions passed'
    """
    assert "Assertions passed" in run_script(project, write_script(tmp_path, code))
    expected_counts = count_labels(project)
    # An open image loses the area and gains a point, and is closed without saving.
    code = """
        def entry = getProjectEntry(), image = entry.readImageData()
        image.hierarchy.removeObjects(image.hierarchy.annotationObjects, true)
        image.hierarchy.addObject(PathObjects.createAnnotationObject(ROIs.createPointsROI(50.5, 60.5, ImagePlane.defaultPlane), getPathClass('LBC')))
        new qulymph.core.ImageSession(project: getProject(), entry: entry, findOpenImage: { image }).syncCorrections()
        println 'Assertions passed'
        System.exit(0)
    """
    assert "Assertions passed" in run_script(project, write_script(tmp_path, code))
    assert count_labels(project) == expected_counts | {"LBC": 1}


def test_annotation_removal_keeps_merged_and_duplicate_entry_labels(project, tmp_path):
    edit_image(project, "addAnnotation(createPoints(10..13), 'CC')")
    assert count_labels(project) == {"CC": 4}
    other_project = copy_project(project, tmp_path / "other")
    edit_image(other_project, "findPoints().ROI = createPoints(10..15)")
    edit_image(other_project, "addAnnotation(createPoints(30..32), 'RM')")
    qulymph.corrections(project, merge=other_project)
    run_groovy(
        """def project = ProjectIO.loadProject(new File(path), BufferedImage)
        project.addDuplicate(project.imageList[0], true)
        project.syncChanges()
        0""",
        path=project,
    )
    edit_image(project, "")
    edit_image(project, "hierarchy.removeObject(findPoints(), true)", index=1)
    assert count_labels(project) == {"CC": 6, "RM": 3}
    edit_image(project, "hierarchy.removeObject(findPoints(), true)")
    assert count_labels(project) == {"CC": 2, "RM": 3}


def test_plugin_retraining_rolls_back_on_cancel_and_skips_corrupt_image(
    scripts, pixels, project, tmp_path
):
    other_slide = tmp_path / "other.tif"
    save_slide(other_slide, pixels[600:900, 600:900])
    run_in_image(
        project,
        f"project.addImage(ImageServers.buildServer(new URI('{other_slide.as_uri()}')).builder)"
        ".imageName = 'other'",
        save=True,
    )
    qulymph.annotate(project)
    edit_image(
        project,
        "cells.findAll { it.classification.startsWith('Large') }.take(20).each { it.classification = 'LBC' }",
    )
    code = """
        if (getProjectEntry().imageName == 'other')
            return
        def image = getCurrentImageData(), entry = getProjectEntry()
        def countLbc = { image.hierarchy.detectionObjects.count { it.classification == 'LBC' } }
        def session = new qulymph.core.ProjectSession(project: getProject(),
            findOpenImage: { otherEntry -> otherEntry.is(entry) ? image : null },
            progress: { stage, completedCount, totalCount ->
                if (countLbc() > 20) {
                    qulymph.core.Backend.stop()
                    throw new java.util.concurrent.CancellationException()
                }
            })
        try {
            session.retrain(null)
        } catch (java.util.concurrent.CancellationException ignored) {
            def fileNames = getProject().path.resolveSibling('qulymph').toFile().list()
            assert countLbc() == 20 && !('models' in fileNames) && !('settings.json' in fileNames)
            println 'Cancelled cleanly'
        }
        getProject().imageList[1].entryPath.resolve('data.qpdata').toFile().with { it.bytes = it.bytes[0..999] as byte[] }
        println Qulymph.retrain()
        assert countLbc() > 30
        println 'Assertions passed'
        System.exit(0)
    """
    output = run_script(project, write_script(tmp_path, code))
    assert "Cancelled cleanly" in output
    assert "Assertions passed" in output
    assert "truncated" in output
    assert [path.name for path in (project.parent / "qulymph/models").iterdir()] == ["model-1"]

    with pytest.raises(qulymph.SlidesFailed, match="truncated") as exception_info:
        qulymph.retrain(project)
    assert [bool(result.error) for result in exception_info.value.results] == [True, False]
    assert (project.parent / "qulymph/models/model-2").is_dir()
