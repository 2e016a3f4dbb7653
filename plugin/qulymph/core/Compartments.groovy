package qulymph.core

import groovy.transform.CompileStatic
import org.locationtech.jts.geom.Geometry
import org.locationtech.jts.operation.overlayng.OverlayNG
import org.locationtech.jts.operation.overlayng.OverlayNGRobust
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass

/**
 * An image's managed compartment annotations, and the state in which each was imported or last synced.
 * The states are saved in the image's properties, since an edit destroys the original class and outline.
 */
@CompileStatic
class Compartments {
    static final String INTERFOLLICULAR = 'Interfollicular'
    private static final String STATES_PROPERTY = 'qulymph.compartments'

    final List<PathObject> annotations
    /** By `ObjectIds.getKey`. */
    final Map<Long, CompartmentState> states = new LinkedHashMap<>()
    private final ImageData<?> image
    private final Set<Long> automaticAssignments

    Compartments(ImageData<?> image) {
        this.image = image
        annotations = image.getHierarchy().getAnnotationObjects().findAll { ObjectIds.isCompartment(it) }.toList()
        automaticAssignments = ImageProperties.AUTOMATIC_ASSIGNMENTS.read(image)
        ((Map<Long, String[]>) image.getProperty(STATES_PROPERTY))?.each { Long key, String[] fields ->
            states.put(key, CompartmentState.fromFields(fields))
        }
    }

    /** Returns the class with which `annotation` was imported or last synced; without a state, its current one. */
    PathClass getOriginalClass(PathObject annotation) {
        CompartmentState state = states.get(ObjectIds.getKey(annotation))
        state == null ? annotation.getPathClass() : PathClass.fromString(state.className)
    }

    /** Returns the class of `annotation`, or its original class if a classifier or a script replaced that. */
    PathClass getManualClass(PathObject annotation) {
        boolean isAutomatic = ClassChangeLog.hasAutomaticClass(annotation, automaticAssignments)
        isAutomatic ? getOriginalClass(annotation) : annotation.getPathClass()
    }

    /** Returns whether `annotation` has a change of class or ROI that is not in the correction store. */
    boolean hasPendingEdit(PathObject annotation) {
        !ObjectIds.wasImportedAs(annotation, annotation.getPathClass()) &&
                !ObjectIds.wasImportedAs(annotation, getManualClass(annotation))
    }

    /** Returns the keys of the deleted compartments; none if all are missing, since the user then cleared them. */
    Set<Long> findDeletedKeys() {
        Set<Long> deletedKeys = new LinkedHashSet<>(states.keySet())
        annotations.each { deletedKeys.remove(ObjectIds.getKey(it)) }
        annotations ? deletedKeys : new HashSet<Long>()
    }

    /**
     * Replaces the compartments with `newAnnotations`, and saves their states. Pending edits and deletions, and
     * `pinnedObjects`, are kept. The caller applies the returned changes to the hierarchy.
     */
    CompartmentChanges replaceAnnotations(List<PathObject> newAnnotations, List<PathObject> pinnedObjects) {
        CompartmentChanges changes = new CompartmentChanges()
        Map<Long, PathObject> newByKey = newAnnotations.collectEntries { [ObjectIds.getKey(it), it] }
        Map<Long, CompartmentState> newStates =
                newAnnotations.collectEntries { [ObjectIds.getKey(it), CompartmentState.fromAnnotation(it)] }
        Set<Long> retainedKeys = newAnnotations ? findDeletedKeys() : new HashSet<Long>()
        List<PathObject> staleAnnotations = []
        for (PathObject annotation : annotations) {
            long key = ObjectIds.getKey(annotation)
            if (hasPendingEdit(annotation)) {
                changes.editedCount++
                retainedKeys.add(key)
            } else if (newByKey.get(key)?.getID() == annotation.getID()) {
                updateAnnotation(annotation, newByKey.remove(key))
                changes.unchangedObjects.add(annotation)
            } else if (pinnedObjects.contains(annotation)) {
                retainedKeys.add(key)
            } else {
                staleAnnotations.add(annotation)
            }
        }
        newByKey.keySet().removeAll(retainedKeys)
        changes.addedObjects.addAll(newByKey.values())

        List<PathObject> successors = new ArrayList<>(changes.addedObjects)
        for (PathObject annotation : staleAnnotations) {
            if (!hasUserProperties(annotation) || moveUserProperties(annotation, successors)) {
                changes.removedObjects.add(annotation)
            } else {
                changes.editedCount++
                retainedKeys.add(ObjectIds.getKey(annotation))
            }
        }
        states.keySet().retainAll(retainedKeys)
        newStates.each { Long key, CompartmentState state -> states.putIfAbsent(key, state) }
        writeStates()
        changes
    }

    /** Saves `states` in the image's properties. */
    void writeStates() {
        Map<Long, String[]> fieldsByKey = new LinkedHashMap<>()
        states.each { Long key, CompartmentState state -> fieldsByKey.put(key, state.toFields()) }
        if (fieldsByKey)
            image.setProperty(STATES_PROPERTY, fieldsByKey)
        else
            image.removeProperty(STATES_PROPERTY)
    }

    /** Gives `annotation` the class, name and measurements of `replacement`, which has the same ROI. */
    private void updateAnnotation(PathObject annotation, PathObject replacement) {
        annotation.setPathClass(replacement.getPathClass())
        if (!hasUserName(annotation))
            annotation.setName(replacement.getName())
        List<String> staleNames = states.get(ObjectIds.getKey(annotation))?.measurementNames ?: new ArrayList<String>()
        Measurements.replaceNamed(annotation, staleNames, replacement.getMeasurements())
    }

    private boolean hasUserName(PathObject annotation) {
        CompartmentState state = states.get(ObjectIds.getKey(annotation))
        state != null && annotation.getName() && annotation.getName() != state.name
    }

    /** An annotation's description is part of its metadata. */
    private boolean hasUserProperties(PathObject annotation) {
        hasUserName(annotation) || annotation.getColor() != null || annotation.hasMetadata()
    }

    /**
     * Copies the user's name, colour and metadata to the candidate of the same class that overlaps `annotation`
     * most, and removes it from `candidates`. Returns false if there is no such candidate.
     */
    private boolean moveUserProperties(PathObject annotation, List<PathObject> candidates) {
        Geometry geometry = annotation.getROI().getGeometry()
        Map<PathObject, Double> overlaps = candidates.findAll { it.getPathClass() == annotation.getPathClass() }
                .collectEntries {
                    [it, OverlayNGRobust.overlay(geometry, it.getROI().getGeometry(), OverlayNG.INTERSECTION).area]
                }
        PathObject successor = overlaps.keySet().findAll { overlaps.get(it) > 0 }.max { overlaps.get(it) }
        if (successor == null)
            return false
        if (hasUserName(annotation))
            successor.setName(annotation.getName())
        successor.setColor(annotation.getColor())
        if (annotation.hasMetadata())
            successor.getMetadata().putAll(annotation.getMetadata())
        candidates.remove(successor)
    }
}

/** The result of `Compartments.replaceAnnotations`. */
@CompileStatic
class CompartmentChanges {
    final List<PathObject> addedObjects = []
    final List<PathObject> removedObjects = []
    final List<PathObject> unchangedObjects = []
    /** The number of annotations that are kept because the user edited them. */
    int editedCount
}

/** A compartment's class and outline without pending edits, and the name and measurements that qulymph gave it. */
@CompileStatic
class CompartmentState {
    String className
    /** In full-resolution pixels. */
    String wkbHex
    /** '' for none. */
    String name
    List<String> measurementNames

    /** Returns the current state of `annotation`. */
    static CompartmentState fromAnnotation(PathObject annotation) {
        new CompartmentState(
                className: annotation.getPathClass().toString(),
                wkbHex: AnalysisRegion.formatWkbHex(annotation.getROI().getGeometry()),
                name: annotation.getName() ?: '',
                measurementNames: new ArrayList<String>(annotation.getMeasurementList().getNames()))
    }

    /** Parses the output of `toFields`. */
    static CompartmentState fromFields(String[] fields) {
        new CompartmentState(
                className: fields[0], wkbHex: fields[1], name: fields[2], measurementNames: fields.toList().drop(3))
    }

    /** Returns the state as strings, which QuPath can load without the plugin. Saved projects depend on the order. */
    String[] toFields() { ([className, wkbHex, name] + measurementNames) as String[] }
}
