package qulymph.gui

import java.awt.geom.Point2D
import javafx.event.EventHandler
import javafx.scene.input.MouseButton
import javafx.scene.input.MouseEvent
import qulymph.core.ImageSession
import qupath.lib.gui.QuPathGUI
import qupath.lib.gui.viewer.QuPathViewer
import qupath.lib.gui.viewer.tools.PathTools
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass

/** While enabled, a click on the session's image with the Move tool adds the nucleus there. Call on the UI thread. */
class NucleusClickHandler implements EventHandler<MouseEvent> {
    /** Returns the class of the next nucleus, or null for none. */
    Closure<PathClass> getLabel = { null }
    /** Receives the annotation of each nucleus once it is stored. */
    Closure onAdded = {}

    private final QuPathGUI gui
    private final QuPathViewer viewer
    private final ImageSession session
    private final ImageData image

    NucleusClickHandler(QuPathGUI gui, ImageSession session) {
        this.gui = gui
        this.session = session
        viewer = gui.getViewer()
        image = viewer.getImageData()
    }

    /** Starts or stops listening. Starting selects the Move tool, since the others draw on a click. */
    void setEnabled(boolean isEnabled) {
        viewer.getView().removeEventFilter(MouseEvent.MOUSE_CLICKED, this)
        if (isEnabled) {
            viewer.getView().addEventFilter(MouseEvent.MOUSE_CLICKED, this)
            gui.getToolManager().setSelectedTool(PathTools.MOVE)
        }
    }

    @Override
    void handle(MouseEvent event) {
        boolean isSingleClick = event.button == MouseButton.PRIMARY && event.clickCount == 1 && event.stillSincePress
        if (!isSingleClick || viewer.getActiveTool() != PathTools.MOVE || !image.is(viewer.getImageData()))
            return
        Point2D position = viewer.componentPointToImagePoint(event.x, event.y, null, false)
        Alerts.runReportingErrors {
            PathClass label = getLabel.call()
            BackgroundTask.start('Outlining the nucleus', { session.addNucleus(position.x, position.y, label) }) {
                PathObject annotation -> onAdded.call(annotation)
            }
        }
    }
}
