"""The heatmaps, tours and object filter that the window shows, tested without a window."""

import json

import pytest
from factories import read_features
from qupath_helpers import run_script, write_script

pytestmark = pytest.mark.qupath

LARGE_TYPE = "Large (by shape)"
DESCRIBE_VIEWS = """
    import qulymph.core.*
    import java.awt.image.BufferedImage
    def summary = Qulymph.analyse(regionsFor: 'Small round (by shape)')
    def image = getCurrentImageData()
    def findFiles = { new ResultFiles(image, ImageSession.getResultsDirectory(getProjectEntry(), image)) }
    def files = findFiles()
    def follicle = getAnnotationObjects().find { it.name == 'Follicle 1' }
    def heatmaps = Heatmap.listLayers(files).collectEntries { layer ->
        def heatmap = new Heatmap(files, layer)
        def canvas = new BufferedImage(image.server.width, image.server.height, BufferedImage.TYPE_INT_ARGB)
        heatmap.paintTiles(canvas.createGraphics())
        int rgb = canvas.getRGB(follicle.ROI.centroidX as int, follicle.ROI.centroidY as int)
        [layer, [range: [heatmap.minValue, heatmap.maxValue], label: heatmap.scaleLabels.last(),
                 red: rgb >> 16 & 255, isPainted: rgb != 0, zeroRed: heatmap.getColour(heatmap.minValue).red]]
    }
    def tours = Tour.values().collectEntries { tour ->
        [tour.name(), tour.listItems(files).collect {
            [name: it.object().name, text: it.description(), x: it.viewBounds().centerX, objectX: it.object().ROI.centroidX] }]
    }
    def filter = new ObjectFilter(showCells: false)
    def views = [summary: summary, heatmaps: heatmaps, tours: tours, regionTypes: files.regionTypes,
        tileCount: getTileObjects().size(),
        visibleDetectionCount: getDetectionObjects().count { filter.test(it) },
        countedCellCount: getDetectionObjects().count(new ObjectFilter(cellClassNames: files.countedTypes).&test),
        isFieldVisible: filter.test(getAnnotationObjects().find { it.name == 'Field 1' })]
    Qulymph.removeResults()
    views.layersAfterRemoval = Heatmap.listLayers(findFiles())
    new File(args[0]).setText(qupath.lib.io.GsonTools.instance.toJson(views), 'UTF-8')
"""


def test_heatmaps_and_tours_follow_the_results(scripts, follicle_project, tmp_path):
    output_path = tmp_path / "views.json"
    output = run_script(follicle_project, write_script(tmp_path, DESCRIBE_VIEWS), output_path)
    assert output_path.exists(), output
    views = json.loads(output_path.read_bytes())
    summary, heatmaps, tours = views["summary"], views["heatmaps"], views["tours"]

    ranges = {layer: heatmap["range"] for layer, heatmap in heatmaps.items()}
    assert ranges == summary["heatmap_ranges"]
    share = heatmaps[f"Share: {LARGE_TYPE}"]
    assert share["isPainted"] and share["red"] < share["zeroRed"]
    assert share["label"] == f"{share['range'][1]:g}%"
    assert heatmaps["Nuclear size: mean area µm^2"]["label"].endswith(" µm²")
    assert views["layersAfterRemoval"] == []
    # Fine tiles would count as detections in the user's annotations.
    patch_tiles = read_features(follicle_project.parent / "data/1/qulymph", "heatmap.geojson")
    assert views["tileCount"] == len(patch_tiles)
    assert (views["visibleDetectionCount"], views["isFieldVisible"]) == (0, False)
    assert views["countedCellCount"] == summary["cell_types"][LARGE_TYPE]

    assert views["regionTypes"] == ["Small round (by shape)"]
    for item, region in zip(tours["REGIONS"], summary["regions"], strict=True):
        assert region["sentence"] in item["text"]
    expected_names = [f"Follicle {follicle['number']:.0f}" for follicle in summary["follicles"]]
    assert [item["name"] for item in tours["FOLLICLES"]] == expected_names
    follicle_sentences = [follicle["sentence"] for follicle in summary["follicles"]]
    assert [item["text"] for item in tours["FOLLICLES"]] == follicle_sentences
    assert len(tours["FIELDS"]) == sum(follicle["counted"] for follicle in summary["follicles"])
    for item, cell in zip(tours["GALLERY"], summary["gallery"], strict=True):
        assert item["text"] == cell["sentence"]
        assert [item["x"], item["objectX"]] == pytest.approx([cell["x"]] * 2, abs=1)
