package qulymph.core

import groovy.transform.CompileStatic
import qupath.lib.geom.Point2
import qupath.lib.images.ImageData
import qupath.lib.io.GsonTools
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass
import qupath.lib.roi.RectangleROI
import qupath.lib.roi.interfaces.ROI

/**
 * The user's edits to an image, as records for the correction store. A prediction is never an edit.
 *
 * A cell's record has `x` and `y` in full-resolution pixels and `how`, the edit type. It may also have
 * `label`, `colour`, `outline`, `origin` (the object or point that gave the label), and `asked` or `unasked`.
 * `AreaEdits` adds the records of areas.
 */
@CompileStatic
class ImageEdits {
    /** The fields of a record whose annotation the user selected for a command. */
    private static final Map EXPLICIT = [asked: true].asImmutable()
    /** The fields of a record whose annotation may have been drawn for another purpose. */
    private static final Map IMPLICIT = [unasked: true].asImmutable()
    /** An annotation that contains more detections is an area, not the outline of one nucleus. */
    private static final int MAX_DETECTIONS_PER_NUCLEUS = 3
    /** A loose bound. The backend, which knows the pixel size, decides whether an outline is a nucleus. */
    private static final double MAX_NUCLEUS_SIZE_PX = 400

    final ImageData<?> image
    /** For a saved image, the version of the file that was scanned. */
    String fileVersion

    /** At each packed position, only the latest record is kept. */
    private final Map<Long, Map> recordsByPosition = new LinkedHashMap<>()
    private final List<String> warnings = []
    /** The current classes of the managed cells. */
    private final Set<PathClass> cellClasses = new HashSet<>()
    private final Map<UUID, PathClass> labelsByCellId = [:]
    private final Set<Long> deletedPositions = new HashSet<>()
    private final Set<Long> automaticAssignments
    private LabelAttribution attribution
    private LabelSources labelSources
    private AreaEdits areaEdits

    private ImageEdits(ImageData<?> image) {
        this.image = image
        automaticAssignments = ImageProperties.AUTOMATIC_ASSIGNMENTS.read(image)
    }

    /**
     * Returns the edits in `image`, without modifying it.
     *
     * Without `isCommand`, the scan runs in the background. It then ignores deletions and areas, which the user
     * may still undo or be drawing, and unlogged class changes, which a running classifier may be making.
     */
    static ImageEdits scan(ImageData<?> image, boolean isCommand) {
        ImageEdits edits = new ImageEdits(image)
        // Deletions come first, so that a nucleus drawn at the position of a deleted one takes precedence.
        if (isCommand)
            edits.scanDeletions()
        List<PathObject> cells = CellLabels.findCells(image)
        edits.labelSources = new LabelSources(
                image, !cells.isEmpty(), { PathObject annotation -> edits.hasAutomaticClass(annotation) })
        edits.areaEdits = new AreaEdits(image, edits.labelSources)
        if (isCommand)
            edits.scanAreas()
        edits.scanCells(cells, isCommand)
        edits.scanAnnotations(cells)
        edits
    }

    /**
     * Records the current class as the label of the cells among `objects` and inside its annotations.
     * Returns the number of cells.
     */
    int confirmCells(Collection<PathObject> objects, String editType) {
        Set<PathObject> cells = new HashSet<>(
                objects.findAll { ObjectIds.isManagedCell(it) }.toList() +
                        findCellsIn(objects.findAll { it.isAnnotation() && !ObjectIds.isManagedCell(it) }))
        int confirmedCount = 0
        for (PathObject cell : cells) {
            if (CellLabels.isValidLabel(cell.getPathClass())) {
                recordCellLabel(cell, cell.getPathClass(), editType)
                confirmedCount++
            }
        }
        confirmedCount
    }

    /**
     * Records `label`, which the user gave the managed `cell` earlier, even if an import has reclassified the cell
     * since. A later class from the user takes precedence.
     */
    void confirmLabel(PathObject cell, PathClass label, String editType) {
        boolean hasPredictedClass = ObjectIds.wasImportedAs(cell, cell.getPathClass()) && !CellLabels.isCorrected(cell)
        PathClass latestLabel = hasPredictedClass ? label : cell.getPathClass()
        if (CellLabels.isValidLabel(latestLabel))
            recordCellLabel(cell, latestLabel, editType)
    }

    /**
     * Records each annotation's class as the label of the cells inside it or under its points.
     * Returns the number of labels.
     */
    int labelCells(Collection<PathObject> annotations) {
        int labelCount = 0
        Collection<PathObject> sources = annotations.findAll { it.isAnnotation() && !hasImportedAreaClass(it) }
        // The smallest comes last, so that an area inside another takes precedence.
        for (PathObject annotation : sources.sort { -it.getROI().getArea() }) {
            PathClass label = annotation.getPathClass()
            List<PathObject> cells = findCellsIn([annotation])
            if (cells.size() <= 1 && isNucleusCandidate(annotation.getROI())) {
                recordOutline(annotation, label, EXPLICIT)
                labelCount++
            } else if (CellLabels.isValidLabel(label)) {
                for (PathObject cell : cells) {
                    recordAnnotationEdit(annotation, annotation.getID().toString(), label, ObjectIds.getPosition(cell),
                            'area', EXPLICIT + [outline: formatOutline(cell.getROI())])
                }
                labelCount += cells.size() + recordPoints(annotation, EXPLICIT)
            }
        }
        labelCount
    }

    /** Records the outline of `annotation` as a nucleus, and its class, if any, as the label. */
    void addNucleus(PathObject annotation) { recordOutline(annotation, annotation.getPathClass(), EXPLICIT) }

    /** Records that the managed `cell`, which the caller has removed, is no cell. `editType` gives the reason. */
    void rejectCell(PathObject cell, String editType) { recordEdit(null, ObjectIds.getPosition(cell), editType, [:]) }

    /** Records each classified area among `objects` as an area correction, and returns their number. */
    int labelAreas(Collection<PathObject> objects) { areaEdits.labelAreas(objects) }

    /** Returns the edit records, followed by the report of `LabelSources`. */
    List<Map> getRecords() { recordsByPosition.values().toList() + areaEdits.records + labelSources.report }

    /** Returns `getRecords` as one line of JSON. */
    String toJson() { GsonTools.getInstance(false).toJson(records) }

    /** Returns a message about the changes that were not recorded as corrections, or ''. */
    String getWarning() { warnings.join(' ') }

    /** Returns whether `markSynced` would modify the image. */
    boolean needsSync() {
        labelsByCellId || deletedPositions || attribution.needsSync() || labelSources.needsSync() ||
                areaEdits.needsSync()
    }

    /**
     * Marks the edits as stored in `target`, which is `image` or a copy of it. From then on the
     * correction store determines the cells' classes, so a later label or withdrawal takes effect.
     */
    void markSynced(ImageData<?> target) {
        if (labelsByCellId) {
            for (PathObject cell : CellLabels.findCells(target)) {
                if (cell.getPathClass() != null && labelsByCellId.get(cell.getID()) == cell.getPathClass())
                    CellLabels.setSyncedClass(cell, cell.getPathClass(), true)
            }
        }
        if (deletedPositions)
            DeletionTracker.clearDeletions(target, deletedPositions)
        attribution.markSynced(target)
        labelSources.markSynced(target)
        areaEdits.markSynced(target)
    }

    private void scanAreas() {
        areaEdits.scanCompartments()
        for (PathObject annotation : image.getHierarchy().getAnnotationObjects()) {
            if (canGiveLabel(annotation) && AnalysisRegion.hasArea(annotation) && !isPixelClassifierOutput(annotation))
                areaEdits.scanAnnotation(annotation)
        }
    }

    private boolean canGiveLabel(PathObject annotation) {
        ObjectIds.isUserCreated(annotation) && CellLabels.isValidLabel(annotation.getPathClass()) &&
                !hasAutomaticClass(annotation)
    }

    /** Returns whether `annotation` is a compartment or a counted field with the class that qulymph gave it. */
    private boolean hasImportedAreaClass(PathObject annotation) {
        if (ObjectIds.isCompartment(annotation))
            return areaEdits.hasOriginalClass(annotation)
        ObjectIds.getObjectType(annotation) == ObjectIds.FIELD && !ObjectIds.isEdited(annotation)
    }

    private void scanDeletions() {
        for (long position : DeletionTracker.read(image).deletedPositions) {
            deletedPositions.add(position)
            recordEdit(null, position, 'deleted', [:])
        }
    }

    /** Records the reshaped cells, and the class changes that a person made. */
    private void scanCells(List<PathObject> cells, boolean isCommand) {
        List<PathObject> changedCells = []
        for (PathObject cell : cells) {
            cellClasses.add(cell.getPathClass())
            if (!ObjectIds.wasImportedAs(cell, cell.getPathClass()))
                changedCells.add(cell)
        }
        Set<Long> importedAssignments = ImageProperties.EDITABLE_ASSIGNMENTS.read(image)
        Set<PathObject> reshapedCells = new LinkedHashSet<>(changedCells.findAll { isReshaped(it) })
        for (PathObject cell : reshapedCells) {
            boolean hasPredictedClass = importedAssignments.contains(ObjectIds.hashCurrentAssignment(cell)) ||
                    cell.getPathClass()?.toString()?.endsWith('(by shape)')
            recordOutline(cell, hasPredictedClass || hasAutomaticClass(cell) ? null : cell.getPathClass(), [:])
        }
        changedCells.removeAll(reshapedCells)

        attribution = LabelAttribution.attributeChanges(
                image,
                cells.findAll { !reshapedCells.contains(it) } + ExternalDetections.findAnalysedDetections(image),
                changedCells + ExternalDetections.findReclassifiedNuclei(image),
                !isCommand)
        attribution.manualLabels.each { PathObject cell, PathClass label ->
            if (CellLabels.isValidLabel(label))
                recordCellLabel(cell, label, 'relabelled')
        }
        if (attribution.automaticCount) {
            addWarning('%,d cells have a class that a classifier or a script seems to have given, and are not taken ' +
                    "for corrections. If some are yours, select them and choose 'The selected cells are right'.",
                    attribution.automaticCount)
        }
    }

    /** Records user-created points and outlines of single nuclei. The backend keeps those with a cell class. */
    private void scanAnnotations(List<PathObject> cells) {
        Set<Long> centroids = null // Computed on first use, since most images have no point annotation.
        for (PathObject annotation : image.getHierarchy().getAnnotationObjects()) {
            if (!canGiveLabel(annotation))
                continue
            PathClass label = annotation.getPathClass()
            ROI roi = annotation.getROI()
            if (roi.isPoint()) {
                centroids = centroids ?: cells.collect { NucleusGeometry.packCentroid(it) }.toSet()
                if (isConvertedFromDetections(roi, centroids))
                    continue
                if (roi.getNumPoints() <= ClassifierEvidence.getMaxManualCount(image)) {
                    recordPoints(annotation, IMPLICIT)
                } else if (cells) {
                    addWarning("An annotation of %,d %s points labels cells only through " +
                            "'Label the cells in selected annotations'.", roi.getNumPoints(), label)
                }
            } else if (isNucleusCandidate(roi) && !isPixelClassifierOutput(annotation) &&
                    countDetectionsIn(roi) <= MAX_DETECTIONS_PER_NUCLEUS) {
                recordOutline(annotation, label, IMPLICIT)
            }
        }
    }

    /** QuPath's "Convert detections to points" turns predictions into points exactly on the centroids. */
    private boolean isConvertedFromDetections(ROI roi, Set<Long> centroids) {
        roi.getAllPoints().any { centroids.contains(ObjectIds.packPosition(it.x, it.y)) } ||
                UnloadedCells.read(image).hasCellAtEveryPoint(roi.getAllPoints())
    }

    /** A pixel classifier's "Create objects" gives locked annotations whose edges all follow the pixel grid. */
    private static boolean isPixelClassifierOutput(PathObject annotation) {
        if (!annotation.isLocked())
            return false
        List<Point2> vertices = NucleusGeometry.getExteriorVertices(annotation.getROI())
        (1..<vertices.size()).every { int i ->
            vertices[i].x == vertices[i - 1].x || vertices[i].y == vertices[i - 1].y
        }
    }

    private boolean hasAutomaticClass(PathObject annotation) {
        ClassChangeLog.hasAutomaticClass(annotation, automaticAssignments)
    }

    /** Returns whether an editable cell's fingerprint matches no class, so that its ROI must have changed. */
    private boolean isReshaped(PathObject cell) {
        cell.isAnnotation() && !ObjectIds.wasImportedAs(cell, cell.getPathClass()) &&
                !cellClasses.any { ObjectIds.wasImportedAs(cell, it) }
    }

    private static boolean isNucleusCandidate(ROI roi) {
        roi.isArea() && !(roi instanceof RectangleROI) && roi.getArea() >= 1 &&
                Math.max(roi.getBoundsWidth(), roi.getBoundsHeight()) <= MAX_NUCLEUS_SIZE_PX
    }

    private int countDetectionsIn(ROI roi) {
        image.getHierarchy().getAllDetectionsForROI(roi).count { !it.isTile() }.intValue()
    }

    /** Returns the managed cells inside `annotations`. Throws if any cell there is not loaded. */
    private List<PathObject> findCellsIn(Collection<PathObject> annotations) {
        List<PathObject> areas = annotations.findAll { AnalysisRegion.hasArea(it) }.toList()
        if (areas.isEmpty())
            return new ArrayList<PathObject>()
        AnalysisRegion region = AnalysisRegion.fromAreas(areas)
        if (UnloadedCells.read(image).hasCellIn(region)) {
            throw new QulymphException('Some cells of that area are not shown; ' +
                    "choose 'Load the cells in selected annotations' and check them first.")
        }
        CellLabels.findCells(image).findAll { region.containsPosition(ObjectIds.getPosition(it)) }
    }

    private void recordCellLabel(PathObject cell, PathClass label, String editType) {
        if (!ObjectIds.isManagedCell(cell)) {
            recordEdit(label, NucleusGeometry.packCentroid(cell), editType, [origin: cell.getID().toString()])
        } else if (isReshaped(cell)) {
            recordOutline(cell, label, EXPLICIT)
        } else {
            recordEdit(label, ObjectIds.getPosition(cell), editType, [outline: formatOutline(cell.getROI())])
            labelsByCellId.put(cell.getID(), label)
        }
    }

    /** Returns the number of points, which is 0 for an annotation of another shape. */
    private int recordPoints(PathObject annotation, Map extraFields) {
        if (!annotation.getROI().isPoint())
            return 0
        List<Point2> points = annotation.getROI().getAllPoints()
        for (Point2 point : points) {
            recordAnnotationEdit(annotation, LabelSources.formatOrigin(annotation, point), annotation.getPathClass(),
                    ObjectIds.packPosition(point.x, point.y), 'point', extraFields)
        }
        points.size()
    }

    private void recordOutline(PathObject annotation, PathClass label, Map extraFields) {
        ROI roi = annotation.getROI()
        if (roi.isArea() && roi.getArea() >= 1) {
            recordAnnotationEdit(annotation, annotation.getID().toString(), label,
                    NucleusGeometry.packCentroid(annotation), 'drawn', extraFields + [outline: formatOutline(roi)])
        }
    }

    private void recordAnnotationEdit(
            PathObject annotation, String origin, PathClass label, long position, String editType, Map extraFields) {
        // A script's annotation may not be in the image, and an editable cell's ID is stable only once reshaped.
        // An import replaces a compartment, which must not withdraw the labels that it gave.
        boolean hasStableId =
                ObjectIds.isManagedCell(annotation) ? isReshaped(annotation) : !ObjectIds.isCompartment(annotation)
        if (annotation.getParent() != null && hasStableId)
            labelSources.markUsed(origin, CellLabels.isValidLabel(label) ? label.toString() : null)
        recordEdit(label, position, editType, extraFields + [origin: origin])
    }

    private void recordEdit(PathClass label, long position, String editType, Map extraFields) {
        Map<String, Object> edit = new HashMap<String, Object>(extraFields)
        edit.put('x', ObjectIds.unpackX(position))
        edit.put('y', ObjectIds.unpackY(position))
        edit.put('how', editType)
        if (CellLabels.isValidLabel(label))
            edit.putAll(CellLabels.describeLabel(label))
        recordsByPosition.remove(position) // The new record then comes last in iteration order.
        recordsByPosition.put(position, edit)
    }

    /** Returns the boundary of `roi` as [x, y] pairs in pixels, rounded to two decimals. */
    private static List formatOutline(ROI roi) {
        NucleusGeometry.getExteriorVertices(roi).collect { Point2 vertex ->
            [Math.round(100 * vertex.x) / 100d, Math.round(100 * vertex.y) / 100d]
        }
    }

    private void addWarning(String format, Object... values) {
        warnings.add(String.format(Locale.ROOT, format, values))
    }
}
