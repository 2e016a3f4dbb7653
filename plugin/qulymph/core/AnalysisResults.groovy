package qulymph.core

import groovy.transform.CompileStatic
import java.nio.file.Files
import java.nio.file.Path
import java.util.regex.Pattern
import qupath.lib.common.ColorTools
import qupath.lib.io.GsonTools
import qupath.lib.io.PathIO
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass

/** The content of a results directory, as managed QuPath objects that are not yet in an image. */
@CompileStatic
class AnalysisResults {
    /** The names of the measurements and metadata fields that an import replaces. */
    static final Pattern MANAGED_NAMES = Pattern.compile(
            '(?s)qulymph (cells|tissue mm\\^2|subtype|model|model note|no call|warning|' +
                    '(counts|probabilities) unreliable|(count|per mm\\^2|share|probability|architecture): .*)')
    private static final String MANIFEST_FILE = 'placement.json'
    private static final String CELLS_FILE = 'cells.bin'
    private static final int MAX_EDITABLE_CELL_COUNT = 30_000

    /** Identifies the analysis by all its inputs. */
    final String analysisKey
    /** Two centres within this distance belong to the same nucleus. */
    final double matchRadiusPx
    /** 0 if the image's resolution is too low for cell detection. */
    final double pixelAreaMm2
    /** The number of cells that the backend omitted because the user deleted them. */
    final int deletedCount
    /** The corrected cells, in the format of `CellLabels.applyStates`. */
    final List<Map> correctedStates
    final List<PathClass> cellTypes
    /** The remaining classes to add to QuPath's class list. */
    final List<PathClass> otherClasses
    final List<String> cellMeasurementNames
    final List<CellRecord> cells = []
    final UnloadedCells unloadedCells = new UnloadedCells()
    final List<PathObject> tiles = []
    /** The proposed regions and the excluded areas. */
    final List<PathObject> regions = []
    final List<PathObject> compartments = []
    /** The counted high-power fields. */
    final List<PathObject> fields = []
    /** The measurements of the analysed image or annotation. */
    final Map<String, Number> measurements

    private AnalysisResults(Map manifest) {
        analysisKey = manifest.key
        matchRadiusPx = (double) manifest.sameCellPx
        pixelAreaMm2 = (double) manifest.pixelMm2
        deletedCount = ((Number) manifest.deleted).intValue()
        correctedStates = (List<Map>) manifest.corrected
        cellTypes = ((List<Map>) manifest.cellTypes).collect { parsePathClass(it) }
        otherClasses = ((List<Map>) manifest.otherClasses).collect { parsePathClass(it) }
        cellMeasurementNames = (List<String>) manifest.cellMeasurements
        measurements = (Map<String, Number>) manifest.measurements
    }

    /** Reads the results in `directory`, and deletes its cells.bin. With `isEditable`, cells are annotations. */
    static AnalysisResults read(Path directory, boolean isEditable) {
        // The manifest is parsed first, since a PathClass keeps the colour with which it was first created.
        AnalysisResults results = new AnalysisResults(readJson(directory.resolve(MANIFEST_FILE)))
        int cellCount = results.measurements['qulymph cells']?.intValue() ?: 0
        if (isEditable && cellCount > MAX_EDITABLE_CELL_COUNT) {
            throw new QulymphException("The selection has more than $MAX_EDITABLE_CELL_COUNT cells, too many for " +
                    'QuPath to handle as annotations; select a smaller area, or turn editable cells off.')
        }
        Path cellsFile = directory.resolve(CELLS_FILE)
        results.cells.addAll(CellColumns.readCells(
                cellsFile, results.cellTypes, results.cellMeasurementNames, isEditable, results.unloadedCells))
        Files.delete(cellsFile)
        results.tiles.addAll(readManagedObjects(directory.resolve('heatmap.geojson'), ObjectIds.TILE))
        results.regions.addAll(readManagedObjects(directory.resolve('regions.geojson'), ObjectIds.REGION))
        results.regions.addAll(readManagedObjects(directory.resolve('excluded.geojson'), ObjectIds.EXCLUDED))
        results.fields.addAll(readManagedObjects(directory.resolve('fields.geojson'), ObjectIds.FIELD))
        results.compartments.addAll(readCompartments(directory.resolve('compartments.geojson')))
        results
    }

    /** Returns the metadata fields that the results in `directory` give their project entry. */
    static Map<String, String> readEntryMetadata(Path directory) {
        (Map<String, String>) readJson(directory.resolve(MANIFEST_FILE)).metadata
    }

    /** Returns whether an import replaces the measurement or metadata field `name`. */
    static boolean isManagedName(String name) { MANAGED_NAMES.matcher(name).matches() }

    /** Parses a file that holds one JSON object. */
    static Map readJson(Path file) { GsonTools.getInstance().fromJson(Files.readString(file), Map) }

    /** Returns the class for a JSON object with `name` and `colour` ([red, green, blue], 0 to 255). */
    static PathClass parsePathClass(Map json) {
        List<Number> rgb = (List<Number>) json.colour
        int packedColour = ColorTools.packRGB(rgb[0].intValue(), rgb[1].intValue(), rgb[2].intValue())
        PathClass.fromString((String) json.name, packedColour)
    }

    /** A request to load cells writes no GeoJSON, so a missing file has no objects. */
    private static List<PathObject> readObjects(Path file) {
        Files.exists(file) ? PathIO.readObjects(file) : new ArrayList<PathObject>()
    }

    /** A feature's ID is a digest of its class and outline, so an unchanged compartment keeps its key. */
    private static List<PathObject> readCompartments(Path file) {
        readObjects(file).each { PathObject compartment ->
            // This class covers most tissue, and QuPath's brush and wand edit any unlocked annotation that they touch.
            compartment.setLocked(compartment.getClassification() == Compartments.INTERFOLLICULAR)
            ObjectIds.assignId(compartment, ObjectIds.COMPARTMENT, ObjectIds.getKey(compartment))
        }
    }

    private static List<PathObject> readManagedObjects(Path file, int objectType) {
        List<PathObject> objects = readObjects(file)
        for (PathObject object : objects) {
            long position = ObjectIds.packPosition(object.getROI().getCentroidX(), object.getROI().getCentroidY())
            ObjectIds.assignId(object, objectType, position ^ Objects.hashCode(object.getName()))
        }
        objects
    }
}
