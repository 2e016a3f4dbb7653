package qulymph.gui

import javafx.beans.property.BooleanProperty
import javafx.beans.property.ReadOnlyObjectWrapper
import javafx.beans.property.SimpleBooleanProperty
import javafx.beans.value.ChangeListener
import javafx.collections.FXCollections
import javafx.geometry.Insets
import javafx.geometry.Pos
import javafx.scene.Scene
import javafx.scene.control.Button
import javafx.scene.control.ComboBox
import javafx.scene.control.Label
import javafx.scene.control.TableColumn
import javafx.scene.control.TableView
import javafx.scene.control.cell.CheckBoxTableCell
import javafx.scene.layout.HBox
import javafx.scene.layout.Priority
import javafx.scene.layout.Region
import javafx.scene.layout.VBox
import javafx.stage.Modality
import javafx.stage.Stage
import qulymph.core.Backend
import qulymph.core.CohortTable
import qulymph.core.OverallProgress
import qulymph.core.PlanResponse
import qulymph.core.Problem
import qulymph.core.ProjectSession
import qulymph.core.QulymphException
import qupath.lib.projects.Project
import qupath.lib.projects.ProjectImageEntry

/** Shows what a command will do, its problems and its duration, and lets the user select images. Call on the UI thread. */
class PlanWindow {
    private static final Map<String, String> BAG_TYPES_BY_TITLE =
            ['Images with a diagnosis': 'slides', 'Classified annotations': 'annotations', 'TMA cores': 'cores']

    ModelCommands modelCommands
    String title
    /** 'analyse', 'train' or 'evaluate'. */
    String command
    boolean existingNuclei

    private final Stage stage = new Stage()
    private final RequestQueue requests = new RequestQueue()
    private final TableView<ProjectImageEntry> tableView = new TableView<>()
    private final ComboBox<String> bagTypeBox = new ComboBox<>(FXCollections.observableArrayList(BAG_TYPES_BY_TITLE.keySet()))
    private final Label descriptionLabel = new Label(wrapText: true, minHeight: Region.USE_PREF_SIZE)
    private final Label estimateLabel = new Label(wrapText: true, minHeight: Region.USE_PREF_SIZE, style: '-fx-font-weight: bold')
    private final ProblemList problemList = new ProblemList()
    private final Button startButton = new Button(text: 'Start', defaultButton: true, disable: true)
    private final Button skipButton = new Button(text: 'Leave out images with errors', disable: true)
    private final Map<String, BooleanProperty> selectionByEntry = [:]
    private Project project
    private PlanResponse plan
    /** Until the user changes the selection, Python selects every image that the command can use. */
    private boolean isDefaultSelection = true
    private boolean isSettingSelection

    /** Opens the window. Its Start button calls `start` with the plan and the bag type. */
    void show(Closure start) {
        project = modelCommands.requireProject()
        if (BackgroundTask.isBusy())
            throw new QulymphException(Backend.BUSY_MESSAGE)
        if (!modelCommands.closeCohortWindow()) // An edit would outdate the plan.
            return
        project.getImageList().each { selectionByEntry[it.getID()] = createSelectionProperty() }
        createColumns()
        bagTypeBox.selectionModel.selectFirst()
        bagTypeBox.onAction = { resetSelection() }
        skipButton.onAction = { selectEntries(plan.selectedIds - plan.problems().findAll { it.isError() }*.entryIds().flatten()) }
        startButton.onAction = {
            stage.close()
            Alerts.runReportingErrors { start(plan, bagType) }
        }
        stage.initOwner(modelCommands.gui.getStage())
        stage.initModality(Modality.WINDOW_MODAL)
        stage.title = title
        stage.scene = new Scene(createContent(), 820, 620)
        stage.onHiding = { requests.close() }
        requestPlan()
        stage.show()
    }

    private String getBagType() { BAG_TYPES_BY_TITLE[bagTypeBox.value] }

    private BooleanProperty createSelectionProperty() {
        BooleanProperty property = new SimpleBooleanProperty()
        property.addListener({ observable, wasSelected, isSelected -> handleSelectionChange() } as ChangeListener)
        property
    }

    private void createColumns() {
        TableColumn<ProjectImageEntry, Boolean> selectionColumn = new TableColumn<>('Use')
        selectionColumn.cellValueFactory = { selectionByEntry[it.value.getID()] }
        selectionColumn.cellFactory = CheckBoxTableCell.forTableColumn(selectionColumn)
        selectionColumn.minWidth = selectionColumn.maxWidth = 50
        tableView.columns.add(selectionColumn)
        CohortTable table = new CohortTable(project)
        addTextColumn('Image', 2) { it.getImageName() }
        addTextColumn('Diagnosis', 1) { table.getValue(it, 'diagnosis') }
        addTextColumn('Case', 1) { table.getValue(it, 'case') }
        addTextColumn('State', 1) { describeState(it.getID()) }
        tableView.editable = true
        tableView.columnResizePolicy = TableView.CONSTRAINED_RESIZE_POLICY
        tableView.items = FXCollections.observableArrayList(project.getImageList())
    }

    private void addTextColumn(String columnTitle, int relativeWidth, Closure<String> getText) {
        TableColumn<ProjectImageEntry, String> column = new TableColumn<>(columnTitle)
        column.cellValueFactory = { new ReadOnlyObjectWrapper<>(getText(it.value)) }
        column.maxWidth *= relativeWidth // The resize policy divides the width in proportion to this.
        tableView.columns.add(column)
    }

    private String describeState(String entryId) {
        boolean hasError = plan?.problems()?.any { it.isError() && entryId in it.entryIds() }
        hasError ? 'Error: see below' : plan?.images()?.find { it.entryId() == entryId }?.note()
    }

    private VBox createContent() {
        HBox selectionButtons = createRow(
                new Button(text: 'All', onAction: { resetSelection() }),
                new Button(text: 'None', onAction: { selectEntries([]) }),
                skipButton, createSpacer(),
                new Button(text: 'Edit the cohort table...', onAction: { editCohort() }))
        HBox buttons = createRow(requests.statusLabel, createSpacer(), startButton,
                new Button(text: 'Cancel', cancelButton: true, onAction: { stage.close() }))
        VBox content = new VBox(8, descriptionLabel, tableView, selectionButtons, problemList.node, estimateLabel, buttons)
        if (command != 'analyse')
            content.children.add(0, createRow(new Label('Learn from'), bagTypeBox))
        VBox.setVgrow(tableView, Priority.ALWAYS)
        content.padding = new Insets(12)
        content
    }

    private static HBox createRow(Region... nodes) { new HBox(8, nodes).tap { alignment = Pos.CENTER_LEFT } }

    private static Region createSpacer() { new Region().tap { HBox.setHgrow(it, Priority.ALWAYS) } }

    private void editCohort() {
        stage.close()
        modelCommands.editCohort()
    }

    private void resetSelection() {
        isDefaultSelection = true
        requestPlan()
    }

    private void selectEntries(Collection<String> entryIds) {
        showSelection(entryIds)
        handleSelectionChange()
    }

    private void showSelection(Collection<String> entryIds) {
        isSettingSelection = true
        selectionByEntry.each { entryId, property -> property.set(entryId in entryIds) }
        isSettingSelection = false
    }

    private void handleSelectionChange() {
        if (isSettingSelection)
            return
        isDefaultSelection = false
        requestPlan()
    }

    private void requestPlan() {
        startButton.disable = skipButton.disable = true
        List<String> entryIds = isDefaultSelection ? null : selectionByEntry.findAll { it.value.get() }*.key
        String requestedBagType = bagType
        ProjectSession session = new ProjectSession(project: project)
        requests.submitCheck({ Closure progress ->
            session.progress = progress
            session.requestPlan(command, entryIds, requestedBagType, existingNuclei)
        }, { showPlan(it) }) { String message -> problemList.showProblems([new Problem(message, true, [], '')]) }
    }

    private void showPlan(PlanResponse newPlan) {
        plan = newPlan
        showSelection(plan.selectedIds)
        tableView.refresh()
        descriptionLabel.text = plan.description()
        problemList.showProblems(plan.problems())
        List<Problem> errors = plan.problems().findAll { it.isError() }
        startButton.disable = !errors.isEmpty()
        skipButton.disable = !errors.any { it.entryIds() }
        String duration = OverallProgress.formatDuration(OverallProgress.sumSeconds(plan.steps()))
        estimateLabel.text = errors ? 'Correct the errors to start.' : "Time: $duration (${plan.estimateBasis()})."
    }
}
