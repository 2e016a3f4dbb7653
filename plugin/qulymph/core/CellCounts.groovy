package qulymph.core

import groovy.transform.CompileStatic
import java.util.regex.Pattern
import org.locationtech.jts.geom.Geometry
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass

/** Measures the count, density and fraction of each cell type in user-created annotations and TMA cores. */
@CompileStatic
class CellCounts {
    private static final Pattern MEASUREMENT_NAMES = ~/(?s)qulymph (cells|(count|per mm\^2|share): .*)/
    /** The area of one pixel in mm². */
    private static final String PIXEL_AREA_PROPERTY = 'qulymph.pixel'
    /** The union of the analysed regions as hexadecimal WKB; '' for the full image. */
    private static final String ANALYSED_REGION_PROPERTY = 'qulymph.analysed'
    /** The names of the cell types, one per line, so that a type without cells is measured as 0. */
    private static final String CELL_TYPES_PROPERTY = 'qulymph.cellTypes'

    /** Adds `region` to the analysed part of `image`, and stores what `computeMeasurements` needs. */
    static void recordAnalysis(
            ImageData<?> image, AnalysisRegion region, double pixelAreaMm2, List<PathClass> cellTypes) {
        String previousWkbHex = image.getProperty(ANALYSED_REGION_PROPERTY)
        String wkbHex
        if (region.isFullImage() || previousWkbHex == '')
            wkbHex = ''
        else if (previousWkbHex == null)
            wkbHex = region.wkbHex
        else
            wkbHex = AnalysisRegion.fromGeometry(readAnalysedGeometry(image).union(region.geometry)).wkbHex
        image.setProperty(ANALYSED_REGION_PROPERTY, wkbHex)
        image.setProperty(PIXEL_AREA_PROPERTY, pixelAreaMm2)
        image.setProperty(CELL_TYPES_PROPERTY, cellTypes.join('\n'))
    }

    /** Removes the properties that `recordAnalysis` stored. */
    static void clearAnalysis(ImageData<?> image) {
        [PIXEL_AREA_PROPERTY, ANALYSED_REGION_PROPERTY, CELL_TYPES_PROPERTY].each { image.removeProperty(it) }
    }

    /** Returns whether cells were detected in any part of `image`. */
    static boolean isAnalysed(ImageData<?> image) { image.getProperty(PIXEL_AREA_PROPERTY) != null }

    /** Returns whether cells were detected in the full image. */
    static boolean isFullyAnalysed(ImageData<?> image) { image.getProperty(ANALYSED_REGION_PROPERTY) == '' }

    /** Returns the names of the cell types of the last analysis of `image`. */
    static List<String> listCellTypeNames(ImageData<?> image) {
        ((String) image.getProperty(CELL_TYPES_PROPERTY) ?: '').readLines()
    }

    /** Computes and applies the measurements of every area in `image`. */
    static void updateMeasurements(ImageData<?> image) { applyMeasurements(computeMeasurements(image)) }

    /** Writes the result of `computeMeasurements` to its objects. */
    static void applyMeasurements(Map<PathObject, Map<String, Number>> measurementsByArea) {
        measurementsByArea.each { area, values -> Measurements.replaceMatching(area, MEASUREMENT_NAMES, values) }
    }

    /**
     * Returns the measurements of each user-created area, without modifying `image`. An area that
     * extends beyond the analysed region gets none, since its counts would be too low.
     */
    static Map<PathObject, Map<String, Number>> computeMeasurements(ImageData<?> image) {
        Map<PathObject, Map<String, Number>> measurementsByArea = [:]
        if (!isAnalysed(image))
            return measurementsByArea
        List<PathObject> objects = image.getHierarchy().getFlattenedObjectList(null)
        Geometry analysedGeometry = readAnalysedGeometry(image)?.buffer(1d)
        Map<AnalysisRegion, Map<PathClass, Integer>> countsByRegion = [:]
        for (PathObject object : objects) {
            if (!ObjectIds.isUserCreated(object) || object.isDetection() || !AnalysisRegion.hasArea(object))
                continue
            AnalysisRegion region = AnalysisRegion.fromAreas([object])
            measurementsByArea.put(object, new HashMap<String, Number>())
            if (analysedGeometry == null || analysedGeometry.covers(region.geometry))
                countsByRegion.put(region, new HashMap<PathClass, Integer>())
        }
        if (countsByRegion.isEmpty())
            return measurementsByArea

        Set<PathClass> cellTypes = readCellTypes(image)
        cellTypes.addAll(countLoadedCells(image, objects, countsByRegion))
        cellTypes.addAll(countUnloadedCells(image, countsByRegion))
        double pixelAreaMm2 = (double) image.getProperty(PIXEL_AREA_PROPERTY)
        countsByRegion.each { region, counts ->
            double areaMm2 = region.geometry.getArea() * pixelAreaMm2
            measurementsByArea.put(region.objects[0], formatMeasurements(counts, cellTypes, areaMm2))
        }
        measurementsByArea
    }

    /** Adds the classified cells among `objects` to `countsByRegion`, and returns all their classes. */
    private static Set<PathClass> countLoadedCells(
            ImageData<?> image, List<PathObject> objects, Map<AnalysisRegion, Map<PathClass, Integer>> countsByRegion) {
        PositionIndex<AnalysisRegion> regionIndex = new PositionIndex<>()
        for (AnalysisRegion region : countsByRegion.keySet())
            regionIndex.insertBox(region.geometry.getEnvelopeInternal(), region)
        boolean includeExternal = !ImageProperties.EXTERNAL_ASSIGNMENTS.read(image).isEmpty()
        Set<PathClass> cellTypes = new HashSet<>()
        for (PathObject cell : objects) {
            boolean isManaged = ObjectIds.isManagedCell(cell)
            boolean isCounted = isManaged || includeExternal && ExternalDetections.isExternalDetection(cell)
            if (!isCounted || cell.getPathClass() == null)
                continue
            cellTypes.add(cell.getPathClass())
            long position = isManaged ? ObjectIds.getPosition(cell) : NucleusGeometry.packCentroid(cell)
            for (AnalysisRegion region : regionIndex.findItemsAt(position)) {
                if (region.containsPosition(position))
                    incrementCount(countsByRegion.get(region), cell.getPathClass())
            }
        }
        cellTypes
    }

    /** Adds the unloaded cells of `image` to `countsByRegion`, and returns all their classes. */
    private static List<PathClass> countUnloadedCells(
            ImageData<?> image, Map<AnalysisRegion, Map<PathClass, Integer>> countsByRegion) {
        UnloadedCells cells = UnloadedCells.read(image)
        for (AnalysisRegion region : countsByRegion.keySet()) {
            Map<PathClass, Integer> counts = countsByRegion.get(region)
            for (int i = 0; i < cells.count; i++) {
                if (region.containsPosition(cells.getPosition(i)))
                    incrementCount(counts, cells.getPathClass(i))
            }
        }
        cells.pathClasses
    }

    private static void incrementCount(Map<PathClass, Integer> counts, PathClass cellType) {
        counts.put(cellType, counts.getOrDefault(cellType, 0) + 1)
    }

    private static Map<String, Number> formatMeasurements(
            Map<PathClass, Integer> counts, Set<PathClass> cellTypes, double areaMm2) {
        int totalCount = (int) counts.values().sum(0)
        Map<String, Number> values = ['qulymph cells': (Number) totalCount]
        for (PathClass cellType : cellTypes.sort { it.toString() }) {
            int count = counts.getOrDefault(cellType, 0)
            values.put('qulymph count: ' + cellType, count)
            values.put('qulymph per mm^2: ' + cellType, count / areaMm2)
            values.put('qulymph share: ' + cellType, count / (double) totalCount)
        }
        values
    }

    private static Set<PathClass> readCellTypes(ImageData<?> image) {
        listCellTypeNames(image).collect { PathClass.fromString(it) }.toSet()
    }

    /** Returns null for the full image. */
    private static Geometry readAnalysedGeometry(ImageData<?> image) {
        AnalysisRegion.fromWkbHex((String) image.getProperty(ANALYSED_REGION_PROPERTY)).geometry
    }
}
