package qulymph.gui

import javafx.scene.control.Alert
import qulymph.core.AnalysisRegion
import qulymph.core.AreaEdits
import qulymph.core.CellLabels
import qulymph.core.Compartments
import qulymph.core.ImageEdits
import qulymph.core.ImageSession
import qulymph.core.MessageResponse
import qulymph.core.ProjectSession
import qulymph.core.QulymphException
import qupath.fx.dialogs.Dialogs
import qupath.lib.gui.tools.GuiTools
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass

/** The menu commands that correct cells and areas, and retrain from the corrections. Call on the UI thread. */
class CorrectionCommands {
    private static final String AREA_HELP = '''\
To teach a class of your own, such as necrosis or tumour: draw around an example with any of QuPath's tools, \
leave it selected, and choose Correct areas > Teach the selected areas.

To correct one of qulymph's outlines: reshape it with the brush (Alt erases), give it another class, or delete it.

To add a follicle that was missed: draw it, and teach it as Germinal centre or Neoplastic follicle.

Retrain from corrections then applies what you taught to every analysed image.'''
    private static final String UPGRADE_QUESTION = '''\
Move this project to the new segmenter?

Every analysed image is read again, which takes about as long as analysing it. Its cells are outlined and \
typed anew, so counts will change, and measurements that you added to those cells are not carried over.

Your annotations, the objects that you edited and all your corrections stay. The cell classifier is trained \
again from the corrections, and so is a subtype model that was trained in this project.

Cancel stops the move, and Correct cells > Go back to the previous model reverses it.'''

    private final AnalysisCommands analysisCommands
    private final HierarchyListener hierarchyListener
    private AddNucleiDialog addNucleiDialog

    CorrectionCommands(AnalysisCommands analysisCommands, HierarchyListener hierarchyListener) {
        this.analysisCommands = analysisCommands
        this.hierarchyListener = hierarchyListener
    }

    /** Stores the current class of the selected cells, and of those in selected annotations, as their label. */
    void confirmSelectedCells() {
        storeLabels('Select cells, or an annotation around them, first.') { ImageEdits edits ->
            edits.confirmCells(getSelectedObjects(), 'confirmed')
        }
    }

    /** Stores the class of each selected annotation as the label of the cells that it covers. */
    void labelCellsInSelection() {
        storeLabels('Select classified points or areas, or outlines of nuclei, first.') { ImageEdits edits ->
            edits.labelCells(getSelectedObjects())
        }
    }

    /** Prompts for the class of the selected areas, stores them as area corrections, and optionally retrains. */
    void labelSelectedAreas() {
        ImageData image = requireImage()
        ImageSession session = analysisCommands.createCurrentSession()
        session.requireEntry()
        List<PathObject> areas = getSelectedObjects().findAll { AreaEdits.canLabelArea(it) }
        if (!areas) {
            showAreaHelp('No area is selected.\n\n')
            return
        }
        AreaClassDialog dialog = new AreaClassDialog()
        List<String> knownClassNames = new Compartments(image).states.values()*.className.unique()
        if (!dialog.promptForClass(analysisCommands.gui.getStage(), areas, knownClassNames))
            return
        if (dialog.className)
            assignClass(image, areas, ClassColours.findOrCreateClass(analysisCommands.gui, dialog.className))
        ImageEdits edits = ImageEdits.scan(image, true)
        int areaCount = edits.labelAreas(areas)
        BackgroundTask.start('Storing the areas', { session.syncCorrections(edits) }) {
            if (dialog.shouldRetrain)
                retrainModel()
            else
                Dialogs.showPlainNotification('qulymph', "Areas stored: $areaCount. Retrain to learn from them.")
        }
    }

    /** Explains how to correct areas, after `prefix`. */
    void showAreaHelp(String prefix = '') { Alerts.showAlert(Alert.AlertType.INFORMATION, prefix + AREA_HELP) }

    /** Withdraws the corrections that the selected objects cover. */
    void withdrawCorrections() {
        List<PathObject> selectedObjects = getSelectedObjects()
        if (!selectedObjects)
            throw new QulymphException('Select corrected cells or areas, or an annotation around them, first.')
        ImageSession session = analysisCommands.createCurrentSession()
        session.region = AnalysisRegion.fromObjects(selectedObjects)
        BackgroundTask.start('Withdrawing corrections', { session.withdrawCorrections() }) { int withdrawnCount ->
            Dialogs.showPlainNotification('qulymph', "Withdrew $withdrawnCount corrections. Retrain to forget them.")
        }
    }

    /** Retrains from the project's corrections. A null `recallClasses` keeps the previous setting. */
    void retrainModel(List<String> recallClasses = null) {
        updateModel('Retraining') { ProjectSession session -> session.retrain(recallClasses) }
    }

    /** Prompts for the classes whose recall to favour, and retrains. */
    void retrainForRecall() {
        List<String> labelNames = listLabelNames()
        if (!labelNames)
            throw new QulymphException('This image has no corrected cell; relabel some first.')
        List<String> recallClasses = Alerts.promptForClasses(
                'Classes to miss rarely', 'Doubtful cells will go to the ticked classes:', labelNames)
        if (recallClasses != null)
            retrainModel(recallClasses)
    }

    /** Moves the project to this release's segmenter with all its corrections, after confirmation. */
    void upgradeSegmenter() {
        analysisCommands.modelCommands.requireProject()
        if (Dialogs.showConfirmDialog('qulymph', UPGRADE_QUESTION))
            updateModel('Moving to the new segmenter') { ProjectSession session -> session.retrain(null, true) }
    }

    /** Restores the project's previous model. */
    void revertModel() { updateModel('Going back') { ProjectSession session -> session.revertModel() } }

    /** Opens the "Review next" dialog, unless it is already open. `className` restricts it to one class. */
    void openReviewDialog(String className = null) {
        if (ReviewDialog.isOpen())
            return
        addNucleiDialog?.closeWindow()
        ImageSession session = analysisCommands.createCurrentSession()
        new ReviewDialog(analysisCommands.viewerCommands, session, className).requestNextQueue()
    }

    /** Opens the window during which a click in the viewer adds a nucleus. */
    void openAddNucleiDialog() {
        if (ReviewDialog.isOpen())
            throw new QulymphException('Close Review next first.')
        ImageSession session = analysisCommands.createCurrentSession()
        session.requireEntry()
        List<String> typeNames = analysisCommands.requireCellTypeNames()
        addNucleiDialog?.closeWindow()
        addNucleiDialog = new AddNucleiDialog(analysisCommands.gui, session, typeNames)
        addNucleiDialog.showWindow()
    }

    /** Prompts for a cell type, and reviews the cells that may have it. */
    void reviewOneClass() {
        List<String> typeNames = analysisCommands.requireCellTypeNames()
        String className = Dialogs.showChoiceDialog('Review one class', 'Class', typeNames, typeNames.first())
        if (className)
            openReviewDialog(className)
    }

    /** Opens the project's cell map in a browser, and keeps the open image's labels in sync with it. */
    void openCellMap() {
        ProjectSession session = analysisCommands.createProjectSession()
        CellMapNavigator navigator = CellMapNavigator.getInstance(analysisCommands.gui)
        BackgroundTask.start('Making the map of cells', { BackgroundTask task ->
            session.progress = task.&reportProgress
            session.openCellMap(navigator.targetFile.toString())
        }) { String url ->
            hierarchyListener.startLabelSync(session.project)
            navigator.project = session.project
            GuiTools.browseURI(new URI(url))
        }
    }

    private ImageData requireImage() { analysisCommands.viewerCommands.requireImage() }

    private List<PathObject> getSelectedObjects() {
        requireImage().getHierarchy().getSelectionModel().getSelectedObjects().toList()
    }

    private void assignClass(ImageData image, List<PathObject> areas, PathClass pathClass) {
        areas*.setPathClass(pathClass)
        image.getHierarchy().fireObjectClassificationsChangedEvent(this, areas)
    }

    /** Returns the sorted class names of the image's cells, without uncorrected rule-based types. */
    private List<String> listLabelNames() {
        List<PathObject> labelledCells = CellLabels.findCells(requireImage()).findAll {
            CellLabels.isCorrected(it) || !it.getClassification()?.endsWith('(by shape)')
        }
        labelledCells*.getClassification().toSet().findAll().sort()
    }

    /** `addLabels` adds labels to the image's edits and returns their number. */
    private void storeLabels(String emptySelectionMessage, Closure<Integer> addLabels) {
        ImageSession session = analysisCommands.createCurrentSession()
        ImageEdits edits = ImageEdits.scan(requireImage(), true)
        int labelCount = addLabels(edits)
        if (labelCount == 0)
            throw new QulymphException(emptySelectionMessage)
        BackgroundTask.start('Storing the labels', { session.syncCorrections(edits) }) {
            Dialogs.showPlainNotification(
                    'qulymph', String.format(Locale.ROOT, 'Stored %,d labels. Retrain to learn from them.', labelCount))
        }
    }

    /** Runs `operation` on a `ProjectSession` in the background, and shows the message that it returns. */
    private void updateModel(String title, Closure<MessageResponse> operation) {
        ReviewDialog.runAfterClosing {
            ProjectSession session = analysisCommands.createProjectSession()
            BackgroundTask.start(title, { BackgroundTask task ->
                session.progress = task.&reportProgress
                operation(session)
            }, this.&showModelUpdate)
        }
    }

    private void showModelUpdate(MessageResponse response) {
        analysisCommands.refreshViews()
        if (response.table())
            RetrainingResultDialog.showResult(analysisCommands.gui.getStage(), response, this.&openReviewDialog)
        else
            Alerts.showAlert(Alert.AlertType.INFORMATION, response.message())
    }
}
