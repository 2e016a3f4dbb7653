package qulymph.gui

import java.util.concurrent.CompletableFuture
import javafx.animation.Animation
import javafx.animation.KeyFrame
import javafx.animation.Timeline
import javafx.application.Platform
import javafx.beans.InvalidationListener
import javafx.beans.value.ChangeListener
import javafx.event.EventHandler
import javafx.geometry.Insets
import javafx.geometry.Pos
import javafx.scene.Node
import javafx.scene.control.Button
import javafx.scene.control.Label
import javafx.scene.control.ScrollPane
import javafx.scene.control.Tab
import javafx.scene.control.TitledPane
import javafx.scene.control.Tooltip
import javafx.scene.layout.BorderPane
import javafx.scene.layout.HBox
import javafx.scene.layout.Priority
import javafx.scene.layout.VBox
import javafx.util.Duration
import org.slf4j.LoggerFactory
import qulymph.core.Backend
import qulymph.core.Heatmap
import qulymph.core.NextStep
import qulymph.core.ProjectState
import qulymph.core.ResultFiles
import qulymph.core.SlideState
import qulymph.core.Tour
import qupath.fx.utils.FXUtils
import qupath.lib.gui.QuPathGUI
import qupath.lib.images.ImageData
import qupath.lib.objects.hierarchy.events.PathObjectHierarchyEvent
import qupath.lib.objects.hierarchy.events.PathObjectHierarchyListener
import qupath.lib.projects.Project
import qupath.lib.projects.ProjectImageEntry

/** The "qulymph" tab: a view of `SlideState` and `NextStep` for the open image. Call on the UI thread. */
class SlidePanel {
    private static final Duration POLL_INTERVAL = Duration.millis(250)

    private final QuPathGUI gui
    private final ViewerCommands viewerCommands

    private final Tab tab = new Tab('qulymph')
    private final Label nameLabel = new Label(style: Controls.BOLD_STYLE, mnemonicParsing: false, maxWidth: Double.MAX_VALUE)
    /** Outside the scroll pane, so that "No call" stays in view beside a heatmap. */
    private final Label subtypeLabel = Controls.createLabel('', Controls.BOLD_STYLE + '-fx-font-size: 1.25em; -fx-padding: 0 10 5 10')
    private final Button previousButton = Controls.createButton('<') { viewerCommands.openAdjacentImage(-1) }
    private final Button nextButton = Controls.createButton('>') { viewerCommands.openAdjacentImage(1) }
    private final Button reportButton = Controls.createButton('Open the report') { viewerCommands.openReport() }
    private final VBox overview = new VBox(8)
    private final StepSection stepSection
    private final VBox counts = new VBox(6)
    private final HeatmapSection heatmapSection
    private final TourSection tourSection
    private final TitledPane countSection = Controls.createSection('Counts at the last analysis', counts)
    private final ScrollPane scrollPane = new ScrollPane(fitToWidth: true, hbarPolicy: ScrollPane.ScrollBarPolicy.NEVER)

    private SlideState slide
    /** Set on any thread when the state must be read again. */
    private volatile boolean isStale = true
    private boolean isReading

    /** `actionsByStep` has the action of every `NextStep` but SHOW_EVIDENCE. */
    SlidePanel(ViewerCommands viewerCommands, Map<NextStep, Closure> actionsByStep) {
        this.viewerCommands = viewerCommands
        stepSection = new StepSection({ NextStep step ->
            step == NextStep.SHOW_EVIDENCE ? showEvidence() : actionsByStep[step].call()
            markStale()
        })
        gui = viewerCommands.gui
        heatmapSection = new HeatmapSection(viewerCommands.overlays)
        tourSection = new TourSection(viewerCommands)
        tourSection.onItemShown = { scrollTo(tourSection.root) }
        tab.content = createContent()
    }

    /** Adds the tab after QuPath's Project tab, and keeps it current from now on. */
    void install() {
        gui.getAnalysisTabPane().tabs.add(1, tab)
        FXUtils.makeTabUndockable(tab)
        PathObjectHierarchyListener hierarchyListener = { PathObjectHierarchyEvent event ->
            if (!event.isChanging())
                markStale()
        }
        gui.imageDataProperty().addListener({ property, ImageData oldImage, ImageData newImage ->
            oldImage?.getHierarchy()?.removeListener(hierarchyListener)
            newImage?.getHierarchy()?.addListener(hierarchyListener)
            // The previous image's subtype must never stand under this image's name.
            showState(null, [])
            markStale()
        } as ChangeListener)
        gui.projectProperty().addListener({ property, oldProject, newProject ->
            stepSection.resetSkippedSteps()
            markStale()
        } as ChangeListener)
        // Dialogs and the cell map change the project's files without an event.
        gui.getStage().focusedProperty().addListener({ property, wasFocused, isFocused -> markStale() } as ChangeListener)
        tab.onSelectionChanged = {
            if (!isShowing())
                tourSection.clearSelection()
            markStale()
        }
        showState(null, [])
        Timeline timeline = new Timeline(new KeyFrame(POLL_INTERVAL, { refreshIfStale() } as EventHandler))
        timeline.cycleCount = Animation.INDEFINITE
        timeline.play()
    }

    /** Brings the tab to the front. */
    void show() {
        gui.showAnalysisPaneProperty().set(true)
        tab.tabPane?.selectionModel?.select(tab)
        scrollPane.vvalue = 0
    }

    /** Schedules reading the state again. Call on any thread. */
    void markStale() { isStale = true }

    /** An undocked tab has no tab pane. */
    private boolean isShowing() { tab.selected || tab.tabPane == null }

    private Node createContent() {
        previousButton.tooltip = new Tooltip('Previous image')
        nextButton.tooltip = new Tooltip('Next image')
        HBox.setHgrow(nameLabel, Priority.ALWAYS)
        Label notice = Controls.createLabel('For research only. Not for diagnosis.', Controls.NOTE_STYLE)
        HBox.setHgrow(notice, Priority.ALWAYS)
        List<HBox> bars = [new HBox(4, nameLabel, previousButton, nextButton), new HBox(4, notice, reportButton)]
        bars*.setAlignment(Pos.CENTER_LEFT)
        bars*.setPadding(new Insets(5, 10, 5, 10))
        VBox opening = new VBox(8, overview, stepSection.root)
        opening.padding = new Insets(0, 10, 8, 10)
        scrollPane.content = new VBox(opening, heatmapSection.root, tourSection.root, countSection)
        scrollPane.style = '-fx-background-color: transparent; -fx-padding: 0'
        new BorderPane(id: 'qulymph-panel', top: new VBox(bars[0], subtypeLabel), center: scrollPane, bottom: bars[1])
    }

    private void refreshIfStale() {
        if (BackgroundTask.isBusy()) {
            markStale()
            if (slide != null) // The task may be replacing this image's results.
                return
        }
        if (!isStale || isReading || !isShowing())
            return
        isStale = false
        isReading = true
        ImageData image = gui.getImageData()
        Project project = gui.getProject()
        boolean isInProject = image != null && project?.getEntry(image) != null
        ResultFiles files = viewerCommands.overlays.findResultFiles()
        CompletableFuture.runAsync { readState(project, files, isInProject) }.whenComplete { result, Throwable error ->
            Platform.runLater {
                isReading = false
                if (error != null && !isStale)
                    showError(error.cause)
            }
        }
    }

    /** Runs off the UI thread. */
    private void readState(Project project, ResultFiles files, boolean isInProject) {
        ProjectState projectState = project == null ? null : ProjectState.read(project)
        SlideState slideState = files == null ? null : new SlideState(files, isInProject ? projectState : null)
        List<NextStep> steps = NextStep.listApplicable(projectState, slideState)
        Platform.runLater {
            if (gui.getImageData() === files?.image)
                showState(slideState, steps)
        }
    }

    private void showError(Throwable error) {
        LoggerFactory.getLogger(SlidePanel).error('qulymph could not read the results', error)
        showState(null, [NextStep.ANALYSE_IMAGE])
        overview.children.addAll(0, ResultSections.createWarnings([Backend.describeUnexpectedError(error)]))
    }

    private void showState(SlideState newSlide, List<NextStep> steps) {
        slide = newSlide
        ImageData image = gui.getImageData()
        ProjectImageEntry entry = image == null ? null : gui.getProject()?.getEntry(image)
        nameLabel.text = entry?.getImageName() ?: image?.getServerMetadata()?.getName() ?: 'No image is open'
        previousButton.disable = viewerCommands.findAdjacentEntry(-1) == null
        nextButton.disable = viewerCommands.findAdjacentEntry(1) == null

        subtypeLabel.text = slide?.describeSubtype()
        Controls.setShown(subtypeLabel, subtypeLabel.text != null)
        List<Node> resultNodes = slide == null ? [] : [
                *ResultSections.createWarnings(slide.listWarnings()),
                *ResultSections.createSubtype(slide),
                Controls.createLabel(slide.describeAnalysis())]
        overview.children.setAll(resultNodes)
        stepSection.showSteps(steps)
        boolean hasResults = slide != null && slide.summary
        reportButton.disable = !hasResults
        [heatmapSection.root, tourSection.root].each { Controls.setShown(it, hasResults) }
        Controls.setShown(countSection, hasResults && slide.summary.cells)
        heatmapSection.showLayers(slide?.heatmapLayers ?: [])
        tourSection.showItems(slide?.itemsByTour ?: [:])
        counts.children.setAll(hasResults ? ResultSections.createCounts(slide) : [])
    }

    private void showEvidence() {
        viewerCommands.overlays.showHeatmap(Heatmap.getAttentionLayer(slide.summary.subtype))
        tourSection.selectTour(Tour.REGIONS)
        viewerCommands.showWholeImage()
        scrollTo(tourSection.root)
    }

    /** Scrolls down, if necessary, until the bottom of `section` is in view. */
    private void scrollTo(Node section) {
        scrollPane.applyCss()
        scrollPane.layout()
        double viewportHeight = scrollPane.viewportBounds.height
        double hiddenHeight = scrollPane.content.layoutBounds.height - viewportHeight
        double offset = Math.min(section.boundsInParent.maxY - viewportHeight, section.boundsInParent.minY)
        if (hiddenHeight > 0)
            scrollPane.vvalue = Math.max(scrollPane.vvalue, Math.min(offset / hiddenHeight, 1d))
    }
}
