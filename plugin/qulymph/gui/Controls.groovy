package qulymph.gui

import java.awt.Color
import javafx.geometry.HPos
import javafx.scene.Node
import javafx.scene.control.Button
import javafx.scene.control.Label
import javafx.scene.control.TitledPane
import javafx.scene.layout.ColumnConstraints
import javafx.scene.layout.GridPane
import javafx.scene.layout.Priority
import javafx.scene.layout.Region
import javafx.scene.shape.Rectangle
import qupath.lib.gui.tools.ColorToolsFX

/** Factories of the controls that the panel and the dialogs share. */
class Controls {
    static final String BOLD_STYLE = '-fx-font-weight: bold;'
    static final String NOTE_STYLE = '-fx-font-size: 0.9em; -fx-opacity: 0.8;'
    private static final double SWATCH_SIZE = 11

    /** Returns a label that wraps `text`. Mnemonic parsing would remove an underscore from a class name. */
    static Label createLabel(String text, String style = '') {
        new Label(text: text, style: style, wrapText: true, mnemonicParsing: false,
                minHeight: Region.USE_PREF_SIZE, maxWidth: Double.MAX_VALUE)
    }

    /** Returns a label with a square of `colour` before `text`. */
    static Label createSwatchLabel(String text, Color colour) {
        Label label = createLabel(text)
        label.graphic = new Rectangle(width: SWATCH_SIZE, height: SWATCH_SIZE,
                fill: ColorToolsFX.getCachedColor(colour.getRGB()), stroke: javafx.scene.paint.Color.GRAY)
        label
    }

    /** Returns a button that shows any error of `action` in a dialog. */
    static Button createButton(String text, Closure action) {
        new Button(text: text, minWidth: Region.USE_PREF_SIZE, onAction: { Alerts.runReportingErrors(action) })
    }

    /** Returns a grid of `rows`, whose items are nodes or text. The first column takes the spare width. */
    static GridPane createGrid(List<List> rows) {
        GridPane grid = new GridPane(hgap: 10, vgap: 2)
        rows.eachWithIndex { List row, int rowIndex ->
            grid.addRow(rowIndex, row.withIndex().collect { item, int columnIndex ->
                item instanceof Node ? item :
                        columnIndex == 0 ? createLabel(item) : new Label(text: item, minWidth: Region.USE_PREF_SIZE)
            } as Node[])
        }
        grid.columnConstraints.add(new ColumnConstraints(hgrow: Priority.ALWAYS))
        rows.find()?.drop(1)?.each { grid.columnConstraints.add(new ColumnConstraints(halignment: HPos.RIGHT)) }
        grid
    }

    /** Returns a collapsible section. */
    static TitledPane createSection(String title, Node content) {
        new TitledPane(text: title, content: content, animated: false, focusTraversable: false)
    }

    /** Shows `node`, or hides it and removes it from its parent's layout. */
    static void setShown(Node node, boolean isShown) {
        node.visible = isShown
        node.managed = isShown
    }
}
