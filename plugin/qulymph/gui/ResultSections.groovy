package qulymph.gui

import java.awt.Color
import javafx.scene.Node
import javafx.scene.control.ProgressBar
import javafx.scene.layout.VBox
import qulymph.core.CellLabels
import qulymph.core.SlideState
import qupath.lib.objects.classes.PathClass

/** Factories of the panel's read-only parts. */
class ResultSections {
    private static final String WARNING_STYLE =
            '-fx-background-color: rgba(230, 120, 0, 0.18); -fx-border-color: #d55e00; -fx-border-width: 0 0 0 3; -fx-padding: 4 6;'

    /** Returns a highlighted label for each of `warnings`. */
    static List<Node> createWarnings(List<String> warnings) { warnings.collect { Controls.createLabel(it, WARNING_STYLE) } }

    /** Returns the reasons for the call or for none, with the probabilities; no node if no subtype model was used. */
    static List<Node> createSubtype(SlideState slide) {
        if (slide.describeSubtype() == null)
            return []
        // Without a call the bars are grey, so that the longest does not read as an answer.
        String barStyle = slide.summary.subtype ? '' : '-fx-accent: #aaaaaa'
        VBox section = new VBox(4)
        section.children.addAll(slide.listSubtypeReasons().collect { Controls.createLabel(it) })
        section.children.add(Controls.createGrid(slide.probabilities.collect { String name, Double probability ->
            [name, new ProgressBar(progress: probability, minWidth: 90, prefHeight: 14, style: barStyle),
             "${Math.round(100 * probability)}%"]
        }))
        section.children.add(Controls.createLabel(slide.describeModel(), Controls.NOTE_STYLE))
        [section]
    }

    /** Returns the table of cell types, and the findings. */
    static List<Node> createCounts(SlideState slide) {
        List<List> rows = slide.listCellCounts().collect { List<String> row ->
            PathClass pathClass = PathClass.fromString(row[0])
            [Controls.createSwatchLabel(CellLabels.formatClassName(pathClass), new Color(pathClass.getColor())), *row.drop(1)]
        }
        [Controls.createGrid(rows), *slide.listFindings().collect { Controls.createLabel(it) }]
    }
}
