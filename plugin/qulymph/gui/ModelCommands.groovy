package qulymph.gui

import javafx.beans.property.StringProperty
import javafx.scene.control.Alert
import qulymph.core.Backend
import qulymph.core.MessageResponse
import qulymph.core.PlanResponse
import qulymph.core.ProjectSession
import qulymph.core.QulymphException
import qulymph.core.UseModelRequest
import qupath.fx.dialogs.Dialogs
import qupath.fx.dialogs.FileChoosers
import qupath.lib.gui.QuPathGUI
import qupath.lib.gui.prefs.PathPrefs
import qupath.lib.gui.tools.GuiTools
import qupath.lib.projects.Project

/** The menu commands that label slides and train, evaluate or choose subtype models. Call on the UI thread. */
class ModelCommands {
    /** The model directory for images outside a project, or ''. A project stores its own. */
    final StringProperty standaloneModel = PathPrefs.createPersistentPreference('qulymph.model', '')
    QuPathGUI gui
    ViewerCommands viewerCommands
    private CohortWindow cohortWindow

    /** Returns the open project. Throws if there is none. */
    Project requireProject() {
        if (gui.getProject() == null)
            throw new QulymphException('No project is open; create or open one with File > Project.')
        gui.getProject()
    }

    /** Saves the open project's entries, and returns a session for it. */
    ProjectSession createProjectSession() {
        Project project = requireProject()
        project.syncChanges()
        new ProjectSession(project: project, isProjectOpen: { gui.getProject().is(project) })
    }

    /** Prompts for a model directory, and makes that model current. */
    void chooseModel() {
        File projectDirectory = gui.getProject()?.getPath()?.parent?.toFile()
        File modelDirectory = FileChoosers.promptForDirectory(
                gui.getStage(), "Choose a qulymph model's directory", projectDirectory)
        if (modelDirectory != null)
            useModel(modelDirectory.absolutePath)
    }

    /** Makes the model in `modelDirectory` current, or none if it is null. */
    void useModel(String modelDirectory) {
        Project project = gui.getProject()
        BackgroundTask.start('Choosing the model', {
            if (project != null)
                return new ProjectSession(project: project).useModel(modelDirectory)
            (Backend.sendRequest(new UseModelRequest(null, modelDirectory)) as MessageResponse).message()
        }) { String message ->
            if (project == null)
                standaloneModel.set(modelDirectory ?: '')
            Dialogs.showPlainNotification('qulymph', message)
        }
    }

    /** Shows the plan, then trains a subtype model on the project's diagnoses. */
    void trainModel() {
        runOnBags('Train a model', 'train', 'Training a subtype model', ProjectSession.&trainModel)
    }

    /** Shows the plan, then cross-validates a subtype model on the project's diagnoses, and opens the report. */
    void evaluateModel() {
        runOnBags('Measure accuracy', 'evaluate', 'Measuring on held-out cases', ProjectSession.&evaluateModel)
    }

    /** Opens the table of the images' diagnoses, cases, sites and pixel sizes. */
    void editCohort() {
        requireProject()
        if (!cohortWindow?.stage?.showing) {
            cohortWindow = new CohortWindow(gui, {
                gui.refreshProject()
                viewerCommands.refreshViewer()
            })
        }
        cohortWindow.show()
    }

    /** Closes the cohort table, which stores its last edit. Returns false if the user keeps it open. */
    boolean closeCohortWindow() { !cohortWindow?.stage?.showing || cohortWindow.close() }

    /** `sendRequest` receives a session, the bag type and the selected entry IDs. */
    private void runOnBags(String planTitle, String command, String taskTitle, Closure<MessageResponse> sendRequest) {
        new PlanWindow(modelCommands: this, title: planTitle, command: command).show { PlanResponse plan, String bagType ->
            ProjectSession session = createProjectSession()
            BackgroundTask.start(taskTitle, plan.steps(), { BackgroundTask task ->
                session.progress = task.&reportProgress
                sendRequest(session, bagType, plan.selectedIds)
            }) { MessageResponse response ->
                Alerts.showAlert(Alert.AlertType.INFORMATION, response.message())
                if (response.reportPath())
                    GuiTools.browseURI(new File(response.reportPath()).toPath().toUri())
            }
        }
    }
}
