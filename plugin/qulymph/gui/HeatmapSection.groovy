package qulymph.gui

import javafx.beans.InvalidationListener
import javafx.geometry.Pos
import javafx.scene.Node
import javafx.scene.control.CheckBox
import javafx.scene.control.ComboBox
import javafx.scene.control.Label
import javafx.scene.control.Slider
import javafx.scene.control.TitledPane
import javafx.scene.layout.Background
import javafx.scene.layout.BackgroundFill
import javafx.scene.layout.BorderPane
import javafx.scene.layout.FlowPane
import javafx.scene.layout.HBox
import javafx.scene.layout.Priority
import javafx.scene.layout.Region
import javafx.scene.layout.VBox
import javafx.scene.paint.CycleMethod
import javafx.scene.paint.LinearGradient
import javafx.scene.paint.Stop
import javafx.util.StringConverter
import qulymph.core.Heatmap
import qupath.lib.gui.tools.ColorToolsFX

/** The panel's heatmap chooser, with its legend and opacity, and the switches of the outlines. */
class HeatmapSection {
    private static final String NO_LAYER = ''
    private static final int GRADIENT_STEP_COUNT = 8

    final TitledPane root
    private final OverlayController overlays
    private final ComboBox<String> layerBox = new ComboBox<>(maxWidth: Double.MAX_VALUE, visibleRowCount: 20)
    private final VBox legend = new VBox(3)
    private final HBox opacityRow
    private final Map<String, CheckBox> checkBoxesByOption = [
            showCells: new CheckBox('Cells'),
            showCompartments: new CheckBox('Compartments'),
            showFields: new CheckBox('Counted fields')]
    /** True while the controls are being set from `overlays`, not by the user. */
    private boolean isUpdating

    HeatmapSection(OverlayController overlays) {
        this.overlays = overlays
        layerBox.converter = new LayerConverter()
        layerBox.valueProperty().addListener({ applySelectedLayer() } as InvalidationListener)
        checkBoxesByOption.each { String option, CheckBox checkBox ->
            checkBox.onAction = {
                overlays[option] = checkBox.selected
                overlays.updateFilter()
            }
        }
        Slider opacitySlider = new Slider(min: 0, max: 1, blockIncrement: 0.1)
        opacitySlider.valueProperty().bindBidirectional(overlays.heatmapOverlay.opacity)
        HBox.setHgrow(opacitySlider, Priority.ALWAYS)
        opacityRow = new HBox(8, new Label('Opacity'), opacitySlider)
        opacityRow.alignment = Pos.CENTER_LEFT
        FlowPane switches = new FlowPane(10, 4, checkBoxesByOption.values() as Node[])
        root = Controls.createSection('Heatmap and outlines', new VBox(6, layerBox, legend, switches))
        overlays.onHeatmapChanged = { updateControls() }
    }

    /** Offers `layers` in the chooser. */
    void showLayers(List<String> layers) {
        isUpdating = true
        if (layerBox.items != [NO_LAYER] + layers) {
            // A combo box shows no text if its items change and its value does not.
            layerBox.value = null
            layerBox.items.setAll([NO_LAYER] + layers)
        }
        updateControls()
    }

    private void applySelectedLayer() {
        String layer = layerBox.value
        if (!isUpdating)
            Alerts.runReportingErrors { overlays.showHeatmap(layer ?: null) }
    }

    private void updateControls() {
        isUpdating = true
        layerBox.value = overlays.heatmapLayer ?: NO_LAYER
        isUpdating = false
        checkBoxesByOption.each { String option, CheckBox checkBox -> checkBox.selected = overlays[option] }
        Heatmap heatmap = overlays.heatmapOverlay.heatmap
        Controls.setShown(legend, heatmap != null)
        legend.children.setAll(heatmap == null ? [] : createLegend(heatmap) + [opacityRow])
    }

    private static List<Node> createLegend(Heatmap heatmap) {
        List<Stop> stops = (0..GRADIENT_STEP_COUNT).collect { int index ->
            double fraction = index / (double) GRADIENT_STEP_COUNT
            double value = heatmap.minValue + fraction * (heatmap.maxValue - heatmap.minValue)
            new Stop(fraction, ColorToolsFX.getCachedColor(heatmap.getColour(value).getRGB()))
        }
        LinearGradient gradient = new LinearGradient(0, 0, 1, 0, true, CycleMethod.NO_CYCLE, stops)
        Region colourBar = new Region(minHeight: 12, background: new Background(new BackgroundFill(gradient, null, null)))
        List<Label> ticks = heatmap.scaleLabels.collect { new Label(it) }
        List<Node> nodes = [colourBar, new BorderPane(left: ticks[0], center: ticks[1], right: ticks[2]),
                            Controls.createLabel(heatmap.unitDescription, Controls.NOTE_STYLE)]
        heatmap.hasUnscoredTiles() ? nodes + [Controls.createSwatchLabel('Grey and crossed: not scored', Heatmap.UNSCORED_COLOUR)] : nodes
    }
}

/** Gives the chooser the title of each layer. */
class LayerConverter extends StringConverter<String> {
    @Override
    String toString(String layer) { layer ? Heatmap.formatTitle(layer) : 'None' }

    @Override
    String fromString(String title) { throw new UnsupportedOperationException('The chooser is not editable.') }
}
