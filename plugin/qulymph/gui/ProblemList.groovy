package qulymph.gui

import javafx.geometry.Insets
import javafx.scene.control.Label
import javafx.scene.control.ScrollPane
import javafx.scene.layout.Region
import javafx.scene.layout.VBox
import qulymph.core.Problem

/** A scrolling list of a cohort's errors and warnings. */
class ProblemList {
    private static final String ERROR_COLOUR = '#d55e00'
    private static final String WARNING_COLOUR = '#c9a400'

    private final VBox rows = new VBox(spacing: 6, padding: new Insets(6))
    final ScrollPane node = new ScrollPane(id: 'problems', content: rows, fitToWidth: true, minHeight: 140, prefHeight: 140)

    /** Returns the colour of the most severe of `problems` for the cell, or null if none concerns it. */
    static String findCellColour(List<Problem> problems, String entryId, String column) {
        List<Problem> matches = problems.findAll { it.column() == column && entryId in it.entryIds() }
        matches ? getColour(matches.any { it.isError() }) : null
    }

    /** Replaces the list's content. */
    void showProblems(List<Problem> problems) {
        rows.children.setAll(problems.collect { Problem problem ->
            new Label(text: "${problem.isError() ? 'Error' : 'Warning'}: ${problem.message()}",
                    wrapText: true, minHeight: Region.USE_PREF_SIZE,
                    style: "-fx-border-color: ${getColour(problem.isError())}; -fx-border-width: 0 0 0 4; -fx-padding: 0 0 0 6")
        } ?: [new Label('No problem found.')])
    }

    private static String getColour(boolean isError) { isError ? ERROR_COLOUR : WARNING_COLOUR }
}
