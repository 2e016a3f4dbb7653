// Times opening an analysed image, showing a heatmap and loading the cells in view. Open the project
// but no image, and run this in the Script editor. It uses the project's first image.
import qulymph.core.AnalysisRegion
import qulymph.core.Hosts
import qulymph.core.ImageSession
import qulymph.gui.ViewerCommands
import qupath.lib.gui.QuPathGUI
import qupath.lib.roi.GeometryTools

def gui = QuPathGUI.getInstance()
def entry = gui.getProject().getImageList()[0]
def viewerCommands = new ViewerCommands(gui)

// Prints the time from the start of `operation` until the viewer has been repainted.
def timeOperation = { String name, Closure operation ->
    long startTime = System.nanoTime()
    operation()
    Hosts.current.runOnUiThread {
        gui.getViewer().repaintEntireImage()
        gui.getViewer().getView().snapshot(null, null)
    }
    System.out.println(String.format('%s: %.1f s', name, (System.nanoTime() - startTime) / 1e9d))
}

timeOperation('Opening') { Hosts.current.runOnUiThread { gui.openImageEntry(entry) } }
timeOperation('A heatmap') {
    Hosts.current.runOnUiThread { viewerCommands.showHeatmap(viewerCommands.listHeatmapLayers()[0]) }
}
def image = gui.getImageData()
def tiles = image.getHierarchy().getTileObjects().sort(false) { it.getID() }
double squareSizePx = 1000 / image.getServer().getPixelCalibration().getAveragedPixelSizeMicrons()
[0.4, 0.6].each { fraction ->
    def tileRoi = tiles[(int) (fraction * tiles.size())].getROI()
    def square = GeometryTools.createRectangle(tileRoi.boundsX, tileRoi.boundsY, squareSizePx, squareSizePx)
    timeOperation('Loading 1 mm^2') {
        def session = new ImageSession(project: gui.getProject(), entry: entry, findOpenImage: { image })
        session.loadCells(AnalysisRegion.fromGeometry(square))
    }
}
System.gc()
long usedHeapBytes = Runtime.runtime.totalMemory() - Runtime.runtime.freeMemory()
System.out.println(String.format('%,d objects in %.2f GB', image.getHierarchy().nObjects(), usedHeapBytes / 1e9d))
