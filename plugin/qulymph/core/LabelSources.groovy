package qulymph.core

import groovy.transform.CompileStatic
import qupath.lib.geom.Point2
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass
import qupath.lib.roi.interfaces.ROI

/**
 * Tracks the annotations and points that can give labels, so that removing one withdraws its labels.
 *
 * A source is a correction's origin and label, joined by a tab. Every source that an image has had is
 * saved in its properties, so a source counts as removed only in the image from which it was removed.
 */
@CompileStatic
class LabelSources {
    private static final String SOURCES_PROPERTY = 'qulymph.label-sources'
    private static final int MAX_TRACKED_POINTS = 20_000

    /** The sources in the image's properties. */
    private final Set<String> storedSources
    private final Set<String> currentSources = new HashSet<>()
    /** The sources that gave an edit in this scan. */
    private final Set<String> usedSources = new HashSet<>()
    private final boolean isAnalysed

    /** An annotation for which `hasAutomaticClass` returns true neither gives nor withdraws labels. */
    LabelSources(ImageData<?> image, boolean isAnalysed, Closure<Boolean> hasAutomaticClass) {
        this.isAnalysed = isAnalysed
        storedSources = readSources(image)
        Set<String> untrackedIds = new HashSet<>()
        for (PathObject annotation : image.getHierarchy().getAnnotationObjects()) {
            ROI roi = annotation.getROI()
            boolean hasTooManyPoints = roi.isPoint() && roi.getNumPoints() > MAX_TRACKED_POINTS
            boolean isReplacedByImport = ObjectIds.isManagedCell(annotation) || ObjectIds.isCompartment(annotation) ||
                    ObjectIds.getObjectType(annotation) == ObjectIds.FIELD && !ObjectIds.isEdited(annotation)
            if (hasAutomaticClass(annotation) || isReplacedByImport || hasTooManyPoints)
                untrackedIds.add(annotation.getID().toString())
            else
                currentSources.addAll(listSources(annotation))
        }
        // An origin starts with its annotation's ID.
        currentSources.addAll(storedSources.findAll { it.split(/[ \t]/)[0] in untrackedIds })
    }

    /** Returns the origin of the label that one point of `annotation` gives. */
    static String formatOrigin(PathObject annotation, Point2 point) { "${annotation.getID()} $point.x $point.y" }

    /** Records that an annotation in the image gave an edit. `label` may be null. */
    void markUsed(String origin, String label) {
        usedSources.add(formatSource(origin, label))
        currentSources.add(formatSource(origin, label))
    }

    /** Returns a list of one edit record that reports the sources, or of none if no label can have a source. */
    List<Map> getReport() {
        if (!storedSources && !usedSources && !(isAnalysed && currentSources))
            return new ArrayList<Map>()
        [[how: 'sources',
          present: currentSources,
          removed: storedSources.findAll { !currentSources.contains(it) },
          isFirstReport: storedSources.isEmpty()] as Map]
    }

    /** Returns whether a source that gave an edit is missing from the image's properties. */
    boolean needsSync() { !storedSources.containsAll(usedSources) }

    /** Adds the current sources to the properties of `target`. Call once the edits are stored. */
    void markSynced(ImageData<?> target) {
        Set<String> sources = readSources(target)
        if ((usedSources || isAnalysed) && sources.addAll(currentSources))
            target.setProperty(SOURCES_PROPERTY, sources as String[])
    }

    private static List<String> listSources(PathObject annotation) {
        PathClass pathClass = annotation.getPathClass()
        String label = CellLabels.isValidLabel(pathClass) ? pathClass.toString() : null
        ROI roi = annotation.getROI()
        if (roi.isPoint() && label)
            return roi.getAllPoints().collect { formatSource(formatOrigin(annotation, it), label) }
        if (!roi.isPoint() && (label || ObjectIds.isUserCreated(annotation)))
            return [formatSource(annotation.getID().toString(), label)]
        new ArrayList<String>()
    }

    private static String formatSource(String origin, String label) { origin + '\t' + (label ?: '') }

    private static Set<String> readSources(ImageData<?> image) {
        String[] sources = (String[]) image.getProperty(SOURCES_PROPERTY)
        sources == null ? new HashSet<String>() : new HashSet<String>(sources.toList())
    }
}
