package qulymph.core

import groovy.transform.CompileStatic
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass

/**
 * The area records of `ImageEdits`: edited compartments, and the user's classified annotations.
 * The backend (workspace/area_edits.py) decides which of them are corrections.
 */
@CompileStatic
class AreaEdits {
    /** The classes that "Teach the selected areas" offers, besides those of the image's compartments. */
    static final List<String> SUGGESTED_CLASSES = ['Germinal centre', 'Mantle', Compartments.INTERFOLLICULAR,
                                                   'Non-lymphoid', 'Neoplastic follicle', 'Necrosis', 'Tumour']
    /** In square pixels. A smaller annotation outlines a nucleus. */
    private static final double MIN_AREA_PX = 1000

    private final Compartments compartments
    private final LabelSources labelSources
    /** By `ObjectIds.getKey`. */
    private final Map<Long, Map> recordsByKey = new LinkedHashMap<>()
    /** The `ObjectIds.computeAssignmentFingerprint` of each edited compartment when it was recorded, by key. */
    private final Map<Long, Long> fingerprintsByKey = [:]
    private final Set<Long> deletedKeys = new HashSet<>()

    AreaEdits(ImageData<?> image, LabelSources labelSources) {
        compartments = new Compartments(image)
        this.labelSources = labelSources
    }

    /** Returns whether `object` is an annotation whose area can be an area correction. */
    static boolean canLabelArea(PathObject object) {
        object.isAnnotation() && AnalysisRegion.hasArea(object) &&
                !(ObjectIds.getObjectType(object) in [ObjectIds.CELL, ObjectIds.FIELD])
    }

    /** Records the reshaped, reclassified and deleted compartments. */
    void scanCompartments() {
        deletedKeys.addAll(compartments.findDeletedKeys())
        for (long key : deletedKeys)
            recordsByKey.put(key, describeOriginal(compartments.states.get(key)))
        for (PathObject annotation : compartments.annotations) {
            if (compartments.hasPendingEdit(annotation))
                recordCompartment(annotation, compartments.getManualClass(annotation), false)
        }
    }

    /** Records a user-created annotation that has a valid class, unless its area is below MIN_AREA_PX. */
    void scanAnnotation(PathObject annotation) {
        if (annotation.getROI().getArea() >= MIN_AREA_PX)
            recordAnnotation(annotation, false)
    }

    /** Records each classified area among `objects` as an explicit correction, and returns their number. */
    int labelAreas(Collection<PathObject> objects) {
        Collection<PathObject> areas = objects.findAll { canLabelArea(it) && CellLabels.isValidLabel(it.getPathClass()) }
        for (PathObject area : areas) {
            if (ObjectIds.isCompartment(area))
                recordCompartment(area, area.getPathClass(), true)
            else
                recordAnnotation(area, true)
        }
        areas.size()
    }

    /** Returns whether a compartment has the class with which it was imported or last synced. */
    boolean hasOriginalClass(PathObject compartment) {
        compartments.getOriginalClass(compartment) == compartment.getPathClass()
    }

    /** Returns the edit records. */
    List<Map> getRecords() { recordsByKey.values().toList() }

    /** Returns whether `markSynced` would modify the image. */
    boolean needsSync() { fingerprintsByKey || deletedKeys }

    /** Marks the recorded compartments of `target` as unedited, so that the next import replaces them. */
    void markSynced(ImageData<?> target) {
        if (!needsSync())
            return
        Compartments targetCompartments = new Compartments(target)
        targetCompartments.states.keySet().removeAll(deletedKeys)
        for (PathObject annotation : targetCompartments.annotations) {
            long key = ObjectIds.getKey(annotation)
            // An annotation that was edited again after the scan stays pending.
            if (fingerprintsByKey.get(key) != ObjectIds.computeAssignmentFingerprint(annotation))
                continue
            ObjectIds.acceptClass(annotation)
            CompartmentState state = targetCompartments.states.get(key)
            Map record = recordsByKey.get(key)
            if (state != null && record.area) {
                state.className = record.label
                state.wkbHex = record.area
            }
        }
        targetCompartments.writeStates()
    }

    /** A compartment without a valid class or an area is recorded as deleted. */
    private void recordCompartment(PathObject annotation, PathClass label, boolean isExplicit) {
        long key = ObjectIds.getKey(annotation)
        CompartmentState state = compartments.states.get(key)
        boolean hasLabel = CellLabels.isValidLabel(label) && AnalysisRegion.hasArea(annotation)
        if (state == null && !hasLabel)
            return
        // A compartment has no state if it was pasted from another image, or restored by Undo after a sync.
        Map record = describeOriginal(state ?: CompartmentState.fromAnnotation(annotation))
        if (hasLabel)
            record.putAll(describeArea(annotation, label, isExplicit || state == null))
        recordsByKey.put(key, record)
        fingerprintsByKey.put(key, ObjectIds.computeAssignmentFingerprint(annotation))
    }

    private void recordAnnotation(PathObject annotation, boolean isExplicit) {
        String origin = annotation.getID().toString()
        if (annotation.getParent() != null) // A script's annotation may not be in the image.
            labelSources.markUsed(origin, annotation.getPathClass().toString())
        Map record = describeArea(annotation, annotation.getPathClass(), isExplicit)
        recordsByKey.put(ObjectIds.getKey(annotation), record + [how: 'area annotation', origin: origin])
    }

    private static Map describeOriginal(CompartmentState state) {
        [how: 'compartment', originalArea: state.wkbHex, originalLabel: state.className]
    }

    private static Map describeArea(PathObject annotation, PathClass label, boolean isExplicit) {
        Map<String, Object> fields = CellLabels.describeLabel(label)
        fields.put('area', AnalysisRegion.formatWkbHex(annotation.getROI().getGeometry()))
        if (isExplicit)
            fields.put('asked', true)
        fields
    }
}
