package qulymph.gui

import javafx.beans.value.ChangeListener
import javafx.scene.control.TableCell
import javafx.scene.control.TextField
import javafx.scene.input.KeyCode
import javafx.scene.input.KeyEvent
import qupath.lib.projects.ProjectImageEntry

/** A cell of the cohort table that is always editable. JavaFX's own discards its text when it loses the focus. */
class CohortCell extends TableCell<ProjectImageEntry, ProjectImageEntry> {
    private static final Map<KeyCode, Integer> ROW_OFFSETS = [(KeyCode.ENTER): 1, (KeyCode.DOWN): 1, (KeyCode.UP): -1]

    final String columnName
    final TextField textField = new TextField()
    private final CohortWindow window
    ProjectImageEntry displayedEntry
    private String storedText = ''

    CohortCell(CohortWindow window, String columnName) {
        this.window = window
        this.columnName = columnName
        style = '-fx-padding: 1'
        textField.focusedProperty().addListener({ property, wasFocused, isFocused -> commitText() } as ChangeListener)
        textField.onKeyPressed = { KeyEvent event ->
            if (event.code in ROW_OFFSETS.keySet()) {
                event.consume()
                commitText()
                window.focusCell(columnName, getIndex() + ROW_OFFSETS[event.code])
            }
        }
    }

    /** Stores the text if the user has changed it. */
    void commitText() {
        if (displayedEntry == null || textField.text == storedText)
            return
        storedText = textField.text
        window.storeValue(displayedEntry, columnName, storedText)
    }

    /** Shows the stored value, unless the user is changing it, and marks the cell if it has a problem. */
    void refreshText() {
        if (displayedEntry == null)
            return
        String value = window.table.getValue(displayedEntry, columnName)
        if (textField.text == storedText && value != storedText) {
            storedText = value
            textField.text = value
        }
        String colour = ProblemList.findCellColour(window.problems, displayedEntry.getID(), columnName)
        textField.style = colour ? "-fx-border-color: $colour; -fx-border-width: 0 0 0 4" : ''
    }

    @Override
    protected void updateItem(ProjectImageEntry entry, boolean isEmpty) {
        super.updateItem(entry, isEmpty)
        if (!displayedEntry.is(entry)) // Scrolling reuses the cell for another row.
            commitText()
        displayedEntry = entry
        textField.id = entry == null ? null : "$columnName-${getIndex()}"
        setGraphic(entry == null ? null : textField)
        refreshText()
    }
}
