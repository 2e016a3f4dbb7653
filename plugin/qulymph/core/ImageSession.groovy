package qulymph.core

import java.awt.image.BufferedImage
import java.nio.file.Files
import java.nio.file.Path
import java.util.concurrent.CancellationException
import qupath.lib.geom.Point2
import qupath.lib.images.ImageData
import qupath.lib.images.servers.ImageServerBuilder.ServerBuilder
import qupath.lib.io.GsonTools
import qupath.lib.objects.PathObject
import qupath.lib.objects.PathObjects
import qupath.lib.objects.classes.PathClass
import qupath.lib.projects.Project
import qupath.lib.projects.ProjectImageEntry
import qupath.lib.regions.ImagePlane
import qupath.lib.roi.ROIs
import qupath.lib.roi.interfaces.ROI

/** Sends the backend requests that concern one image. The properties are the user's options. */
class ImageSession {
    public static final String ALREADY_CURRENT_NOTE = 'Already current.'
    private static final Map<ImageData, Path> STANDALONE_DIRECTORIES = Collections.synchronizedMap(new WeakHashMap<>())

    /** `project` and `entry` are null for an image outside a project. */
    Project<BufferedImage> project
    ProjectImageEntry<BufferedImage> entry
    /** Returns the image if it is open, or null if only its saved objects exist. */
    Closure<ImageData<BufferedImage>> findOpenImage
    AnalysisRegion region = AnalysisRegion.FULL_IMAGE
    /** If null, the project's model is used. */
    String modelDirectory
    /** The plane of a Z-stack. A selection's plane overrides it; if null, the last analysed or the sharpest is used. */
    Integer zIndex
    boolean existingNuclei
    boolean editable
    boolean redo
    /** Skips the import if the image already holds the current results. */
    boolean skipCurrent
    boolean restoreDeleted
    /** The cell types that get proposed regions besides the default ones. Null keeps the image's last choice. */
    List<String> regionTypes
    /** Receives the stage name, the completed step count and the total step count. */
    Closure progress = Backend.IGNORE_PROGRESS

    /** Returns the results directory: in the entry's data directory, or a temporary one if `entry` is null. */
    static Path getResultsDirectory(ProjectImageEntry<BufferedImage> entry, ImageData<BufferedImage> image) {
        if (entry != null)
            return new StoredImage(entry).resultsDirectory
        STANDALONE_DIRECTORIES.computeIfAbsent(image) { createTemporaryDirectory() }
    }

    /** Analyses `region` and imports the results. Returns summary.json, with remarks for the user under `note`. */
    Map analyse() {
        try {
            Map summary = requestAnnotation()
            recordOutcome('')
            return summary
        } catch (CancellationException | InterruptedException cancellation) {
            throw cancellation
        } catch (Exception error) {
            recordOutcome(describeFailure(error))
            throw error
        }
    }

    /** Calls `analyse`, then updates the project's tables, also after a failure. */
    Map analyseAndUpdateTables() {
        Map summary
        try {
            summary = analyse()
        } catch (QulymphException error) {
            updateTables()
            throw error
        }
        updateTables()
        summary
    }

    /** Returns `error` as one sentence that starts with the image's name. */
    String describeFailure(Exception error) {
        "${createGateway().imageName}: ${error instanceof QulymphException ? error.message : error}"
    }

    /** Removes the results from the open image, its metadata and the tables. Returns the count of kept edited objects. */
    int removeResults() {
        ImageData<BufferedImage> image = findOpenImage()
        int keptCount = Hosts.current.runOnUiThread { ResultImporter.removeResults(image) } as int
        if (entry != null) {
            createGateway().replaceMetadata([:])
            recordOutcome("The results of ${entry.getImageName()} were removed; analyse it again.")
            updateTables()
        }
        keptCount
    }

    /** Imports the open image's unloaded cells in `cellRegion`, if it has any. */
    void loadCells(AnalysisRegion cellRegion) {
        ImageData<BufferedImage> image = findOpenImage()
        if (!UnloadedCells.read(image).hasCellIn(cellRegion))
            return
        LoadCellsResponse response = sendRequest(new LoadCellsRequest(createSnapshot(), cellRegion.wkbHex))
        AnalysisResults results = AnalysisResults.read(getResultsDirectory(entry, image).resolve('loaded'), false)
        Hosts.current.runOnUiThread {
            Hosts.current.addClasses(project, results.cellTypes)
            ResultImporter.loadCells(image, results, cellRegion, response.zIndex())
            Hosts.current.clearUndoHistory()
        }
    }

    /** Stores `edits` (by default, those of a new scan) as corrections, and shows the stored labels on the open image. */
    void syncCorrections(ImageEdits edits = null) {
        requireEntry()
        applyCellStates(sendRequest(new SyncCorrectionsRequest(createSnapshot()), edits) as CorrectionsResponse)
    }

    /**
     * Outlines the nucleus at (x, y), in pixels, adds it to the open image as an annotation of class `label`,
     * which may be null, and stores it as a drawn nucleus. Returns the annotation.
     */
    PathObject addNucleus(double x, double y, PathClass label) {
        requireEntry()
        ImageData<BufferedImage> image = findOpenImage()
        if (image == null || !CellCounts.isAnalysed(image))
            throw new QulymphException('This image has no cells; analyse it first.')
        OutlineNucleusResponse response = sendRequest(new OutlineNucleusRequest(createSnapshot(), x, y))
        ImagePlane plane = ImagePlane.getPlane(Hosts.current.findViewedPlane(image) ?: 0, 0)
        ROI roi = ROIs.createPolygonROI(response.vertices().collect { new Point2(it[0], it[1]) }, plane)
        if (NucleusGeometry.isAlreadyOutlined(image.getHierarchy(), roi))
            throw new QulymphException('That nucleus is outlined already. If its outline is wrong, delete it first.')
        PathObject annotation = PathObjects.createAnnotationObject(roi, label)
        Hosts.current.runOnUiThread { image.getHierarchy().addObject(annotation) }
        try {
            ImageEdits edits = ImageEdits.scan(image, true)
            edits.addNucleus(annotation)
            syncCorrections(edits)
        } catch (Exception error) { // No later scan would store an annotation that has no class.
            Hosts.current.runOnUiThread { image.getHierarchy().removeObject(annotation, true) }
            throw error
        }
        annotation
    }

    /** Withdraws the corrections in `region`, and returns their count. */
    int withdrawCorrections() {
        requireEntry()
        CorrectionsResponse response = sendRequest(new WithdrawCorrectionsRequest(createSnapshot(), region.wkbHex))
        applyCellStates(response)
        response.withdrawnCount()
    }

    /**
     * Returns the cells whose labels would improve the cell classifier most, and the classes to offer.
     * With `className`, the cells are selected for that class.
     */
    ReviewResponse requestReviewQueue(int seed, String className = null) {
        requireEntry()
        ProjectSnapshot projectSnapshot = createProjectSession().createSnapshot()
        sendRequest(new ReviewRequest(createSnapshot(), projectSnapshot, seed, className)) as ReviewResponse
    }

    /** Throws if the image is not in a project. */
    void requireEntry() {
        if (entry == null)
            throw new QulymphException('Corrections are kept in a project; add this image to one with File > Project.')
    }

    private Map requestAnnotation() {
        if (entry == null && restoreDeleted) // Without a project, deletions are recorded only in the image.
            Hosts.current.runOnUiThread { DeletionTracker.clearDeletionsIn(findOpenImage(), region) }
        Integer selectionPlane = region.getPlaneIndex()
        boolean showCellsFirst = Hosts.current.hasWindow() && !region.isFullImage()
        AnnotateResponse response = sendRequest(new AnnotateRequest(
                createSnapshot(), region.wkbHex, selectionPlane == null ? zIndex : selectionPlane,
                existingNuclei, redo, skipCurrent, restoreDeleted, showCellsFirst, regionTypes))
        String note = response.skipped() ? "${response.note()} $ALREADY_CURRENT_NOTE".trim() : response.note()
        response.summary() + [note: note]
    }

    private void applyCellStates(CorrectionsResponse response) {
        ImageData<BufferedImage> image = findOpenImage()
        if (image == null)
            return
        Hosts.current.runOnUiThread {
            List<PathObject> changedCells = CellLabels.applyStates(image, response.cellStates())
            if (changedCells) {
                Hosts.current.addClasses(project, changedCells*.getPathClass().unique())
                CellCounts.updateMeasurements(image)
                image.getHierarchy().fireObjectClassificationsChangedEvent(ImageSession, changedCells)
            }
        }
    }

    private Response sendRequest(Request request, ImageEdits commandEdits = null) {
        ImageGateway gateway = createGateway()
        gateway.commandEdits = commandEdits
        Backend.sendRequest(request, progress, gateway.&handleCallback)
    }

    private ImageGateway createGateway() {
        new ImageGateway(project: project, entry: entry, findOpenImage: findOpenImage, selection: region,
                editable: editable, progress: progress)
    }

    private ImageSnapshot createSnapshot() {
        ImageData<BufferedImage> image = findOpenImage()
        String name = createGateway().imageName
        ServerBuilder builder = image == null ? entry.getServerBuilder() : image.getServerBuilder()
        if (builder == null)
            throw new QulymphException("$name exists only in memory; export it as an image and open that.")
        new ImageSnapshot(entry?.getID() ?: '', name, GsonTools.getInstance().toJsonTree(builder, ServerBuilder),
                getResultsDirectory(entry, image).toString(), project?.getPath()?.toString(), modelDirectory ?: null)
    }

    private ProjectSession createProjectSession() {
        new ProjectSession(project: project, findOpenImage: { ProjectImageEntry otherEntry ->
            otherEntry.is(entry) ? findOpenImage() : Hosts.current.findOpenImage(otherEntry)
        })
    }

    /** The tables list full images of a project, and no selections. */
    private boolean isListedInTables() { entry != null && region.isFullImage() }

    private void recordOutcome(String error) {
        if (isListedInTables())
            createProjectSession().recordOutcome(entry, error)
    }

    private void updateTables() {
        if (isListedInTables())
            createProjectSession().updateTables(false, modelDirectory)
    }

    private static Path createTemporaryDirectory() {
        Path directory = Files.createTempDirectory('qulymph')
        Runtime.getRuntime().addShutdownHook(new Thread({ directory.toFile().deleteDir() } as Runnable))
        directory
    }
}
