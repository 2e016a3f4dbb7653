package qulymph.core

import groovy.transform.CompileStatic
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass
import qupath.lib.objects.classes.PathClassTools

/**
 * Decides which changes to cells' classes are manual labels, and which a program made.
 *
 * `ClassChangeLog` decides where it has a record. Any other change is manual unless the cell itself or
 * `ClassifierEvidence` indicates a program. The decision is saved with the image, so a classifier's
 * run has no effect on labels that are made after the next scan.
 */
@CompileStatic
class LabelAttribution {
    /** The class that a person assigned to each cell, even if a classifier has overwritten it. */
    final Map<PathObject, PathClass> manualLabels = new LinkedHashMap<>()
    /** The number of cells whose class a program assigned. */
    int automaticCount

    private final Set<Long> externalAssignments
    private final Set<Long> newAutomaticAssignments = new HashSet<>()
    /** The log records to remove in `markSynced`. */
    private final Map<Long, String> consumedRecords
    /** Null if only the log was used. */
    private ClassifierEvidence evidence

    private LabelAttribution(ImageData<?> image) {
        externalAssignments = ImageProperties.EXTERNAL_ASSIGNMENTS.read(image)
        consumedRecords = ClassChangeLog.readManualClasses(image)
    }

    /**
     * Attributes the class changes in `image`, without modifying it. `changedCells` are those of `cells`
     * whose class differs from the imported one. With `isLogOnly`, unlogged changes are ignored.
     */
    static LabelAttribution attributeChanges(
            ImageData<?> image, List<PathObject> cells, List<PathObject> changedCells, boolean isLogOnly) {
        LabelAttribution attribution = new LabelAttribution(image)
        attribution.attributeLogged(cells)
        if (!isLogOnly) {
            attribution.evidence = new ClassifierEvidence(image)
            attribution.attributeUnlogged(cells, changedCells, ImageProperties.AUTOMATIC_ASSIGNMENTS.read(image))
        }
        // An overwritten cell keeps the program's class, which the next scan must not treat as a new label.
        attribution.manualLabels.each { PathObject cell, PathClass label ->
            if (label != cell.getPathClass())
                attribution.newAutomaticAssignments.add(ClassChangeLog.hashBaseAssignment(cell))
        }
        attribution
    }

    /** Returns whether `markSynced` would modify the image. */
    boolean needsSync() { newAutomaticAssignments || consumedRecords || evidence?.hasNewSteps() }

    /** Saves the decisions in the properties of `target`. Call once the labels are stored. */
    void markSynced(ImageData<?> target) {
        if (newAutomaticAssignments)
            ClassChangeLog.addAutomaticAssignments(target, newAutomaticAssignments)
        ClassChangeLog.removeManualClasses(target, consumedRecords)
        evidence?.markSynced(target)
    }

    private void attributeLogged(List<PathObject> cells) {
        if (consumedRecords.isEmpty())
            return
        for (PathObject cell : cells) {
            String className = consumedRecords.get(ObjectIds.getKey(cell))
            if (className == null || wasAssignedByImport(cell, PathClass.fromString(className)))
                continue
            manualLabels.put(cell, PathClass.fromString(className))
            if (!ObjectIds.isManagedCell(cell)) // An external detection is scanned again in every run.
                consumedRecords.remove(ObjectIds.getKey(cell))
        }
    }

    private void attributeUnlogged(
            List<PathObject> cells, List<PathObject> changedCells, Set<Long> automaticAssignments) {
        List<PathObject> undecidedCells = []
        Set<String> appendedNames = new HashSet<>()
        int probabilityCount = 0
        for (PathObject cell : changedCells) {
            PathClass baseClass = ClassChangeLog.getBaseClass(cell)
            if (baseClass != null && manualLabels.get(cell) == baseClass)
                continue
            if (automaticAssignments.contains(ClassChangeLog.hashBaseAssignment(cell)) ||
                    wasAssignedByImport(cell, baseClass)) {
                countAutomatic(cell)
            } else if (baseClass == null && cell.getPathClass() != null) { // It has only an intensity class.
                markAutomatic(cell)
            } else if (!Double.isNaN(cell.getClassProbability())) { // A manual change resets the probability.
                probabilityCount++
                markAutomatic(cell)
            } else if (findAppendedNames(cell)) {
                appendedNames.addAll(findAppendedNames(cell))
                markAutomatic(cell)
            } else {
                undecidedCells.add(cell)
            }
        }
        if (undecidedCells.isEmpty())
            return

        Map<PathClass, List<PathObject>> cellsByClass = undecidedCells.groupBy {
            removeAppendedNames(ClassChangeLog.getBaseClass(it), appendedNames)
        }
        Set<PathObject> changedSet = changedCells.toSet()
        List<PathObject> unchangedCells = cells.findAll { !changedSet.contains(it) }
        Set<PathClass> automaticClasses = evidence.findAutomaticClasses(cellsByClass, unchangedCells, probabilityCount)
        cellsByClass.each { PathClass pathClass, List<PathObject> classCells ->
            if (pathClass == null || automaticClasses.any { it != null && pathClass.isDerivedFrom(it) })
                classCells.each { markAutomatic(it) }
            else
                classCells.each { manualLabels.put(it, pathClass) }
        }
    }

    private void markAutomatic(PathObject cell) {
        newAutomaticAssignments.add(ClassChangeLog.hashBaseAssignment(cell))
        countAutomatic(cell)
    }

    private void countAutomatic(PathObject cell) {
        if (cell.getPathClass() != null)
            automaticCount++
    }

    private boolean wasAssignedByImport(PathObject cell, PathClass pathClass) {
        ObjectIds.isManagedCell(cell)
                ? ObjectIds.wasImportedAs(cell, pathClass)
                : externalAssignments.contains(ObjectIds.hashAssignment(cell, pathClass))
    }

    /** A classifier that keeps the existing class appends its own name, as in "Small round (by shape): LBC". */
    private List<String> findAppendedNames(PathObject cell) {
        PathClass baseClass = ClassChangeLog.getBaseClass(cell)
        for (PathClass ancestor = baseClass?.getParentClass(); ancestor != null; ancestor = ancestor.getParentClass()) {
            if (wasAssignedByImport(cell, ancestor))
                return PathClassTools.splitNames(baseClass).drop(PathClassTools.splitNames(ancestor).size())
        }
        new ArrayList<String>()
    }

    private static PathClass removeAppendedNames(PathClass pathClass, Set<String> appendedNames) {
        PathClass remainingClass = pathClass
        while (remainingClass?.isDerivedClass() && remainingClass.getName() in appendedNames)
            remainingClass = remainingClass.getParentClass()
        remainingClass
    }
}
