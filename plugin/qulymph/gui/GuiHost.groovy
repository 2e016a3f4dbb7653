package qulymph.gui

import java.awt.image.BufferedImage
import java.util.concurrent.Callable
import java.util.concurrent.ExecutionException
import java.util.concurrent.FutureTask
import javafx.application.Platform
import qulymph.core.Host
import qupath.lib.gui.QuPathGUI
import qupath.lib.images.ImageData
import qupath.lib.objects.classes.PathClass
import qupath.lib.projects.Project
import qupath.lib.projects.ProjectImageEntry

/** The `Host` of QuPath's window. */
class GuiHost implements Host {
    final QuPathGUI gui

    GuiHost(QuPathGUI gui) { this.gui = gui }

    @Override
    boolean hasWindow() { true }

    @Override
    Object runOnUiThread(Closure action) {
        if (Platform.isFxApplicationThread())
            return action()
        FutureTask task = new FutureTask(action as Callable)
        Platform.runLater(task)
        try {
            task.get()
        } catch (ExecutionException error) {
            throw error.cause
        }
    }

    @Override
    void addClasses(Project<BufferedImage> project, List<PathClass> classes) {
        gui.getAvailablePathClasses().addAll(classes - gui.getAvailablePathClasses())
    }

    @Override
    ImageData<BufferedImage> findOpenImage(ProjectImageEntry<BufferedImage> entry) {
        runOnUiThread {
            gui.getAllViewers()*.getImageData().find { it != null && gui.getProject()?.getEntry(it).is(entry) }
        }
    }

    @Override
    Integer findViewedPlane(ImageData<BufferedImage> image) {
        runOnUiThread {
            [gui.getViewer(), *gui.getAllViewers()].find { it?.getImageData().is(image) }?.getZPosition()
        }
    }

    @Override
    void clearUndoHistory() {
        // The manager's clear() fails once an image has too many objects for Undo.
        gui.getAllViewers().each { gui.getUndoRedoManager().imageDataChanged(it, it.getImageData(), it.getImageData()) }
    }

    @Override
    void showWarnings(List<String> warnings) { BackgroundTask.showWarnings(warnings) }
}
