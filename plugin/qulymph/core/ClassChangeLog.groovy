package qulymph.core

import groovy.transform.CompileStatic
import java.util.concurrent.Executor
import qupath.lib.classifiers.object.ObjectClassifier
import qupath.lib.classifiers.pixel.PixelClassifier
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass
import qupath.lib.objects.classes.PathClassTools
import qupath.lib.objects.hierarchy.events.PathObjectHierarchyEvent
import qupath.lib.objects.hierarchy.events.PathObjectHierarchyListener
import qupath.lib.scripting.QP

/**
 * Records whether a person or a program changed a class, which only the source of QuPath's
 * hierarchy event shows. The log is saved in the image's properties.
 */
@CompileStatic
class ClassChangeLog implements PathObjectHierarchyListener {
    private static final String MANUAL_CLASSES_PROPERTY = 'qulymph.manual'
    /** The event sources of "Set selected", the viewer's "Auto set" and context menu, and "Review next". */
    private static final List<String> MANUAL_SOURCE_PREFIXES =
            ['qupath.lib.gui.panes.', 'qupath.lib.gui.viewer.', 'qulymph.gui.ReviewDialog']
    private static final String SELECTION_MODE_PREFIX = 'qupath.lib.gui.viewer.tools.'
    private static final String TRAINING_DIALOG_PREFIX = 'qupath.process.gui.commands.ObjectClassifierCommand'
    private static final Set<ImageData> ATTACHED_IMAGES =
            Collections.newSetFromMap(new WeakHashMap<ImageData, Boolean>())

    private final ImageData<?> image
    private final Executor uiExecutor
    /** Every manual assignment since the image was opened, since Redo can restore any of them. */
    private final Set<Long> manualAssignments = new HashSet<>()

    private ClassChangeLog(ImageData<?> image, Executor uiExecutor) {
        this.image = image
        this.uiExecutor = uiExecutor
        readManualClasses(image).each { Long key, String className ->
            manualAssignments.add(ObjectIds.hashAssignment((long) key, PathClass.fromString(className)))
        }
    }

    /**
     * Starts logging for the lifetime of `image`, since classifiers also act on inactive viewers.
     * `uiExecutor` must not block: a classifier's thread holds the hierarchy's lock during its event.
     */
    static synchronized void attach(ImageData<?> image, Executor uiExecutor) {
        if (ATTACHED_IMAGES.add(image))
            image.getHierarchy().addListener(new ClassChangeLog(image, uiExecutor))
    }

    /** Returns the name of the class that a person last assigned to each cell, by `ObjectIds.getKey`. */
    static synchronized Map<Long, String> readManualClasses(ImageData<?> image) {
        Map<Long, String> records = (Map<Long, String>) image.getProperty(MANUAL_CLASSES_PROPERTY)
        records == null ? new HashMap<Long, String>() : new HashMap<Long, String>(records)
    }

    /** Removes `records` from the log, except where a person has since assigned another class. */
    static synchronized void removeManualClasses(ImageData<?> image, Map<Long, String> records) {
        Map<Long, String> remainingRecords = readManualClasses(image)
        records.each { Long key, String className -> remainingRecords.remove(key, className) }
        writeManualClasses(image, remainingRecords)
    }

    /** Logs `assignments`, which come from `hashBaseAssignment`, as made by a program. */
    static synchronized void addAutomaticAssignments(ImageData<?> image, Collection<Long> assignments) {
        Set<Long> storedAssignments = ImageProperties.AUTOMATIC_ASSIGNMENTS.read(image)
        if (storedAssignments.addAll(assignments))
            ImageProperties.AUTOMATIC_ASSIGNMENTS.write(image, storedAssignments)
    }

    /** Returns the object's class without Positive, Negative or 1+ to 3+, which thresholds append. */
    static PathClass getBaseClass(PathObject object) {
        PathClassTools.getNonIntensityAncestorClass(object.getPathClass())
    }

    /** Returns the assignment hash of `object` and its base class. */
    static long hashBaseAssignment(PathObject object) { ObjectIds.hashAssignment(object, getBaseClass(object)) }

    /** Returns whether a program assigned the annotation's class. `LabelAttribution` decides this for cells. */
    static boolean hasAutomaticClass(PathObject annotation, Set<Long> automaticAssignments) {
        !Double.isNaN(annotation.getClassProbability()) || getBaseClass(annotation) != annotation.getPathClass() ||
                automaticAssignments.contains(hashBaseAssignment(annotation))
    }

    @Override
    void hierarchyChanged(PathObjectHierarchyEvent event) {
        Object source = event.getSource()
        if (event.isStructureChangeEvent() && source instanceof PathObject && source.isRootObject())
            reconcileAfterUndo()
        else if (event.isObjectClassificationEvent() && isAutomaticSource(source))
            recordAutomaticChange(event.getChangedObjects())
        else if (event.isObjectClassificationEvent() && isManualSource(source))
            recordManualChange(event.getChangedObjects().findAll { isCell(it) })
        if (event.isObjectClassificationEvent() && source?.getClass()?.getName()?.startsWith(SELECTION_MODE_PREFIX))
            restoreCompartmentClasses(event.getChangedObjects().findAll { ObjectIds.isCompartment(it) })
    }

    /** Labelling cells in "Selection mode" also reclassifies the compartments under the tool, unintentionally. */
    private void restoreCompartmentClasses(List<PathObject> annotations) {
        if (annotations.isEmpty())
            return
        Compartments compartments = new Compartments(image)
        annotations.each { it.setPathClass(compartments.getOriginalClass(it)) }
        uiExecutor.execute { image.getHierarchy().fireObjectClassificationsChangedEvent(this, annotations) }
    }

    /** QP's functions pass the QP class as the source, except `classifySelected`, which passes null. */
    private static boolean isAutomaticSource(Object source) {
        source == null || source.is(QP) || source instanceof ObjectClassifier || source instanceof PixelClassifier ||
                source.getClass().getName().startsWith(TRAINING_DIALOG_PREFIX)
    }

    private static boolean isManualSource(Object source) {
        MANUAL_SOURCE_PREFIXES.any { source.getClass().getName().startsWith(it) }
    }

    private static boolean isCell(PathObject object) {
        ObjectIds.isManagedCell(object) || object.isDetection() && !object.isTile()
    }

    private void recordAutomaticChange(List<PathObject> objects) {
        List<Long> assignments = objects.findAll { getBaseClass(it) == it.getPathClass() }
                .collect { hashBaseAssignment(it) }
        // QuPath updates its tables whenever a property changes, which requires the UI thread.
        uiExecutor.execute { addAutomaticAssignments(image, assignments) }
    }

    private void recordManualChange(List<PathObject> cells) {
        Map<Long, String> records = readManualClasses(image)
        for (PathObject cell : cells) {
            records.remove(ObjectIds.getKey(cell))
            if (getBaseClass(cell) != null) {
                records.put(ObjectIds.getKey(cell), getBaseClass(cell).toString())
                manualAssignments.add(hashBaseAssignment(cell))
            }
        }
        writeManualClasses(image, records)
    }

    /** Undo and Redo replace the hierarchy, but not the image's properties. */
    private void reconcileAfterUndo() {
        if (manualAssignments.isEmpty())
            return
        Map<Long, String> records = readManualClasses(image)
        Set<Long> automaticAssignments = ImageProperties.AUTOMATIC_ASSIGNMENTS.read(image)
        for (PathObject cell : image.getHierarchy().getFlattenedObjectList(null).findAll { isCell(it) }) {
            long assignment = hashBaseAssignment(cell)
            if (manualAssignments.contains(assignment))
                records.put(ObjectIds.getKey(cell), getBaseClass(cell).toString())
            else if (!automaticAssignments.contains(assignment) || ObjectIds.wasImportedAs(cell, getBaseClass(cell)))
                records.remove(ObjectIds.getKey(cell))
        }
        writeManualClasses(image, records)
    }

    private static void writeManualClasses(ImageData<?> image, Map<Long, String> records) {
        if (records.isEmpty())
            image.removeProperty(MANUAL_CLASSES_PROPERTY)
        else
            image.setProperty(MANUAL_CLASSES_PROPERTY, records)
    }
}
