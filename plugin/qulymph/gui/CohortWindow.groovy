package qulymph.gui

import java.nio.file.Files
import javafx.beans.property.ReadOnlyObjectWrapper
import javafx.beans.value.ChangeListener
import javafx.collections.FXCollections
import javafx.geometry.Insets
import javafx.geometry.Pos
import javafx.scene.Scene
import javafx.scene.control.Alert
import javafx.scene.control.Button
import javafx.scene.control.ButtonBar
import javafx.scene.control.ButtonType
import javafx.scene.control.Label
import javafx.scene.control.TableColumn
import javafx.scene.control.TableView
import javafx.scene.control.TextArea
import javafx.scene.layout.HBox
import javafx.scene.layout.Priority
import javafx.scene.layout.Region
import javafx.scene.layout.VBox
import javafx.stage.FileChooser
import javafx.stage.Stage
import javafx.stage.WindowEvent
import qulymph.core.CellChange
import qulymph.core.CohortTable
import qulymph.core.ImportTableResponse
import qulymph.core.PlanResponse
import qulymph.core.Problem
import qulymph.core.ProjectSession
import qupath.fx.dialogs.Dialogs
import qupath.fx.dialogs.FileChoosers
import qupath.lib.gui.QuPathGUI
import qupath.lib.projects.ProjectImageEntry

/** The window of a `CohortTable`. Call on the UI thread. */
class CohortWindow {
    private static final String TITLE = 'Cohort table'

    final Stage stage = new Stage()
    final CohortTable table
    List<Problem> problems = []

    private final QuPathGUI gui
    private final Closure onChange
    private final RequestQueue requests = new RequestQueue()
    private final TableView<ProjectImageEntry> tableView = new TableView<>()
    private final Set<CohortCell> cells = Collections.newSetFromMap(new WeakHashMap<>())
    private final Label summaryLabel = new Label(wrapText: true, minHeight: Region.USE_PREF_SIZE, style: '-fx-font-weight: bold')
    private final ProblemList problemList = new ProblemList()
    private boolean isChanged

    /** `onChange` is called after each stored change. */
    CohortWindow(QuPathGUI gui, Closure onChange) {
        this.gui = gui
        this.onChange = onChange
        table = new CohortTable(gui.getProject())
        createColumns()
        ChangeListener projectListener = { property, oldProject, newProject -> stage.close() }
        gui.projectProperty().addListener(projectListener)
        stage.initOwner(gui.getStage())
        stage.title = TITLE
        stage.scene = new Scene(createContent(), 820, 620)
        // Images can be added, and pixel sizes typed, in QuPath's own window.
        stage.focusedProperty().addListener({ property, wasFocused, isFocused ->
            if (isFocused)
                checkCohort()
        } as ChangeListener)
        stage.onCloseRequest = { WindowEvent event ->
            if (!confirmClose())
                event.consume()
        }
        stage.onHiding = {
            gui.projectProperty().removeListener(projectListener)
            finishEditing()
        }
    }

    /** Shows the window, at the row of the open image. */
    void show() {
        checkCohort()
        stage.show()
        stage.toFront()
        int rowIndex = tableView.items.indexOf(gui.getImageData() ? table.project.getEntry(gui.getImageData()) : null)
        focusCell('diagnosis', Math.max(rowIndex, 0))
    }

    /** Closes the window, unless the user chooses to correct a rejected value. Returns whether it closed. */
    boolean close() {
        boolean isConfirmed = confirmClose()
        if (isConfirmed)
            stage.close()
        isConfirmed
    }

    /** Stores a typed value. */
    void storeValue(ProjectImageEntry entry, String column, String text) {
        Alerts.runReportingErrors { table.storeValues([(entry.getID()): [(column): text]]) }
        handleChange()
    }

    /** Moves the focus to a cell, if `rowIndex` is in range. */
    void focusCell(String column, int rowIndex) {
        if (rowIndex < 0 || rowIndex >= tableView.items.size())
            return
        if (findVisibleCell(column, rowIndex) == null) {
            tableView.scrollTo(rowIndex)
            tableView.layout()
        }
        findVisibleCell(column, rowIndex)?.textField?.requestFocus()
    }

    private CohortCell findVisibleCell(String column, int rowIndex) {
        cells.find { it.columnName == column && it.index == rowIndex && it.tableRow?.visible && it.scene != null }
    }

    private void createColumns() {
        TableColumn<ProjectImageEntry, String> nameColumn = new TableColumn<>('Image')
        nameColumn.cellValueFactory = { new ReadOnlyObjectWrapper<>(it.value.getImageName()) }
        nameColumn.maxWidth *= 2 // The resize policy divides the width in proportion to this.
        nameColumn.style = '-fx-alignment: center-left'
        tableView.columns.add(nameColumn)
        CohortTable.COLUMN_TITLES.each { String name, String title -> tableView.columns.add(createColumn(name, title)) }
        tableView.columns.each { it.sortable = false }
        tableView.columnResizePolicy = TableView.CONSTRAINED_RESIZE_POLICY
        tableView.placeholder = new Label('The project has no image; add some with File > Project > Add images.')
    }

    private TableColumn createColumn(String name, String title) {
        TableColumn<ProjectImageEntry, ProjectImageEntry> column = new TableColumn<>(title)
        column.cellValueFactory = { new ReadOnlyObjectWrapper<>(it.value) }
        column.cellFactory = { createCell(name) }
        column
    }

    private CohortCell createCell(String column) {
        CohortCell cell = new CohortCell(this, column)
        cells << cell
        cell
    }

    private VBox createContent() {
        Label help = new Label(wrapText: true, minHeight: Region.USE_PREF_SIZE,
                text: 'Give all slides of one patient the same case. The site is the laboratory, and is optional. ' +
                        'Each change is saved in the project as you leave its cell.')
        Region spacer = new Region()
        HBox.setHgrow(spacer, Priority.ALWAYS)
        HBox buttons = new HBox(8,
                new Button(text: 'Import a spreadsheet...', onAction: { Alerts.runReportingErrors { importSpreadsheet() } }),
                // It must not take the focus, which identifies the cell to copy.
                new Button(text: 'Fill empty cells below', focusTraversable: false, onAction: { fillCellsBelow() }),
                requests.statusLabel, spacer,
                new Button(text: 'Close', onAction: { close() }))
        buttons.alignment = Pos.CENTER_LEFT
        VBox.setVgrow(tableView, Priority.ALWAYS)
        new VBox(8, help, tableView, summaryLabel, problemList.node, buttons).tap { padding = new Insets(12) }
    }

    private ProjectSession createSession(Closure progress) {
        new ProjectSession(project: table.project, progress: progress)
    }

    private void checkCohort() {
        if (tableView.items != table.project.getImageList())
            tableView.items = FXCollections.observableArrayList(table.project.getImageList())
        requests.submitCheck({ Closure progress -> createSession(progress).requestPlan('check') }, { PlanResponse plan ->
            table.updatePixelSizes(plan)
            summaryLabel.text = plan.description()
            showProblems(plan.problems())
        }) { String message -> showProblems([new Problem(message, true, [], '')]) }
    }

    private void showProblems(List<Problem> cohortProblems) {
        problems = table.listRejectedValues() + cohortProblems
        problemList.showProblems(problems)
        cells.toList()*.refreshText()
    }

    private void handleChange() {
        isChanged = true
        checkCohort()
        onChange()
    }

    private void commitCells() { cells.toList()*.commitText() }

    private boolean confirmClose() {
        commitCells()
        List<Problem> rejectedValues = table.listRejectedValues()
        !rejectedValues || Dialogs.showConfirmDialog(TITLE, rejectedValues*.message().join('\n') + '\n\nClose anyway?')
    }

    private void finishEditing() {
        commitCells()
        requests.close()
        boolean hasTables = ['results.csv', 'cases.csv'].any {
            Files.exists(table.project.getPath().resolveSibling("qulymph/$it"))
        }
        if (isChanged && hasTables) {
            // A closed project's lock is released, so its tables wait for the next analysis.
            requests.submit({ if (isProjectOpen()) createSession(it).updateTables() }) {}
        }
    }

    private boolean isProjectOpen() { table.project.is(gui.getProject()) }

    private void fillCellsBelow() {
        commitCells()
        CohortCell cell = cells.find { it.textField.is(stage.scene.focusOwner) }
        ProjectImageEntry entry = cell?.displayedEntry
        if (entry == null || !cell.textField.text.strip()) {
            Alerts.showAlert(Alert.AlertType.INFORMATION, 'First click the cell whose value you want to copy.')
            return
        }
        List<CellChange> changes = table.listFillChanges(entry, cell.columnName)
        requests.submit({ table.storeChanges(changes, it) }) { handleChange() }
    }

    private void importSpreadsheet() {
        commitCells()
        File file = FileChoosers.promptForFile(stage, 'Choose the table of diagnoses',
                new FileChooser.ExtensionFilter('Spreadsheets', '*.xlsx', '*.xlsm', '*.csv', '*.tsv', '*.txt'),
                new FileChooser.ExtensionFilter('All files', '*.*'))
        if (file != null)
            requests.submit({ matchTable(createSession(it), file) }) { storeImport(file.name, it) }
    }

    /** Runs off the UI thread. Until a check has completed, every pixel size is empty and would be replaced unasked. */
    private ImportTableResponse matchTable(ProjectSession session, File file) {
        ImportTableResponse response = session.matchTable(file)
        table.updatePixelSizes(session.requestPlan('check'))
        response
    }

    private void storeImport(String fileName, ImportTableResponse response) {
        if (!isProjectOpen())
            return
        List<CellChange> changes = resolveConflicts(fileName, table.listChanges(response.valuesByEntry()))
        if (changes == null)
            return
        requests.submit({ table.storeChanges(changes, it) }) {
            handleChange()
            String summary = "Imported from $fileName: ${changes.size()} new values, " +
                    "for ${changes*.entryId().toSet().size()} images."
            if (response.problems() || !changes) {
                Alerts.showAlert(response.problems() ? Alert.AlertType.WARNING : Alert.AlertType.INFORMATION,
                        ([summary] + response.problems()).join('\n\n'))
            } else {
                Dialogs.showPlainNotification('qulymph', summary)
            }
        }
    }

    /** Asks before any value is replaced. Returns the changes to store, or null if the user cancels. */
    private List<CellChange> resolveConflicts(String fileName, List<CellChange> changes) {
        List<CellChange> conflicts = changes.findAll { it.oldText() }
        if (!conflicts)
            return changes
        ButtonType keepButton = new ButtonType("Keep the project's", ButtonBar.ButtonData.YES)
        ButtonType replaceButton = new ButtonType("Use the spreadsheet's", ButtonBar.ButtonData.NO)
        Alert alert = new Alert(Alert.AlertType.CONFIRMATION, '', keepButton, replaceButton, ButtonType.CANCEL)
        alert.initOwner(stage)
        alert.title = TITLE
        alert.headerText = "$fileName differs from values that the project already has."
        alert.dialogPane.content = new TextArea(editable: false, wrapText: true, prefColumnCount: 55, text: conflicts.collect {
            "${it.imageName()}, ${CohortTable.COLUMN_TITLES[it.column()]}: " +
                    "${it.oldText()} in the project, ${it.newText()} in the spreadsheet"
        }.join('\n'))
        ButtonType choice = alert.showAndWait().orElse(null)
        choice == replaceButton ? changes : choice == keepButton ? changes.findAll { !it.oldText() } : null
    }
}
