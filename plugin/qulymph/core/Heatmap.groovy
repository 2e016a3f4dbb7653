package qulymph.core

import groovy.transform.CompileStatic
import java.awt.BasicStroke
import java.awt.Color
import java.awt.Graphics2D
import java.awt.RenderingHints
import java.awt.geom.Line2D
import java.awt.geom.Rectangle2D
import java.math.MathContext
import qupath.lib.color.ColorMaps
import qupath.lib.io.PathIO
import qupath.lib.objects.PathObject
import qupath.lib.roi.interfaces.ROI

/**
 * One heatmap layer, with the report's colour scale.
 *
 * Per-patch layers are measurements of the image's tiles. Finer layers are read from their file and never
 * imported, since QuPath would count their tiles as detections in the user's annotations.
 */
@CompileStatic
class Heatmap {
    static final Color UNSCORED_COLOUR = new Color(120, 120, 120)
    /** The width of the lines that cross an unscored tile, as a fraction of its shorter side. */
    private static final double CROSS_WIDTH_FRACTION = 0.025d
    private static final String FINE_HEATMAP_FILE = 'fine-heatmap.geojson'
    private static final String SCORED_MEASUREMENT = 'Scored'
    private static final String ATTENTION = 'Attention'
    private static final String GATE = 'Gate'
    private static final String SHARE = 'Share'
    private static final String NUCLEAR_SIZE = 'Nuclear size'
    private static final String COUNT = 'Count'
    /** A layer's name is its channel, a colon and a class name. This is the order of the chooser. */
    private static final List<String> CHANNELS = [ATTENTION, GATE, SHARE, NUCLEAR_SIZE, COUNT]
    /** FULL_SCALE_SCORE of reporting/heatmap.py, for results that do not store their ranges. */
    private static final double FULL_SCALE_SCORE = 4
    private static final ColorMaps.ColorMap DIVERGING_COLOURS = ColorMaps.createColorMap(
            'qulymph diverging', [33, 247, 178] as int[], [102, 247, 24] as int[], [172, 247, 43] as int[])
    private static final ColorMaps.ColorMap SEQUENTIAL_COLOURS = ColorMaps.createColorMap(
            'qulymph sequential', [255, 65, 8] as int[], [255, 182, 29] as int[], [217, 196, 88] as int[])

    final String layer
    /** The ends of the colour scale. */
    final double minValue
    final double maxValue
    /** The plane on which the heatmap is drawn. */
    final int zIndex
    private final String channel
    private final List<Rectangle2D> tileBounds = []
    private final List<Color> tileColours = []

    /** `layer` must be one of `listLayers(files)`. */
    Heatmap(ResultFiles files, String layer) {
        this.layer = layer
        channel = getChannel(layer)
        List<PathObject> patchTiles = findTiles(files)
        zIndex = patchTiles ? patchTiles[0].getROI().getZ() : 0
        List<PathObject> tiles = isFineLayer(layer) ? PathIO.readObjects(files.findFile(FINE_HEATMAP_FILE)) : patchTiles
        List<Number> range = getRanges(files).get(layer) ?: computeRange(layer, tiles)
        minValue = range[0].doubleValue()
        maxValue = range[1].doubleValue()
        tiles.each { addTile(it) }
    }

    /** Returns the names of the layers of the image of `files`. */
    static List<String> listLayers(ResultFiles files) {
        Set<String> names = new HashSet<>()
        findTiles(files).each { names.addAll(it.getMeasurementList().getNames()) }
        names.removeIf { String name -> !(name ==~ ResultImporter.HEATMAP_LAYER_NAMES) }
        if (files.findFile(FINE_HEATMAP_FILE) != null)
            names.addAll(getRanges(files).keySet().findAll { isFineLayer(it) })
        names.findAll { getChannel(it) in CHANNELS }.sort { "${CHANNELS.indexOf(getChannel(it))}$it".toString() }
    }

    /** Returns the name of the layer with the attention for `subtype`. */
    static String getAttentionLayer(String subtype) { "$ATTENTION: $subtype" }

    /** Returns the text by which the chooser names `layer`. */
    static String formatTitle(String layer) {
        String layerChannel = getChannel(layer)
        layerChannel == GATE ? 'What a patch was judged by' : layerChannel == NUCLEAR_SIZE ? NUCLEAR_SIZE : layer
    }

    /** Returns the quantity and unit of the colour scale. */
    String getUnitDescription() {
        [(ATTENTION): 'One scale for all slides, so weak evidence is pale.',
         (GATE): "How much the model relied on each patch's image and on its typed cells.",
         (SHARE): 'Percentage of the cells nearby.',
         (NUCLEAR_SIZE): 'Mean nuclear area of the cells nearby.',
         (COUNT): 'Cells per patch of 133 × 133 µm.'].get(channel)
    }

    /** Returns the labels of the start, middle and end of the colour scale. */
    List<String> getScaleLabels() {
        if (channel == ATTENTION)
            return ['Against', 'No evidence', 'For']
        if (channel == GATE)
            return ['Its image', 'Both', 'Its cells']
        String unit = [(SHARE): '%', (NUCLEAR_SIZE): ' µm²'].getOrDefault(channel, '')
        [minValue, (minValue + maxValue) / 2, maxValue].collect { double value ->
            BigDecimal.valueOf(value).round(new MathContext(3)).stripTrailingZeros().toPlainString() + unit
        }
    }

    /** Returns the opaque colour of `value`, which is clamped to the scale. */
    Color getColour(double value) {
        new Color((channel == ATTENTION ? DIVERGING_COLOURS : SEQUENTIAL_COLOURS).getColor(value, minValue, maxValue))
    }

    /** Returns whether any tile has UNSCORED_COLOUR. */
    boolean hasUnscoredTiles() { tileColours.any { it.is(UNSCORED_COLOUR) } }

    /** Fills the tiles in the clip of `graphics`, whose coordinates are full-resolution pixels. */
    void paintTiles(Graphics2D graphics) {
        // Antialiasing would leave seams between translucent tiles.
        graphics.setRenderingHint(RenderingHints.KEY_ANTIALIASING, RenderingHints.VALUE_ANTIALIAS_OFF)
        Rectangle2D clipBounds = graphics.getClipBounds()
        for (int i = 0; i < tileBounds.size(); i++) {
            if (clipBounds == null || clipBounds.intersects(tileBounds.get(i))) {
                graphics.setColor(tileColours.get(i))
                graphics.fill(tileBounds.get(i))
                if (tileColours.get(i).is(UNSCORED_COLOUR))
                    drawCross(graphics, tileBounds.get(i))
            }
        }
    }

    /** Grey alone cannot be told from dark tissue. */
    private static void drawCross(Graphics2D graphics, Rectangle2D bounds) {
        graphics.setColor(Color.BLACK)
        graphics.setStroke(new BasicStroke((float) (CROSS_WIDTH_FRACTION * Math.min(bounds.width, bounds.height))))
        graphics.draw(new Line2D.Double(bounds.minX, bounds.minY, bounds.maxX, bounds.maxY))
        graphics.draw(new Line2D.Double(bounds.minX, bounds.maxY, bounds.maxX, bounds.minY))
    }

    private void addTile(PathObject tile) {
        double value = tile.getMeasurementList().get(layer)
        boolean isGrey = channel in [ATTENTION, GATE] && isUnscored(tile)
        if (!isGrey && Double.isNaN(value))
            return
        ROI roi = tile.getROI()
        tileBounds.add(new Rectangle2D.Double(roi.boundsX, roi.boundsY, roi.boundsWidth, roi.boundsHeight))
        tileColours.add(isGrey ? UNSCORED_COLOUR : getColour(value))
    }

    private static String getChannel(String layer) { layer.split(': ', 2)[0] }

    private static boolean isFineLayer(String layer) { getChannel(layer) in [SHARE, NUCLEAR_SIZE] }

    private static List<PathObject> findTiles(ResultFiles files) {
        files.image.getHierarchy().getTileObjects().findAll { ObjectIds.getObjectType(it) == ObjectIds.TILE }.toList()
    }

    private static Map<String, List<Number>> getRanges(ResultFiles files) {
        (Map<String, List<Number>>) files.summary.heatmap_ranges ?: new HashMap<String, List<Number>>()
    }

    /** For results without `heatmap_ranges`. */
    private static List<Number> computeRange(String layer, List<PathObject> tiles) {
        if (getChannel(layer) == ATTENTION) {
            double limit = FULL_SCALE_SCORE / tiles.count { !isUnscored(it) }.doubleValue()
            return [-limit, limit] as List<Number>
        }
        double upperBound = 1d
        for (PathObject tile : tiles) {
            if (tile.getMeasurementList().get(layer) > upperBound && tile.getMeasurementList().containsKey(layer))
                upperBound = tile.getMeasurementList().get(layer)
        }
        [0d, upperBound] as List<Number>
    }

    private static boolean isUnscored(PathObject tile) { tile.getMeasurementList().get(SCORED_MEASUREMENT) == 0d }
}
