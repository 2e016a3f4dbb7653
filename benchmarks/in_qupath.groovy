// Times the plugin's own code path. Open a slide of at least 3 x 3 mm with tissue at its centre and run
// this in the Script editor. It removes qulymph's results from the image, so use a temporary project.
import qulymph.core.AnalysisRegion
import qulymph.core.Hosts
import qulymph.core.ImageSession
import qulymph.core.ResultImporter
import qupath.lib.objects.hierarchy.events.PathObjectHierarchyListener

def image = getCurrentImageData()
def server = image.getServer()
double squareSizePx = 1000 / server.getPixelCalibration().getAveragedPixelSizeMicrons()

// Analyses `region` without the cache. Returns the cell count and three durations in seconds: in total,
// from the start of the backend's last stage to the end, and until the first objects are imported.
def timeAnalysis = { AnalysisRegion region ->
    long startTime = System.nanoTime()
    long transferStartTime = 0
    long firstImportTime = 0
    def listener = { firstImportTime = firstImportTime ?: System.nanoTime() } as PathObjectHierarchyListener
    def recordTransferStart = { stage, completedCount, totalCount ->
        if (stage == 'Writing cells' && completedCount == 0)
            transferStartTime = System.nanoTime()
    }
    image.getHierarchy().addListener(listener)
    def summary = new ImageSession(project: getProject(), entry: getProjectEntry(), findOpenImage: { image },
            region: region, redo: true, progress: recordTransferStart).analyse()
    // The viewer's first query of the new objects builds the spatial index.
    image.getHierarchy().getAllDetectionsForRegion(ImageRegion.createInstance(0, 0, 1, 1, 0, 0))
    image.getHierarchy().removeListener(listener)
    long endTime = System.nanoTime()
    [cellCount: summary.cells as int,
     totalSeconds: (endTime - startTime) / 1e9d,
     transferSeconds: (endTime - transferStartTime) / 1e9d,
     firstImportSeconds: (firstImportTime - startTime) / 1e9d]
}

Hosts.current.runOnUiThread { ResultImporter.removeResults(image) }
[[-1, -1], [0, -1], [-1, 0], [0, 0]].eachWithIndex { offset, index ->
    double x = server.width / 2 + offset[0] * squareSizePx
    double y = server.height / 2 + offset[1] * squareSizePx
    def square = PathObjects.createAnnotationObject(ROIs.createRectangleROI(x, y, squareSizePx, squareSizePx))
    def timing = timeAnalysis(AnalysisRegion.fromAreas([square]))
    println String.format('1 mm^2, %s use: %,d cells after %.1f s, all after %.1f s',
            index == 0 ? 'first' : 'later', timing.cellCount, timing.firstImportSeconds, timing.totalSeconds)
}
Hosts.current.runOnUiThread { ResultImporter.removeResults(image) }
['new', 'rerun'].each { runName ->
    def timing = timeAnalysis(AnalysisRegion.FULL_IMAGE)
    println String.format('Whole image, %s: %,d cells in %.1f s; %.1f s per 100,000 cells to import them',
            runName, timing.cellCount, timing.totalSeconds, timing.transferSeconds * 1e5d / timing.cellCount)
}
