package qulymph.gui

import javafx.application.Platform
import javafx.beans.value.ChangeListener
import javafx.scene.control.Alert
import qulymph.core.Hosts
import qulymph.core.ProjectLock
import qulymph.core.QulymphException
import qupath.lib.common.Version
import qupath.lib.gui.QuPathGUI
import qupath.lib.gui.extensions.QuPathExtension
import qupath.lib.images.ImageData
import qupath.lib.projects.Project

/** The extension's entry point, which the jar's service file names. */
class QulymphExtension implements QuPathExtension {
    private ProjectLock projectLock

    @Override
    String getName() { 'qulymph' }

    @Override
    String getDescription() { 'Explainable lymphoma subtyping. For research only.' }

    @Override
    Version getQuPathVersion() { Version.parse('0.6.0') }

    @Override
    void installExtension(QuPathGUI gui) {
        Hosts.current = new GuiHost(gui)
        ViewerCommands viewerCommands = new ViewerCommands(gui)
        ModelCommands modelCommands = new ModelCommands(gui: gui, viewerCommands: viewerCommands)
        AnalysisCommands analysisCommands = new AnalysisCommands(
                gui: gui, viewerCommands: viewerCommands, modelCommands: modelCommands)
        HierarchyListener hierarchyListener = new HierarchyListener(analysisCommands)
        hierarchyListener.startPolling()

        gui.imageDataProperty().addListener({ property, oldImage, ImageData newImage ->
            viewerCommands.refreshViewer()
            hierarchyListener.attachTo(newImage)
        } as ChangeListener)
        gui.projectProperty().addListener({ property, oldProject, Project newProject ->
            lockProject(gui, newProject)
        } as ChangeListener)
        lockProject(gui, gui.getProject())

        CorrectionCommands correctionCommands = new CorrectionCommands(analysisCommands, hierarchyListener)
        MenuBuilder menuBuilder = new MenuBuilder(analysisCommands, correctionCommands)
        menuBuilder.populateMenu(gui.getMenu('Extensions>qulymph', true))
        viewerCommands.panel = new SlidePanel(viewerCommands, menuBuilder.createStepActions())
        viewerCommands.panel.install()
    }

    /**
     * Cancels any task on the previous project and moves the shared lock to `project`, which may be null.
     * Closes `project` if a batch is writing it.
     */
    private void lockProject(QuPathGUI gui, Project project) {
        BackgroundTask.cancel()
        projectLock?.close()
        projectLock = null
        if (project?.getPath() == null)
            return
        try {
            projectLock = ProjectLock.acquireShared(project.getPath().parent)
        } catch (QulymphException error) {
            Platform.runLater {
                gui.setProject(null)
                Alerts.showAlert(Alert.AlertType.WARNING, error.message)
            }
        }
    }
}
