package qulymph.core

import groovy.transform.CompileStatic
import java.util.regex.Pattern
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.objects.PathROIObject
import qupath.lib.objects.classes.PathClass
import qupath.lib.objects.hierarchy.PathObjectHierarchy
import qupath.lib.regions.ImagePlane

/**
 * Imports analysis results into an image, or removes them. Only unedited managed objects are removed.
 * Edits are detected at import, not at the start of the analysis, so edits made during it are kept.
 */
@CompileStatic
class ResultImporter {
    /** The names of the heatmap tiles' measurements. */
    public static final Pattern HEATMAP_LAYER_NAMES = ~/(?s)(Count|Attention|Gate): .*/
    /** The measurements that an import replaces on a tile that it keeps. */
    private static final Pattern TILE_MEASUREMENT_NAMES = Pattern.compile(HEATMAP_LAYER_NAMES.pattern() + '|Scored')
    private static final String ANALYSIS_KEY_PROPERTY = 'qulymph.key'

    private final ImageData<?> image
    private final PathObjectHierarchy hierarchy
    private final AnalysisRegion region
    /** The focal plane of the imported objects. */
    private final int zIndex
    private final DeletionTracker deletions

    private final List<PathObject> userObjects = []
    private final List<PathObject> existingTiles = []
    private final List<PathObject> existingCells = []
    /** The proposed regions and the excluded areas. */
    private final List<PathObject> existingRegions = []
    private final List<PathObject> existingFields = []
    private final Compartments compartments

    // The pending changes, which `commitChanges` applies.
    private final List<PathObject> removedObjects = []
    private final List<PathObject> addedObjects = []
    private final UnloadedCells unloadedCells = new UnloadedCells()

    /** The number of managed objects that are kept because the user edited them. */
    private int editedCount
    /** The number of new cells that are omitted because the user deleted them. */
    private int omittedCount

    private ResultImporter(ImageData<?> image, AnalysisRegion region, int zIndex) {
        this.image = image
        this.region = region
        this.zIndex = zIndex
        hierarchy = image.getHierarchy()
        deletions = DeletionTracker.read(image)
        compartments = new Compartments(image)
        for (PathObject object : hierarchy.getFlattenedObjectList(null)) {
            int objectType = ObjectIds.getObjectType(object)
            if (objectType == ObjectIds.CELL)
                existingCells.add(object)
            else if (objectType == ObjectIds.TILE)
                existingTiles.add(object)
            else if (objectType == ObjectIds.USER_CREATED)
                userObjects.add(object)
            else if (objectType == ObjectIds.FIELD)
                existingFields.add(object)
            else if (objectType != ObjectIds.COMPARTMENT)
                existingRegions.add(object)
        }
    }

    /** Returns the key of the full-image analysis whose objects `image` holds, or '' if there is none. */
    static String getAnalysisKey(ImageData<?> image) {
        String analysisKey = (String) image.getProperty(ANALYSIS_KEY_PROPERTY)
        analysisKey && !DeletionTracker.read(image).hasClearedImport ? analysisKey : ''
    }

    /** Returns whether the last import into `image` was that of a full-image analysis. */
    static boolean hasAnalysisKey(ImageData<?> image) { image.getProperty(ANALYSIS_KEY_PROPERTY) != null }

    /** Returns whether `image` has an unedited heatmap tile. */
    static boolean hasResults(ImageData<?> image) {
        image.getHierarchy().getTileObjects().any {
            ObjectIds.getObjectType(it) == ObjectIds.TILE && !ObjectIds.isEdited(it)
        }
    }

    /**
     * Replaces the cells in `region`, the heatmap, the proposed regions and the compartments with `results`.
     * Without `importCells`, the cells' classes are assigned to external detections instead.
     * Returns a message about the objects that were kept, omitted or not loaded, or ''.
     */
    static String importResults(
            ImageData<?> image, AnalysisResults results, AnalysisRegion region, boolean importCells, int zIndex) {
        ResultImporter importer = new ResultImporter(image, region, zIndex)
        int preclassifiedCount = importCells ? 0 : ExternalDetections.assignClasses(image, results.cells)
        importer.replaceCells(importCells ? results.cells : new ArrayList<CellRecord>(), results)
        // An image has only one heatmap, since attention must sum to the scores.
        importer.replaceObjects(importer.existingTiles, results.tiles)
        importer.replaceObjects(importer.existingRegions, results.regions)
        // A selection's compartments end at its border, so those of the full image take precedence.
        if (region.isFullImage() || !CellCounts.isFullyAnalysed(image) || !importer.compartments.annotations)
            importer.replaceCompartments(results.compartments, results.fields)
        if (region.isFullImage() || region.objects.size() == 1) {
            PathObject target = region.isFullImage() ? image.getHierarchy().getRootObject() : region.objects[0]
            Measurements.replaceMatching(target, AnalysisResults.MANAGED_NAMES, results.measurements)
        }
        if (results.pixelAreaMm2)
            CellCounts.recordAnalysis(image, region, results.pixelAreaMm2, results.cellTypes)
        importer.commitChanges(region.isFullImage() ? results.analysisKey : null, results.correctedStates, false)
        importer.describeImport(results.deletedCount, preclassifiedCount)
    }

    /** Replaces the cells in `region` with those of `results`, and keeps the other results. */
    static void loadCells(ImageData<?> image, AnalysisResults results, AnalysisRegion region, int zIndex) {
        String analysisKey = getAnalysisKey(image)
        ResultImporter importer = new ResultImporter(image, region, zIndex)
        importer.replaceCells(results.cells, results)
        importer.commitChanges(analysisKey, results.correctedStates, true)
    }

    /** Removes all results from `image`. Returns the number of objects kept because the user edited them. */
    static int removeResults(ImageData<?> image) {
        ResultImporter importer = new ResultImporter(image, AnalysisRegion.FULL_IMAGE, 0)
        ExternalDetections.clearClasses(image)
        CellCounts.clearAnalysis(image)
        importer.removeCells()
        importer.replaceObjects(importer.existingTiles, [])
        importer.replaceObjects(importer.existingRegions, [])
        importer.replaceCompartments([], [])
        for (PathObject object : image.getHierarchy().getAllObjects(true)) {
            if (!object.isDetection())
                Measurements.replaceMatching(object, AnalysisResults.MANAGED_NAMES, [:])
        }
        importer.commitChanges(null, [], false)
        importer.editedCount
    }

    private void removeCells() {
        for (PathObject cell : existingCells) {
            if (CellLabels.isCorrected(cell) || ObjectIds.isEdited(cell))
                editedCount++
            else
                removedObjects.add(cell)
        }
    }

    /** Replaces the unedited cells in `region` with `newCells` and the unloaded cells of `results`. */
    private void replaceCells(List<CellRecord> newCells, AnalysisResults results) {
        List<Long> occupiedPositions = []
        Map<Long, PathObject> staleCells = new HashMap<>(2 * existingCells.size())
        for (PathObject cell : existingCells) {
            if (!region.containsPosition(ObjectIds.getPosition(cell)))
                continue
            CellLabels.setCorrectedFlag(cell, false)
            if (ObjectIds.isEdited(cell)) {
                editedCount++
                occupiedPositions.add(ObjectIds.getPosition(cell))
                occupiedPositions.add(NucleusGeometry.packCentroid(cell))
            } else {
                PathObject duplicate = staleCells.put(ObjectIds.getPosition(cell), cell)
                if (duplicate != null)
                    removedObjects.add(duplicate)
            }
        }
        for (PathObject object : userObjects) {
            // Such a detection was imported by the user from qulymph's GeoJSON.
            if (object.isDetection() && results.cellTypes.contains(object.getPathClass()))
                occupiedPositions.add(NucleusGeometry.packCentroid(object))
        }
        double radiusPx = results.matchRadiusPx
        PositionIndex<Long> deletedIndex = PositionIndex.fromPositions(deletions.deletedPositions, radiusPx)
        PositionIndex<Long> occupiedIndex = PositionIndex.fromPositions(occupiedPositions, radiusPx)

        for (CellRecord record : newCells) {
            // A cell with the same outline is kept, with any parent and measurements that the user gave it.
            PathObject existingCell = staleCells.get(record.position)
            if (existingCell != null && record.applyTo(existingCell))
                moveToPlane(staleCells.remove(record.position))
            else if (deletedIndex.hasItemAt(record.position))
                omittedCount++
            else if (!occupiedIndex.hasItemAt(record.position))
                addedObjects.add(record.createObject())
        }
        keepUnloadedCellsOutsideRegion()

        // A cell with extra measurements keeps its object, even if the new results do not load it.
        Map<Long, PathObject> pinnedCells = staleCells.findAll { hasExtraMeasurements(it.value, results) }
        UnloadedCells newUnloadedCells = results.unloadedCells
        for (int i = 0; i < newUnloadedCells.count; i++) {
            long position = newUnloadedCells.getPosition(i)
            PathClass pathClass = newUnloadedCells.getPathClass(i)
            PathObject pinnedCell = pinnedCells.isEmpty() ? null : pinnedCells.get(position)
            if (pinnedCell != null && pinnedCell.getPathClass() == pathClass)
                staleCells.remove(position)
            else if (!deletedIndex.hasItemAt(position) && !occupiedIndex.hasItemAt(position))
                unloadedCells.addCell(position, pathClass)
        }
        removedObjects.addAll(staleCells.values())

        if (existingCells.size() - removedObjects.size() + addedObjects.size() > UnloadedCells.getMaxCellCount())
            unloadCellsOutsideRegion(results)
    }

    private void keepUnloadedCellsOutsideRegion() {
        UnloadedCells previousCells = UnloadedCells.read(image)
        for (int i = 0; i < previousCells.count; i++) {
            if (!region.containsPosition(previousCells.getPosition(i)))
                unloadedCells.addCell(previousCells.getPosition(i), previousCells.getPathClass(i))
        }
    }

    private void unloadCellsOutsideRegion(AnalysisResults results) {
        for (PathObject cell : existingCells) {
            long position = ObjectIds.getPosition(cell)
            if (region.containsPosition(position) || !cell.isDetection())
                continue
            if (!hasExtraMeasurements(cell, results) && !ObjectIds.isEdited(cell)) {
                unloadedCells.addCell(position, cell.getPathClass())
                removedObjects.add(cell)
            }
        }
    }

    /** Returns whether `cell` has the corrected flag or a measurement that the user added. */
    private static boolean hasExtraMeasurements(PathObject cell, AnalysisResults results) {
        cell.getMeasurementList().size() > results.cellMeasurementNames.size()
    }

    private void replaceCompartments(List<PathObject> newCompartments, List<PathObject> newFields) {
        CompartmentChanges changes = compartments.replaceAnnotations(newCompartments, region.objects)
        changes.unchangedObjects.each { moveToPlane(it) }
        addedObjects.addAll(changes.addedObjects)
        removedObjects.addAll(changes.removedObjects)
        editedCount += changes.editedCount
        replaceObjects(existingFields, newFields)
    }

    /**
     * Replaces tiles, regions or fields. An existing object that is edited, is identical to its replacement
     * or defines `region` is kept, and takes the replacement's measurements.
     */
    private void replaceObjects(List<PathObject> existingObjects, List<PathObject> newObjects) {
        Map<Long, PathObject> newObjectsByKey = newObjects.collectEntries { [ObjectIds.getKey(it), it] }
        for (PathObject existing : existingObjects) {
            PathObject replacement = newObjectsByKey.get(ObjectIds.getKey(existing))
            if (ObjectIds.isEdited(existing)) {
                editedCount++
            } else if (replacement?.getID() == existing.getID() || region.objects.contains(existing)) {
                moveToPlane(existing)
            } else {
                removedObjects.add(existing)
                continue
            }
            newObjectsByKey.remove(ObjectIds.getKey(existing))
            Map<String, Number> values = replacement?.getMeasurements() ?: new HashMap<String, Number>()
            Measurements.replaceMatching(existing, TILE_MEASUREMENT_NAMES, values)
        }
        addedObjects.addAll(newObjectsByKey.values())
    }

    private void commitChanges(String analysisKey, List<Map> correctedStates, boolean extendLastImport) {
        updateHierarchy()
        deletions.write(extendLastImport)
        unloadedCells.write(image)
        updateEditableAssignments()
        CellLabels.applyStates(image, correctedStates)
        CellCounts.updateMeasurements(image)
        if (analysisKey)
            image.setProperty(ANALYSIS_KEY_PROPERTY, analysisKey)
        else
            image.removeProperty(ANALYSIS_KEY_PROPERTY)
        hierarchy.fireHierarchyChangedEvent(this)
    }

    private void updateHierarchy() {
        // A user's annotation that was the parent of removed objects becomes the parent of the new cells in it.
        List<AnalysisRegion> parentRegions = removedObjects.collect { it.getParent() }.toSet()
                .findAll { it.getROI()?.isArea() && !it.isDetection() && ObjectIds.isUserCreated(it) }
                .sort { it.getROI().getArea() }
                .collect { AnalysisRegion.fromAreas([it]) }
        hierarchy.getSelectionModel().deselectObjects(removedObjects)
        hierarchy.removeObjects(removedObjects, true)
        for (PathObject object : addedObjects) {
            moveToPlane(object)
            findParent(object, parentRegions).addChildObject(object)
        }
    }

    private PathObject findParent(PathObject object, List<AnalysisRegion> parentRegions) {
        if (ObjectIds.isManagedCell(object)) {
            for (AnalysisRegion parent : parentRegions) {
                if (parent.getPlaneIndex() == zIndex && parent.containsPosition(ObjectIds.getPosition(object)))
                    return parent.objects.get(0)
            }
        }
        hierarchy.getRootObject()
    }

    private void updateEditableAssignments() {
        Set<Long> assignments = ImageProperties.EDITABLE_ASSIGNMENTS.read(image)
        for (PathObject object : removedObjects) {
            if (object.isAnnotation())
                assignments.remove(ObjectIds.hashCurrentAssignment(object))
        }
        for (PathObject object : addedObjects) {
            if (object.isAnnotation() && ObjectIds.isManagedCell(object))
                assignments.add(ObjectIds.hashCurrentAssignment(object))
        }
        ImageProperties.EDITABLE_ASSIGNMENTS.write(image, assignments)
    }

    private void moveToPlane(PathObject object) {
        if (object.getROI().getZ() != zIndex)
            ((PathROIObject) object).setROI(object.getROI().updatePlane(ImagePlane.getPlane(zIndex, 0)))
    }

    private String describeImport(int storedDeletionCount, int preclassifiedCount) {
        List<String> sentences = [
                formatCount('Kept %,d objects that you edited.', editedCount),
                formatCount('Left out %,d cells that you deleted; Restore deleted cells, in the menu, ' +
                        'brings them back.', omittedCount + storedDeletionCount),
                formatCount("QuPath has no room for %,d of the cells. All are counted; 'Load the cells in view', " +
                        'in the menu, shows them.', unloadedCells.count),
                formatCount('Kept the class of %,d detections that had one.', preclassifiedCount)]
        sentences.findAll().join(' ')
    }

    /** Returns '' if `count` is 0. */
    private static String formatCount(String format, int count) {
        count ? String.format(Locale.ROOT, format, count) : ''
    }
}
