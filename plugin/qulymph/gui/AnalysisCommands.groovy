package qulymph.gui

import javafx.scene.control.Alert
import qulymph.core.AnalysisRegion
import qulymph.core.CellCounts
import qulymph.core.Hosts
import qulymph.core.ImageSession
import qulymph.core.PlanResponse
import qulymph.core.ProjectAnalysis
import qulymph.core.ProjectSession
import qulymph.core.QulymphException
import qulymph.core.UnloadedCells
import qupath.fx.dialogs.Dialogs
import qupath.lib.gui.QuPathGUI
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.projects.ProjectImageEntry
import qupath.lib.roi.GeometryTools

/** The menu commands that add or remove results. Call on the UI thread. */
class AnalysisCommands {
    QuPathGUI gui
    ViewerCommands viewerCommands
    ModelCommands modelCommands
    boolean existingNuclei
    boolean editable

    /** Analyses the current image. */
    void analyseImage() { analyseRegion(AnalysisRegion.FULL_IMAGE, false) }

    /** Analyses the selected annotations. */
    void analyseSelection() { analyseRegion(AnalysisRegion.fromAreas(selectedObjects), false) }

    /** Prompts for the cell types that get proposed regions, and analyses the image or the selection again. */
    void proposeRegions() {
        ImageData image = viewerCommands.requireImage()
        List<String> typeNames = requireCellTypeNames()
        AnalysisRegion region =
                CellCounts.isFullyAnalysed(image) ? AnalysisRegion.FULL_IMAGE : AnalysisRegion.fromAreas(selectedObjects)
        List<String> regionTypes = Alerts.promptForClasses('Propose regions',
                'Besides the default regions, propose areas that are rich in the ticked types:',
                typeNames, viewerCommands.requireResultFiles().regionTypes)
        if (regionTypes != null)
            analyseRegion(region, false, regionTypes)
    }

    /** Shows the plan, then analyses the selected images of the project whose results are not current. */
    void analyseProject() {
        PlanWindow window = new PlanWindow(
                modelCommands: modelCommands, title: 'Analyse project', command: 'analyse', existingNuclei: existingNuclei)
        window.show { PlanResponse plan, String bagType -> ReviewDialog.runAfterClosing { analysePlannedImages(plan) } }
    }

    /** Imports the unloaded cells in the viewer's field of view. */
    void loadCellsInView() {
        viewerCommands.requireImage()
        loadCells(AnalysisRegion.fromGeometry(GeometryTools.shapeToGeometry(gui.getViewer().getDisplayedRegionShape())))
    }

    /** Imports the unloaded cells in the selected annotations. */
    void loadCellsInSelection() { loadCells(AnalysisRegion.fromAreas(selectedObjects)) }

    /** Analyses the selected annotations, or the full image if there are none, and restores their deleted cells. */
    void restoreDeletedCells() {
        Collection<PathObject> annotations = selectedObjects.findAll { it.isAnnotation() }
        AnalysisRegion region = annotations ? AnalysisRegion.fromAreas(annotations) : AnalysisRegion.FULL_IMAGE
        String regionName = annotations ? 'the selection' : 'this image'
        String question = "Analyse $regionName again, and bring back the cells that you deleted there?"
        if (Dialogs.showConfirmDialog('qulymph', question))
            analyseRegion(region, true)
    }

    /** Removes qulymph's unedited objects from the current image, after confirmation. */
    void removeResults() {
        ImageData image = viewerCommands.requireImage()
        String question = "Remove qulymph's cells, compartments, heatmap and regions from this image?\n" +
                'Your own objects, and any of ours that you edited, stay.'
        if (!Dialogs.showConfirmDialog('qulymph', question))
            return
        ImageSession session = createCurrentSession()
        session.findOpenImage = { image }
        BackgroundTask.start('Removing the results', { session.removeResults() }) { int keptCount ->
            refreshViews()
            String keptSentence = keptCount > 0 ? " Kept $keptCount objects that you edited." : ''
            Dialogs.showPlainNotification('qulymph', 'Results removed.' + keptSentence)
        }
    }

    /** Returns the names of the current image's cell types. Throws if it is not analysed. */
    List<String> requireCellTypeNames() {
        List<String> typeNames = CellCounts.listCellTypeNames(viewerCommands.requireImage())
        if (!typeNames)
            throw new QulymphException('This image has no cells; analyse it first.')
        typeNames
    }

    /** Returns a session for the image in the active viewer. */
    ImageSession createCurrentSession() {
        ImageData image = viewerCommands.requireImage()
        createSession(gui.getProject()?.getEntry(image), image)
    }

    /** Returns a session for `entry`, or for `standaloneImage` if `entry` is null, with the menu's options. */
    ImageSession createSession(ProjectImageEntry entry, ImageData standaloneImage) {
        ImageSession session = new ImageSession(entry: entry, existingNuclei: existingNuclei, editable: editable)
        // Looked up at each use, since the user may open or close the image during the analysis.
        if (entry != null) {
            session.project = gui.getProject()
            session.findOpenImage = { Hosts.current.findOpenImage(entry) }
        } else {
            session.modelDirectory = modelCommands.standaloneModel.get()
            session.findOpenImage = {
                Hosts.current.runOnUiThread { gui.getAllViewers()*.getImageData().find { it?.is(standaloneImage) } }
            }
        }
        session
    }

    /** Saves the open project's entries, and returns a session for it. */
    ProjectSession createProjectSession() { modelCommands.createProjectSession() }

    /** Redraws the heatmap and the project browser. */
    void refreshViews() {
        viewerCommands.refreshViewer()
        gui.refreshProject()
    }

    private Collection<PathObject> getSelectedObjects() {
        viewerCommands.requireImage().getHierarchy().getSelectionModel().getSelectedObjects()
    }

    private void analysePlannedImages(PlanResponse plan) {
        ProjectSession projectSession = new ProjectSession(project: modelCommands.requireProject())
        Set<String> entryIds = plan.selectedIds.toSet()
        List<ImageSession> sessions =
                projectSession.project.getImageList().findAll { it.getID() in entryIds }.collect { createSession(it, null) }
        ProjectAnalysis analysis = new ProjectAnalysis()
        BackgroundTask.start('Analysing the project', plan.steps(), { BackgroundTask task ->
            try {
                analysis.analyseImages(projectSession, sessions, task.&reportProgress)
            } finally { // A cancelled run has also changed the images that it completed.
                Hosts.current.runOnUiThread { refreshViews() }
            }
        }) {
            Alerts.showAlert(
                    analysis.hasWarnings() ? Alert.AlertType.WARNING : Alert.AlertType.INFORMATION, analysis.formatSummary())
        }
    }

    private void analyseRegion(AnalysisRegion region, boolean restoreDeleted, List<String> regionTypes = null) {
        ImageSession session = createCurrentSession()
        session.region = region
        session.restoreDeleted = restoreDeleted
        session.regionTypes = regionTypes
        session.zIndex = gui.getViewer().getZPosition()
        ReviewDialog.runAfterClosing { startAnalysis(session) }
    }

    private void startAnalysis(ImageSession session) {
        String title = session.region.isFullImage() ? 'Analysing this image' : 'Analysing the selection'
        BackgroundTask.start(title, { BackgroundTask task ->
            session.progress = task.&reportProgress
            session.analyseAndUpdateTables()
        }) { Map summary ->
            refreshViews()
            gui.getOverlayOptions().setShowDetections(true)
            viewerCommands.panel.show()
            if (summary.note)
                Dialogs.showPlainNotification('qulymph', summary.note)
        }
    }

    private void loadCells(AnalysisRegion region) {
        ImageSession session = createCurrentSession()
        if (!UnloadedCells.read(viewerCommands.requireImage()).hasCellIn(region))
            throw new QulymphException('Every cell that was found there is shown already.')
        BackgroundTask.start('Loading cells', { BackgroundTask task ->
            session.progress = task.&reportProgress
            session.loadCells(region)
        }) { refreshViews() }
    }
}
