package qulymph.core

import groovy.transform.CompileStatic
import qupath.lib.common.ColorTools
import qupath.lib.images.ImageData
import qupath.lib.measurements.MeasurementList
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass
import qupath.lib.objects.classes.PathClassTools

/** Finds an image's managed cells, and applies the correction store's labels to them. */
@CompileStatic
class CellLabels {
    /** The measurement that flags a cell whose class a person assigned. */
    private static final String CORRECTED_MEASUREMENT = 'Corrected'
    /** The correction store rejects longer labels. */
    static final int MAX_LABEL_LENGTH = 100
    private static final double MATCH_RADIUS_PX = 2
    private static final Map<String, String> FULL_NAMES =
            [LBC: 'large B cell', CC: 'centrocyte', RM: 'round, medium-sized cell']

    /** Returns whether `pathClass` can be stored as a cell's label. */
    static boolean isValidLabel(PathClass pathClass) {
        pathClass != null && !PathClassTools.isIgnoredClass(pathClass) &&
                pathClass.toString().length() <= MAX_LABEL_LENGTH
    }

    /** Returns the `label` and `colour` fields of an edit record. */
    static Map<String, Object> describeLabel(PathClass label) {
        int rgb = label.getColor()
        [label: label.toString(), colour: [ColorTools.red(rgb), ColorTools.green(rgb), ColorTools.blue(rgb)]] as Map
    }

    /** Returns the name of `pathClass`, with the full form of one of the paper's abbreviations. */
    static String formatClassName(PathClass pathClass) {
        String fullName = FULL_NAMES.get(String.valueOf(pathClass))
        fullName ? "$pathClass ($fullName)" : String.valueOf(pathClass)
    }

    /** Returns the managed cells of `image`, both detections and annotations. */
    static List<PathObject> findCells(ImageData<?> image) {
        List<PathObject> cells = []
        for (PathObject object : image.getHierarchy().getFlattenedObjectList(null)) {
            if (ObjectIds.isManagedCell(object))
                cells.add(object)
        }
        cells
    }

    /** Returns, for each [x, y] in pixels, the managed cell within MATCH_RADIUS_PX of it, or null. */
    static PathObject[] findCellsAt(ImageData<?> image, List points) {
        PathObject[] matchedCells = new PathObject[points.size()]
        if (points.isEmpty())
            return matchedCells
        PositionIndex<Integer> pointIndex = new PositionIndex<>()
        for (int i = 0; i < points.size(); i++) {
            List<Number> point = (List<Number>) points.get(i)
            pointIndex.insertSquare(point[0].doubleValue(), point[1].doubleValue(), MATCH_RADIUS_PX, i)
        }
        for (PathObject cell : findCells(image)) {
            for (int i : pointIndex.findItemsAt(ObjectIds.getPosition(cell)))
                matchedCells[i] = cell
        }
        matchedCells
    }

    /** Returns whether `cell` is flagged as labelled by a person. */
    static boolean isCorrected(PathObject cell) { cell.getMeasurementList().containsKey(CORRECTED_MEASUREMENT) }

    /** Adds or removes the flag that `isCorrected` reads. */
    static void setCorrectedFlag(PathObject cell, boolean hasCorrection) {
        if (hasCorrection == isCorrected(cell))
            return
        MeasurementList measurements = cell.getMeasurementList()
        if (hasCorrection)
            measurements.put(CORRECTED_MEASUREMENT, 1d)
        else
            measurements.removeAll(CORRECTED_MEASUREMENT)
        measurements.close()
    }

    /** Sets the class and the corrected flag of `cell`, so that a later scan finds no edit. */
    static void setSyncedClass(PathObject cell, PathClass pathClass, boolean hasCorrection) {
        cell.setPathClass(pathClass)
        ObjectIds.acceptClass(cell)
        setCorrectedFlag(cell, hasCorrection)
    }

    /**
     * Applies the backend's cell `states` (`x`, `y`, `name`, `colour`, `corrected`), and returns the
     * cells that changed. A cell with an edit that is not yet stored is skipped.
     */
    static List<PathObject> applyStates(ImageData<?> image, List<Map> states) {
        List<PathObject> changedCells = []
        PathObject[] cells = findCellsAt(image, states.collect { [it.x, it.y] })
        for (int i = 0; i < cells.length; i++) {
            PathObject cell = cells[i]
            if (cell == null || !ObjectIds.wasImportedAs(cell, cell.getPathClass()))
                continue
            PathClass pathClass = AnalysisResults.parsePathClass(states[i])
            boolean hasCorrection = (boolean) states[i].corrected
            if (pathClass != cell.getPathClass() || hasCorrection != isCorrected(cell)) {
                setSyncedClass(cell, pathClass, hasCorrection)
                changedCells.add(cell)
            }
        }
        changedCells
    }
}
