package qulymph.core

import groovy.transform.CompileStatic
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject

/** What the panel shows of an image. Constructing it visits every cell, so do that off the UI thread. */
class SlideState {
    private static final int MAX_FEATURE_COUNT = 5
    private static final double PIXEL_SIZE_TOLERANCE = 1e-4d

    /** Empty if the image has no results. */
    final Map summary
    final boolean isInProject
    final boolean hasPixelSize
    /** Whether a cell or compartment was reclassified or reshaped since the edits were last stored. */
    final boolean hasUnstoredEdits
    /** Why the results are not those that an analysis would now give, or null. */
    final String outdatedReason
    final List<String> heatmapLayers
    final Map<Tour, List<TourItem>> itemsByTour

    /** `project` is null for an image outside a project. */
    SlideState(ResultFiles files, ProjectState project) {
        summary = files.summary
        isInProject = project != null
        hasPixelSize = files.image.getServerMetadata().getPixelCalibration().hasPixelSizeMicrons()
        hasUnstoredEdits = detectUnstoredEdits(files.image)
        outdatedReason = summary ? findOutdatedReason(files.image, project) : null
        heatmapLayers = Heatmap.listLayers(files)
        itemsByTour = Tour.values().collectEntries { [it, it.listItems(files)] }
    }

    /** Returns the summary's record of the model that made the results, or null. */
    Map getModel() { summary.made_by?.model }

    /** Returns whether the results cover only a selection. */
    boolean isSelection() { summary.made_by?.settings?.whole_slide == false }

    /** Returns what has been analysed, as a sentence. */
    String describeAnalysis() {
        if (!summary)
            return hasPixelSize ? 'Not analysed yet.' : 'Not analysed yet. It has no pixel size.'
        summary.no_cells ?: formatText('%,d cells in %.2f mm² of %s.', summary.cells as long,
                summary.tissue_mm2 as double, isSelection() ? 'a selection' : 'tissue')
    }

    /** Returns the reasons to distrust the results. */
    List<String> listWarnings() {
        List<String> qualityWarnings = summary.warnings ? ['The counts are unreliable. ' + summary.warnings.join(' ')] : []
        [outdatedReason, *qualityWarnings, *(summary.model_notes ?: [])].findAll()
    }

    /** Returns the call, "No call", or null if no subtype model was used. */
    String describeSubtype() {
        summary.subtype ? formatText('%s, %.0f%%', summary.subtype, 100 * summary.probabilities[summary.subtype]) :
                summary.no_call ? 'No call' : null
    }

    /** Returns the reason for no call, or the summary of the evidence for the call. */
    List<String> listSubtypeReasons() {
        List<String> featureSentences = summary.features?.take(MAX_FEATURE_COUNT)*.sentence ?: []
        [summary.no_call, summary.evidence_by_compartment?.sentence, *featureSentences].findAll()
    }

    /** Returns the probability of each class, highest first. */
    Map<String, Double> getProbabilities() { (summary.probabilities ?: [:]).sort { -it.value } }

    /** Returns the subtype model's name and training data as a sentence, or null if none was used. */
    String describeModel() {
        if (describeSubtype() == null || model?.training?.cases == null)
            return null
        formatText('The model (%s) learned from %d %scases, and knows only these classes.',
                model.name, model.training.cases as int, model.synthetic ? 'synthetic ' : '')
    }

    /** Returns a row of class name, count and percentage for each cell type that occurs. */
    List<List<String>> listCellCounts() {
        (summary.cell_types ?: [:]).findAll { it.value > 0 }.collect { String name, Number count ->
            [name, formatText('%,d', count as long), formatText('%.1f%%', 100 * count / summary.cells)]
        }
    }

    /** Returns the report's opening sentences, and one about excluded tissue. */
    List<String> listFindings() {
        List<String> excludedAreas = (summary.excluded_mm2 ?: [:]).collect { formatText('%s %.3f mm²', it.key, it.value) }
        (summary.findings ?: []) + (excludedAreas ? ['Left out: ' + excludedAreas.join(', ') + '.'] : [])
    }

    private String findOutdatedReason(ImageData<?> image, ProjectState project) {
        String analysisKey = ResultImporter.getAnalysisKey(image)
        if (analysisKey && analysisKey != summary.made_by?.key)
            return 'The image was not saved after its last analysis, so its objects do not match these figures.'
        if (project != null && project.modelKey != model?.key)
            return "These results were not made with the project's current model."
        List<Double> analysedSizes = summary.made_by?.settings?.mpp?.findAll()
        double pixelSize = image.getServerMetadata().getAveragedPixelSize()
        boolean isRescaled = hasPixelSize &&
                (!analysedSizes || Math.abs(analysedSizes.average() / pixelSize - 1) > PIXEL_SIZE_TOLERANCE)
        isRescaled ? 'The pixel size has changed since the analysis.' : null
    }

    @CompileStatic
    private static boolean detectUnstoredEdits(ImageData<?> image) {
        Set<Long> automaticAssignments = ImageProperties.AUTOMATIC_ASSIGNMENTS.read(image)
        for (PathObject object : image.getHierarchy().getFlattenedObjectList(null)) {
            boolean isCorrectable = ObjectIds.isManagedCell(object) || ObjectIds.isCompartment(object)
            if (isCorrectable && !ObjectIds.wasImportedAs(object, object.getPathClass()) &&
                    !ClassChangeLog.hasAutomaticClass(object, automaticAssignments))
                return true
        }
        false
    }

    private static String formatText(String format, Object... values) { String.format(Locale.ROOT, format, values) }
}
