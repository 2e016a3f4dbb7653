package qulymph.gui

import javafx.beans.InvalidationListener
import javafx.scene.control.ListView
import javafx.scene.control.TitledPane
import javafx.scene.control.ToggleButton
import javafx.scene.layout.FlowPane
import javafx.scene.layout.VBox
import qulymph.core.Tour
import qulymph.core.TourItem

/** The panel's lists of regions, follicles, fields and cells. Selecting an item shows it and its explanation. */
class TourSection {
    private static final double ROW_HEIGHT = 24
    private static final int MAX_VISIBLE_ROW_COUNT = 5

    final TitledPane root
    /** Called when the user selects an item. */
    Closure onItemShown = {}
    private final ViewerCommands viewerCommands
    private final Map<Tour, ToggleButton> buttonsByTour = [:]
    private final ListView<TourItem> itemList = new ListView<>(id: 'qulymph-items', fixedCellSize: ROW_HEIGHT)
    private final VBox explanation = new VBox(6)
    private Map<Tour, List<TourItem>> itemsByTour = [:]
    private Tour currentTour = Tour.REGIONS

    TourSection(ViewerCommands viewerCommands) {
        this.viewerCommands = viewerCommands
        FlowPane buttons = new FlowPane(4, 4)
        Tour.values().each { Tour tour ->
            buttonsByTour[tour] = new ToggleButton(style: '-fx-padding: 4 6', onAction: { selectTour(tour) })
            buttons.children.add(buttonsByTour[tour])
        }
        itemList.selectionModel.selectedItemProperty().addListener({ showSelectedItem() } as InvalidationListener)
        // A second click returns to the item after the user has panned away.
        itemList.onMouseClicked = { showSelectedItem() }
        root = Controls.createSection('Regions and follicles', new VBox(6, buttons, itemList, explanation))
    }

    /** Lists `newItemsByTour`. The selection is kept if the current tour's items are unchanged. */
    void showItems(Map<Tour, List<TourItem>> newItemsByTour) {
        boolean isChanged = newItemsByTour[currentTour] != itemsByTour[currentTour]
        itemsByTour = newItemsByTour
        buttonsByTour.each { Tour tour, ToggleButton button ->
            button.text = "$tour.title ${itemsByTour[tour]?.size() ?: 0}"
        }
        if (isChanged)
            selectTour(currentTour)
    }

    /** Lists the items of `tour`, with none selected. */
    void selectTour(Tour tour) {
        currentTour = tour
        buttonsByTour.each { Tour buttonTour, ToggleButton button -> button.selected = buttonTour == tour }
        clearSelection()
        itemList.items.setAll(itemsByTour[tour] ?: [])
        double height = ROW_HEIGHT * Math.min(itemList.items.size(), MAX_VISIBLE_ROW_COUNT) + 4
        itemList.minHeight = height
        itemList.prefHeight = height
        Controls.setShown(itemList, !itemList.items.isEmpty())
        showSelectedItem()
    }

    /** Deselects the item, which draws again whatever it had hidden. */
    void clearSelection() { itemList.selectionModel.clearSelection() }

    private void showSelectedItem() {
        TourItem item = itemList.selectionModel.selectedItem
        if (item == null) {
            viewerCommands.endTour()
            String hint = itemList.items.isEmpty() ? currentTour.emptyMessage : 'Click one to go to it.'
            explanation.children.setAll([Controls.createLabel(hint, Controls.NOTE_STYLE)])
            return
        }
        Alerts.runReportingErrors { viewerCommands.showTourItem(currentTour, item) }
        explanation.children.setAll([Controls.createLabel(item.description())])
        if (item.table())
            explanation.children.add(Controls.createGrid(item.table()).tap { style = '-fx-font-size: 0.9em' })
        explanation.children.add(Controls.createButton('Back to the whole slide') {
            clearSelection()
            viewerCommands.showWholeImage()
        })
        onItemShown()
    }
}
