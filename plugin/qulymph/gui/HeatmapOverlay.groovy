package qulymph.gui

import java.awt.AlphaComposite
import java.awt.Graphics2D
import java.awt.image.BufferedImage
import javafx.beans.property.DoubleProperty
import javafx.beans.property.SimpleDoubleProperty
import javafx.beans.value.ChangeListener
import qulymph.core.Heatmap
import qupath.lib.gui.viewer.QuPathViewer
import qupath.lib.gui.viewer.overlays.PathOverlay
import qupath.lib.images.ImageData
import qupath.lib.regions.ImageRegion

/** Draws a translucent `Heatmap` between a viewer's pixels and its objects. Call on the UI thread. */
class HeatmapOverlay implements PathOverlay {
    private static final double DEFAULT_OPACITY = 0.45d

    /** From 0 to 1. */
    final DoubleProperty opacity = new SimpleDoubleProperty(DEFAULT_OPACITY)
    private QuPathViewer viewer
    private volatile Heatmap heatmap

    HeatmapOverlay() {
        opacity.addListener({ property, oldOpacity, newOpacity -> repaintViewer() } as ChangeListener)
    }

    /** Returns the heatmap that is shown, or null. */
    Heatmap getHeatmap() { heatmap }

    /** Shows `newHeatmap` in `newViewer`, instead of any previous heatmap. */
    void showHeatmap(QuPathViewer newViewer, Heatmap newHeatmap) {
        hideHeatmap()
        viewer = newViewer
        heatmap = newHeatmap
        viewer.getCustomOverlayLayers().add(this)
    }

    /** Removes the heatmap from its viewer. */
    void hideHeatmap() {
        viewer?.getCustomOverlayLayers()?.remove(this)
        viewer = null
        heatmap = null
    }

    @Override
    void paintOverlay(Graphics2D graphics, ImageRegion region, double downsample, ImageData<BufferedImage> image,
                      boolean paintCompletely) {
        Heatmap currentHeatmap = heatmap
        if (currentHeatmap?.zIndex != region.getZ())
            return
        Graphics2D layerGraphics = (Graphics2D) graphics.create()
        // The existing alpha is that of QuPath's opacity slider.
        float alpha = (float) (opacity.get() * ((AlphaComposite) graphics.getComposite()).alpha)
        layerGraphics.setComposite(AlphaComposite.SrcOver.derive(alpha))
        currentHeatmap.paintTiles(layerGraphics)
        layerGraphics.dispose()
    }

    private void repaintViewer() { viewer?.repaint() }
}
