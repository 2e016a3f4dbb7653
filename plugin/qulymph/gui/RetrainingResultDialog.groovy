package qulymph.gui

import javafx.scene.control.ButtonBar
import javafx.scene.control.ButtonType
import javafx.scene.control.Dialog
import javafx.scene.control.Label
import javafx.scene.control.ScrollPane
import javafx.scene.layout.GridPane
import javafx.scene.layout.Region
import javafx.scene.layout.VBox
import javafx.stage.Modality
import javafx.stage.Window
import qulymph.core.CellLabels
import qulymph.core.MessageResponse
import qupath.lib.objects.classes.PathClass

/** Shows the scores of a retraining, and offers to review the class that most needs labels. Call on the UI thread. */
class RetrainingResultDialog {
    private static final double WIDTH = 760
    private static final double MAX_HEIGHT = 520

    /**
     * Shows `response`, whose first paragraph says what to label next and whose first row is that class's.
     * `reviewClass` receives the name of that class if the user chooses to review it.
     */
    static void showResult(Window owner, MessageResponse response, Closure reviewClass) {
        List<String> paragraphs = response.message().split('\n\n', 2) as List
        VBox content = new VBox(12, new Label(text: paragraphs[0], wrapText: true, style: '-fx-font-weight: bold'),
                createTable(response.table()), new Label(text: paragraphs[1], wrapText: true))
        content.prefWidth = WIDTH
        ScrollPane scrollPane = new ScrollPane(content: content, fitToWidth: true, maxHeight: MAX_HEIGHT,
                style: '-fx-background-color: transparent')

        String className = response.table()[1][0]
        ButtonType reviewButton = new ButtonType("Review $className", ButtonBar.ButtonData.OTHER)
        Dialog<ButtonType> dialog = new Dialog<>(title: 'Retraining result', resizable: true)
        dialog.initOwner(owner)
        dialog.initModality(Modality.NONE)
        dialog.dialogPane.content = scrollPane
        dialog.dialogPane.maxHeight = MAX_HEIGHT
        dialog.dialogPane.buttonTypes.addAll(reviewButton, ButtonType.OK)
        dialog.dialogPane.lookupButton(reviewButton).mnemonicParsing = false
        dialog.onHidden = {
            if (dialog.result == reviewButton)
                Alerts.runReportingErrors { reviewClass(className) }
        }
        dialog.show()
    }

    private static GridPane createTable(List<List<String>> rows) {
        GridPane table = new GridPane(hgap: 18, vgap: 6)
        rows.eachWithIndex { List<String> row, int rowIndex ->
            List<Label> labels = row.collect { new Label(text: it, wrapText: true) }
            labels.init().each { it.minWidth = Region.USE_PREF_SIZE } // Only the last column wraps.
            if (rowIndex == 0)
                labels.each { it.style = '-fx-font-weight: bold' }
            else
                labels[0].text = CellLabels.formatClassName(PathClass.fromString(row[0]))
            table.addRow(rowIndex, labels as Label[])
        }
        table
    }
}
