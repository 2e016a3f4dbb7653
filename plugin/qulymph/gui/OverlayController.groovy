package qulymph.gui

import java.awt.geom.Point2D
import javafx.beans.InvalidationListener
import javafx.event.EventHandler
import javafx.scene.input.MouseEvent
import qulymph.core.Heatmap
import qulymph.core.ImageSession
import qulymph.core.ObjectFilter
import qulymph.core.ResultFiles
import qupath.lib.gui.QuPathGUI
import qupath.lib.gui.viewer.OverlayOptions
import qupath.lib.gui.viewer.QuPathViewer
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject

/** Controls which of qulymph's objects, and which heatmap, the viewers draw. Call on the UI thread. */
class OverlayController {
    // The options of the panel. Call `updateFilter` after changing one.
    boolean showCells = true
    boolean showCompartments = true
    boolean showFields
    /** If not null, only cells of these classes are drawn. */
    List<String> cellClassNames
    /** Called after each `showHeatmap`. */
    Closure onHeatmapChanged = {}
    final HeatmapOverlay heatmapOverlay = new HeatmapOverlay()

    private final QuPathGUI gui
    private final EventHandler<MouseEvent> clickHandler = { MouseEvent event -> skipHiddenSelection(event) }
    private String selectedLayer
    /** The dialogs and tours that are showing a single cell. */
    private final Set<Object> isolationOwners = []
    /** The user's "Fill detections" while a cell is isolated. */
    private boolean savedFillDetections

    OverlayController(QuPathGUI gui) {
        this.gui = gui
        gui.getOverlayOptions().measurementMapperProperty().addListener({ updateFilter() } as InvalidationListener)
    }

    /** Returns the result files of the image in the active viewer, or null if there is no image. */
    ResultFiles findResultFiles() {
        ImageData image = gui.getImageData()
        image == null ? null : new ResultFiles(
                image, ImageSession.getResultsDirectory(gui.getProject()?.getEntry(image), image))
    }

    /** Returns the name of the selected heatmap layer, or null. */
    String getHeatmapLayer() { selectedLayer }

    /** Shows the heatmap of `layer`. Hides the heatmap if `layer` is null or the image does not have it. */
    void showHeatmap(String layer) {
        ResultFiles files = layer ? findResultFiles() : null
        String newLayer = files != null && layer in Heatmap.listLayers(files) ? layer : null
        // The outlines of a whole slide's cells would cover the heatmap.
        if ((newLayer == null) != (selectedLayer == null))
            showCells = newLayer == null
        selectedLayer = newLayer
        heatmapOverlay.hideHeatmap()
        if (selectedLayer && !isolationOwners)
            heatmapOverlay.showHeatmap(gui.getViewer(), new Heatmap(files, selectedLayer))
        updateFilter()
        onHeatmapChanged()
    }

    /** Reads the heatmap again. Call when the active image or its results change. */
    void refreshOverlays() {
        gui.getViewer()?.getView()?.with {
            removeEventFilter(MouseEvent.MOUSE_CLICKED, clickHandler)
            addEventFilter(MouseEvent.MOUSE_CLICKED, clickHandler)
        }
        showHeatmap(selectedLayer)
    }

    /** While `isIsolated` is true for any `owner`, only the outline of the selected cell is drawn. */
    void setCellIsolation(Object owner, boolean isIsolated) {
        boolean wasIsolated = isolationOwners as boolean
        isIsolated ? isolationOwners.add(owner) : isolationOwners.remove(owner)
        if (wasIsolated == isolationOwners as boolean)
            return
        OverlayOptions options = gui.getOverlayOptions()
        if (isIsolated)
            savedFillDetections = options.getFillDetections()
        options.setFillDetections(!isIsolated && savedFillDetections)
        showHeatmap(selectedLayer)
    }

    /** Applies the options to the viewers, unless a script has set its own predicate. */
    void updateFilter() {
        OverlayOptions options = gui.getOverlayOptions()
        boolean hasMeasurementMap = options.getMeasurementMapper() != null
        if (options.getShowObjectPredicate() != null && !(options.getShowObjectPredicate() instanceof ObjectFilter))
            return
        boolean isIsolated = isolationOwners as boolean
        ObjectFilter filter = new ObjectFilter(
                showTiles: !isIsolated && hasMeasurementMap,
                showCells: !isIsolated && showCells,
                cellClassNames: isIsolated ? null : cellClassNames,
                showCompartments: !isIsolated && showCompartments,
                showFields: !isIsolated && showFields,
                showRegions: !isIsolated)
        // Each new predicate repaints every cell.
        if (filter != options.getShowObjectPredicate())
            options.setShowObjectPredicate(filter)
    }

    /** QuPath's double click also selects hidden objects, such as the tile over a follicle. */
    private void skipHiddenSelection(MouseEvent event) {
        QuPathViewer viewer = gui.getViewer()
        Object filter = gui.getOverlayOptions().getShowObjectPredicate()
        PathObject selectedObject = viewer.getSelectedObject()
        if (event.clickCount < 2 || isolationOwners || selectedObject == null || !(filter instanceof ObjectFilter))
            return
        if (!filter.test(selectedObject)) {
            Point2D position = viewer.componentPointToImagePoint(event.x, event.y, null, false)
            viewer.setSelectedObject(
                    filter.findObjectAt(viewer.getHierarchy(), position.x, position.y, viewer.getZPosition()))
        }
    }
}
