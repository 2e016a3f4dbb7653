package qulymph.core

import com.google.gson.JsonParseException
import groovy.transform.CompileStatic
import java.nio.file.Files
import java.nio.file.Path
import qupath.lib.images.ImageData
import qupath.lib.io.GsonTools
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass
import qupath.lib.objects.classes.PathClassTools
import qupath.lib.plugins.workflow.ScriptableWorkflowStep
import qupath.lib.plugins.workflow.WorkflowStep

/** Detects the output of a classifier that ran without a `ClassChangeLog`: headless, or without the plugin. */
@CompileStatic
class ClassifierEvidence {
    /** The length of the image's workflow history at the last scan. */
    private static final String STEP_COUNT_PROPERTY = 'qulymph.scanned-steps'
    private static final String RESET_STEP = 'Reset classifications'
    /** By the name of a workflow step, the project's directory for the classifiers that it runs. */
    private static final Map<String, String> DIRECTORY_BY_STEP = [
            'Run object classifier': 'object_classifiers', 'Classify detections by centroid': 'pixel_classifiers']
    private static final int MIN_BULK_COUNT = 10
    private static final int MIN_THRESHOLD_GROUP_SIZE = 3
    private static final double FULL_IMAGE_FRACTION = 0.9

    private final ImageData<?> image
    private final int stepCount
    /** The workflow steps that ran a classifier since the last scan. */
    private final List<WorkflowStep> classifierSteps
    private final boolean hasResetStep

    ClassifierEvidence(ImageData<?> image) {
        this.image = image
        List<WorkflowStep> steps = new ArrayList<>(image.getHistoryWorkflow().getSteps())
        stepCount = steps.size()
        int scannedCount = (image.getProperty(STEP_COUNT_PROPERTY) ?: 0) as int
        boolean wasHistoryCleared = scannedCount > stepCount
        List<WorkflowStep> newSteps = wasHistoryCleared ? steps : steps.drop(scannedCount)
        classifierSteps = newSteps.findAll { DIRECTORY_BY_STEP.containsKey(it.getName()) }
        hasResetStep = newSteps.any { it.getName() == RESET_STEP }
    }

    /** Returns the maximum number of unlogged changes to one class that are treated as manual. */
    static int getMaxManualCount(ImageData<?> image) {
        Math.clamp(image.getHierarchy().nObjects().intdiv(3) as long, 50, 2000)
    }

    /** Returns whether a classifier or a reset has run since the last scan. */
    boolean hasNewSteps() { classifierSteps || hasResetStep }

    /** Records in `target` that its workflow steps have been scanned. */
    void markSynced(ImageData<?> target) {
        if (hasNewSteps())
            target.setProperty(STEP_COUNT_PROPERTY, stepCount)
    }

    /**
     * Returns the keys of `cellsByClass` that a program assigned; all of them if a program ran and its
     * classes cannot be identified. `probabilityCount` further changed cells have a class probability.
     */
    Set<PathClass> findAutomaticClasses(
            Map<PathClass, List<PathObject>> cellsByClass, List<PathObject> unchangedCells, int probabilityCount) {
        Set<PathClass> allClasses = cellsByClass.keySet().findAll { it != null }
        int maxManualCount = getMaxManualCount(image)
        Set<PathClass> oversizedClasses = allClasses.findAll { cellsByClass.get(it).size() > maxManualCount }
        int classifiedCount = allClasses.sum(0) { cellsByClass.get(it).size() } as int
        // The classifier's output has a probability, so classes without one were assigned after it ran.
        if (probabilityCount > classifiedCount)
            return oversizedClasses

        int unclassifiedCount = cellsByClass.get(null)?.size() ?: 0
        int changedCount = classifiedCount + unclassifiedCount
        int totalCount = changedCount + unchangedCells.size()
        boolean isFullImage = changedCount >= Math.max(MIN_BULK_COUNT, FULL_IMAGE_FRACTION * totalCount)
        if (!classifierSteps && !oversizedClasses && !isFullImage && unclassifiedCount < MIN_BULK_COUNT)
            return new HashSet<PathClass>()

        Set<String> savedNames = readSavedClassifierStrings()
        Set<PathClass> identifiedClasses = findThresholdClasses(cellsByClass, unchangedCells) +
                allClasses.findAll { PathClassTools.splitNames(it).any { String name -> name in savedNames } }
        boolean isIdentified = identifiedClasses || savedNames || hasResetStep && !classifierSteps
        isIdentified && identifiedClasses.containsAll(oversizedClasses) ? identifiedClasses : allClasses
    }

    /** Returns the strings, and so the class names, in the files of `classifierSteps`; none if one is unreadable. */
    private Set<String> readSavedClassifierStrings() {
        Set<String> strings = new HashSet<>()
        if (!image.getLastSavedPath())
            return strings
        // The saved path is PROJECT/data/ENTRY/data.qpdata.
        File classifiersDirectory = new File(new File(image.getLastSavedPath()).parentFile, '../../classifiers')
        for (WorkflowStep step : classifierSteps) {
            Path directory = classifiersDirectory.toPath().resolve(DIRECTORY_BY_STEP.get(step.getName()))
            for (String quotedName : ((ScriptableWorkflowStep) step).getScript().findAll(/"[^"]+"/)) {
                Path file = directory.resolve(quotedName[1..-2] + '.json')
                try {
                    collectStrings(GsonTools.getInstance().fromJson(Files.readString(file), Object), strings)
                } catch (IOException | JsonParseException ignored) {
                    return new HashSet<String>()
                }
            }
        }
        strings
    }

    private static void collectStrings(Object json, Set<String> strings) {
        if (json instanceof String)
            json.split(':').each { String part -> strings.add(part.trim()) }
        else if (json instanceof Map)
            ((Map) json).values().each { collectStrings(it, strings) }
        else if (json instanceof List)
            ((List) json).each { collectStrings(it, strings) }
    }

    /** Returns the classes whose cells a threshold on one measurement separates from the largest group. */
    private static Set<PathClass> findThresholdClasses(
            Map<PathClass, List<PathObject>> cellsByClass, List<PathObject> unchangedCells) {
        List<List<PathObject>> groups = (cellsByClass.values() + [unchangedCells]).toList().sort { -it.size() }
        Set<PathClass> thresholdClasses = new HashSet<>()
        for (String measurementName : groups[0][0].getMeasurementList().getNames()) {
            List<List<PathObject>> separatedGroups = findSeparatedGroups(groups, measurementName)
            if (separatedGroups.count { it.size() >= MIN_THRESHOLD_GROUP_SIZE } < 2)
                continue
            cellsByClass.each { PathClass pathClass, List<PathObject> classCells ->
                if (separatedGroups.any { it.is(classCells) })
                    thresholdClasses.add(pathClass)
            }
        }
        thresholdClasses
    }

    /** Selects, in order, each group whose range of the measurement overlaps no group selected before it. */
    private static List<List<PathObject>> findSeparatedGroups(List<List<PathObject>> groups, String measurementName) {
        List<List<PathObject>> separatedGroups = []
        List<DoubleSummaryStatistics> ranges = []
        for (List<PathObject> group : groups) {
            DoubleSummaryStatistics range = new DoubleSummaryStatistics()
            for (PathObject cell : group) {
                double value = cell.getMeasurementList().get(measurementName)
                if (!Double.isNaN(value))
                    range.accept(value)
            }
            if (range.count > 0 && ranges.every { it.max < range.min || range.max < it.min }) {
                separatedGroups.add(group)
                ranges.add(range)
            }
        }
        separatedGroups
    }
}
