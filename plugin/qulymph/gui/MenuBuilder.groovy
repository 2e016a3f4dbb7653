package qulymph.gui

import javafx.scene.control.Alert
import javafx.scene.control.CheckMenuItem
import javafx.scene.control.Menu
import javafx.scene.control.MenuItem
import javafx.scene.control.SeparatorMenuItem
import javafx.scene.input.KeyCombination
import qulymph.core.Backend
import qulymph.core.NextStep
import qupath.lib.gui.commands.Commands
import qupath.lib.gui.commands.ProjectCommands

/** Builds the items of Extensions > qulymph, and the actions of the panel's steps. The manual refers to them by their text. */
class MenuBuilder {
    private final AnalysisCommands analysis
    private final CorrectionCommands corrections
    private final ModelCommands models
    private final ViewerCommands viewer

    MenuBuilder(AnalysisCommands analysisCommands, CorrectionCommands correctionCommands) {
        analysis = analysisCommands
        corrections = correctionCommands
        models = analysisCommands.modelCommands
        viewer = analysisCommands.viewerCommands
    }

    /** Replaces the items of `menu` with qulymph's commands. */
    void populateMenu(Menu menu) {
        menu.items.setAll(
                createItem('Show the panel') { viewer.panel.show() },
                new SeparatorMenuItem(),
                createItem('Analyse this image') { analysis.analyseImage() },
                createItem('Analyse selected annotations') { analysis.analyseSelection() },
                createItem('Analyse project...') { analysis.analyseProject() },
                createCheckItem('Use existing detections as nuclei') { boolean isSelected ->
                    analysis.existingNuclei = isSelected
                },
                createCheckItem("Make a selection's cells editable") { boolean isSelected ->
                    analysis.editable = isSelected
                },
                new SeparatorMenuItem(),
                createItem('Propose regions for cell types...') { analysis.proposeRegions() },
                createItem('Load the cells in view', 'Shortcut+Alt+L') { analysis.loadCellsInView() },
                createItem('Load the cells in selected annotations') { analysis.loadCellsInSelection() },
                new SeparatorMenuItem(),
                createCellCorrectionMenu(),
                createAreaCorrectionMenu(),
                createItem('Retrain from corrections') { corrections.retrainModel() },
                new SeparatorMenuItem(),
                createItem('Cohort table...') { models.editCohort() },
                createItem('Train a model from the project...') { models.trainModel() },
                createItem('Measure its accuracy on held-out cases...') { models.evaluateModel() },
                createItem('Choose a model...') { models.chooseModel() },
                createItem('Use no model') { models.useModel(null) },
                new SeparatorMenuItem(),
                createItem('Restore deleted cells...') { analysis.restoreDeletedCells() },
                createItem('Remove results from this image...') { analysis.removeResults() },
                createItem('Move to the new segmenter...') { corrections.upgradeSegmenter() },
                createItem('Check the set-up') { checkInstallation() })
    }

    /** Returns the commands that the panel's button runs. */
    Map<NextStep, Closure> createStepActions() {
        Closure createProject = { Commands.promptToCreateProject(viewer.gui) }
        Closure addImages = { ProjectCommands.promptToImportImages(viewer.gui) }
        [(NextStep.CREATE_PROJECT): createProject,
         (NextStep.ADD_IMAGES): addImages,
         (NextStep.OPEN_IMAGE): { viewer.openAdjacentImage(1) },
         (NextStep.ENTER_PIXEL_SIZE): { enterPixelSize() },
         (NextStep.RETRAIN): { corrections.retrainModel() },
         (NextStep.ANALYSE_PROJECT): { analysis.analyseProject() },
         (NextStep.ANALYSE_IMAGE): { analysis.analyseImage() },
         (NextStep.ADD_TO_PROJECT): createProject,
         (NextStep.REVIEW_CELLS): { corrections.openReviewDialog() },
         (NextStep.ENTER_DIAGNOSES): { models.editCohort() },
         (NextStep.MEASURE_ACCURACY): { models.evaluateModel() },
         (NextStep.TRAIN_MODEL): { models.trainModel() },
         (NextStep.ADD_CASES): addImages]
    }

    private void enterPixelSize() {
        if (viewer.gui.getProject()?.getEntry(viewer.requireImage()) != null)
            models.editCohort()
        else
            Alerts.showAlert(Alert.AlertType.INFORMATION, 'In the Image tab, double-click Pixel width and type it in µm.')
    }

    private Menu createAreaCorrectionMenu() {
        new Menu('Correct areas', null,
                createItem('Teach the selected areas...') { corrections.labelSelectedAreas() },
                createItem('Withdraw corrections in the selection') { corrections.withdrawCorrections() },
                createItem('How to correct areas') { corrections.showAreaHelp() },
                new SeparatorMenuItem(),
                createItem('Go back to the previous model') { corrections.revertModel() })
    }

    private Menu createCellCorrectionMenu() {
        new Menu('Correct cells', null,
                createItem('Review next') { corrections.openReviewDialog() },
                createItem('Review one class...') { corrections.reviewOneClass() },
                createItem('Add missed nuclei') { corrections.openAddNucleiDialog() },
                createItem('Open the map of cells') { corrections.openCellMap() },
                createItem('The selected cells are right', 'Shortcut+Alt+Y') { corrections.confirmSelectedCells() },
                createItem('Label the cells in selected annotations') { corrections.labelCellsInSelection() },
                createItem('Withdraw corrections in the selection') { corrections.withdrawCorrections() },
                new SeparatorMenuItem(),
                createItem('Retrain, favouring some classes...') { corrections.retrainForRecall() },
                createItem('Go back to the previous model') { corrections.revertModel() })
    }

    private static void checkInstallation() {
        BackgroundTask.start('Checking the set-up', { Backend.checkInstallation() }) { String message ->
            Alerts.showAlert(Alert.AlertType.INFORMATION, message)
        }
    }

    private static MenuItem createItem(String text, String shortcut = null, Closure action) {
        MenuItem item = new MenuItem(text)
        if (shortcut)
            item.accelerator = KeyCombination.valueOf(shortcut)
        item.onAction = { Alerts.runReportingErrors(action) }
        item
    }

    /** `action` receives the item's new state. */
    private static CheckMenuItem createCheckItem(String text, Closure action) {
        CheckMenuItem item = new CheckMenuItem(text)
        item.onAction = { Alerts.runReportingErrors { action(item.selected) } }
        item
    }
}
