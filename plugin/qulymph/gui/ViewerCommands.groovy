package qulymph.gui

import java.awt.geom.Rectangle2D
import java.nio.file.Path
import qulymph.core.QulymphException
import qulymph.core.ResultFiles
import qulymph.core.Tour
import qulymph.core.TourItem
import qupath.lib.gui.QuPathGUI
import qupath.lib.gui.tools.GuiTools
import qupath.lib.gui.viewer.QuPathViewer
import qupath.lib.images.ImageData
import qupath.lib.projects.ProjectImageEntry

/** The commands that change what the viewer shows. Call on the UI thread. */
class ViewerCommands {
    final QuPathGUI gui
    final OverlayController overlays
    SlidePanel panel

    ViewerCommands(QuPathGUI gui) {
        this.gui = gui
        overlays = new OverlayController(gui)
    }

    /** Returns the image in the active viewer. Throws if there is none. */
    ImageData requireImage() {
        if (gui.getImageData() == null)
            throw new QulymphException('No image is open; open a slide first.')
        gui.getImageData()
    }

    /** Returns the result files of the image in the active viewer. Throws if there is no image. */
    ResultFiles requireResultFiles() {
        requireImage()
        overlays.findResultFiles()
    }

    /** Updates the heatmap and the panel. Call when the active image or its results change. */
    void refreshViewer() {
        overlays.refreshOverlays()
        panel.markStale()
    }

    /** Returns the project's entry after (`step` 1) or before (`step` -1) the open one, or null. */
    ProjectImageEntry findAdjacentEntry(int step) {
        List<ProjectImageEntry> entries = gui.getProject()?.getImageList() ?: []
        int index = step + (entries && gui.getImageData() ? entries.indexOf(gui.getProject().getEntry(gui.getImageData())) : -1)
        index in 0..<entries.size() ? entries[index] : null
    }

    /** Opens the entry of `findAdjacentEntry`; with no image open, `step` 1 opens the first. */
    void openAdjacentImage(int step) { gui.openImageEntry(findAdjacentEntry(step)) }

    /** Zooms to `item`. A field shows only its counted cells, and a gallery cell nothing else. */
    void showTourItem(Tour tour, TourItem item) {
        configureOverlays(tour == Tour.GALLERY, tour == Tour.FIELDS ? requireResultFiles().countedTypes : null)
        if (tour == Tour.FIELDS)
            gui.getOverlayOptions().setShowDetections(true)
        zoomTo(item.viewBounds())
        // Dragging the view would move a selected, unlocked annotation, and that would count as a correction.
        boolean isMovable = item.object()?.isAnnotation() && !item.object().isLocked()
        requireImage().getHierarchy().getSelectionModel().setSelectedObject(isMovable ? null : item.object())
    }

    /** Draws again what `showTourItem` has hidden. */
    void endTour() { configureOverlays(false, null) }

    /** Clears the selection, and fits the image to the viewer. */
    void showWholeImage() {
        requireImage().getHierarchy().getSelectionModel().clearSelection()
        gui.getViewer().zoomToFit()
    }

    /** Opens the latest report of the image in a browser. */
    void openReport() {
        Path reportFile = requireResultFiles().findFile('report.html')
        if (reportFile == null)
            throw new QulymphException('This image has no report; analyse it first.')
        GuiTools.browseURI(reportFile.toUri())
    }

    private void configureOverlays(boolean isCellIsolated, List<String> cellClassNames) {
        overlays.cellClassNames = cellClassNames
        overlays.setCellIsolation(this, isCellIsolated)
        overlays.updateFilter()
    }

    private void zoomTo(Rectangle2D bounds) {
        QuPathViewer viewer = gui.getViewer()
        viewer.setDownsampleFactor(
                Math.max(bounds.width / viewer.getView().width, bounds.height / viewer.getView().height))
        viewer.setCenterPixelLocation(bounds.centerX, bounds.centerY)
    }
}
