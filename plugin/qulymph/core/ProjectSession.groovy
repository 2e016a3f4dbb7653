package qulymph.core

import java.awt.image.BufferedImage
import java.nio.file.Files
import java.util.concurrent.ConcurrentHashMap
import org.slf4j.LoggerFactory
import qupath.lib.images.ImageData
import qupath.lib.images.servers.ImageServerBuilder.ServerBuilder
import qupath.lib.io.GsonTools
import qupath.lib.projects.Project
import qupath.lib.projects.ProjectImageEntry

/** Sends the backend requests that concern a whole open project. */
class ProjectSession {
    /** By project path and entry ID: the error of each analysis since the last table update, or '' for a success. */
    private static final Map<String, Map<String, String>> PENDING_OUTCOMES = new ConcurrentHashMap<>()

    Project<BufferedImage> project
    /** Returns an entry's image if it is open, else null. */
    Closure<ImageData<BufferedImage>> findOpenImage = { ProjectImageEntry entry -> Hosts.current.findOpenImage(entry) }
    /** Receives the stage name, the completed step count and the total step count. */
    Closure progress = Backend.IGNORE_PROGRESS
    /** Returns false once the user has closed the project, which releases its lock and cancels the request. */
    Closure<Boolean> isProjectOpen = { true }

    /**
     * Retrains the model from the corrections, reclassifies the analysed images, and returns a message for the user.
     * `recallClasses` are the classes to favour; null keeps the previous choice. With `upgradeSegmenter`,
     * the project also moves to this release's segmenter, which needs no correction.
     */
    MessageResponse retrain(List<String> recallClasses, boolean upgradeSegmenter = false) {
        flushOutcomes()
        // Created here, so that it outlives a killed backend and keeps its journal for the next one.
        File stagingDirectory = Files.createTempDirectory('qulymph').toFile()
        try {
            List<String> classNames = recallClasses?.collect { it.toString() }
            return requestWithRetries { boolean isRetry ->
                new RetrainRequest(createSnapshot(), stagingDirectory.path, classNames, isRetry, upgradeSegmenter)
            }
        } catch (Exception error) {
            if (stagingDirectory.list() && isProjectOpen())
                rollBack(stagingDirectory)
            throw error
        } finally {
            stagingDirectory.deleteDir()
        }
    }

    /** Makes the previous model current, reclassifies the analysed images, and returns a message for the user. */
    MessageResponse revertModel() {
        flushOutcomes()
        File stagingDirectory = Files.createTempDirectory('qulymph').toFile()
        try {
            return requestWithRetries { boolean isRetry ->
                new RevertModelRequest(createSnapshot(), stagingDirectory.path, isRetry)
            }
        } finally {
            stagingDirectory.deleteDir()
        }
    }

    /** Stores every image's edits, starts the cell map's server, and returns its URL. */
    String openCellMap(String navigationFile = null) {
        (sendRequest(new CellMapRequest(createSnapshot(), navigationFile), progress) as CellMapResponse).url()
    }

    /** Returns the values that the spreadsheet `file` gives the project's images, without storing them. */
    ImportTableResponse matchTable(File file) {
        sendRequest(new ImportTableRequest(createSnapshot(), file.absolutePath), progress) as ImportTableResponse
    }

    /** Returns the plan of `command`. backend/protocol.py documents the parameters, in `PlanRequest`. */
    PlanResponse requestPlan(
            String command, List<String> entryIds = null, String bagType = 'slides', boolean existingNuclei = false) {
        sendRequest(new PlanRequest(createSnapshot(), command, entryIds, bagType, existingNuclei), progress) as PlanResponse
    }

    /**
     * Trains a subtype model on `bagType` ('slides', 'annotations' or 'cores') and makes it current.
     * `entryIds` are the images to use; null selects all.
     */
    MessageResponse trainModel(String bagType, List<String> entryIds = null) {
        flushOutcomes()
        sendRequest(new TrainRequest(createSnapshot(), bagType, entryIds), progress) as MessageResponse
    }

    /** Cross-validates a subtype model. The parameters are those of `trainModel`. */
    MessageResponse evaluateModel(String bagType, List<String> entryIds = null) {
        sendRequest(new EvaluateRequest(createSnapshot(), bagType, entryIds), progress) as MessageResponse
    }

    /** Makes the model in `modelDirectory` current, or none if it is null. Returns a message for the user. */
    String useModel(String modelDirectory) {
        flushOutcomes()
        requestMessage(new UseModelRequest(createSnapshot(), modelDirectory))
    }

    /** Records the outcome of analysing `entry` for the next `updateTables`. `error` is '' for a success. */
    void recordOutcome(ProjectImageEntry<BufferedImage> entry, String error) {
        PENDING_OUTCOMES.computeIfAbsent(projectPath) { new ConcurrentHashMap<>() }.put(entry.getID(), error)
    }

    /**
     * Rewrites results.csv and cases.csv, and returns a sentence for each case whose slides disagree.
     * With `isBatch`, results.csv lists exactly the entries with a recorded outcome.
     */
    List<String> updateTables(boolean isBatch = false, String modelDirectory = null) {
        Map<String, String> errorsByEntry = PENDING_OUTCOMES.remove(projectPath) ?: [:]
        Request request = new UpdateTablesRequest(createSnapshot(), errorsByEntry, isBatch, modelDirectory)
        (Backend.sendRequest(request) as UpdateTablesResponse).disagreements()
    }

    /** Returns the project's current entries, including pixel sizes and metadata that are not saved yet. */
    ProjectSnapshot createSnapshot() {
        List<EntrySnapshot> entries = project.getImageList().collect { ProjectImageEntry<BufferedImage> entry ->
            ImageData<BufferedImage> image = findOpenImage(entry)
            ServerBuilder builder = image?.getServerBuilder() ?: entry.getServerBuilder()
            // A script can store values of any type.
            Map<String, String> metadata = entry.getMetadata().collectEntries { key, value ->
                [key.toString(), value?.toString()]
            }
            new EntrySnapshot(entry.getID(), entry.getImageName(),
                    GsonTools.getInstance().toJsonTree(builder, ServerBuilder),
                    metadata, image != null)
        }
        new ProjectSnapshot(projectPath, entries)
    }

    private String getProjectPath() { project.getPath().toString() }

    /** Writes the outcomes that a cancelled batch left pending, so that they cannot override later ones. */
    private void flushOutcomes() {
        if (!PENDING_OUTCOMES.containsKey(projectPath))
            return
        try {
            updateTables()
        } catch (QulymphException error) {
            // The current model may be corrupt, and the request that follows may be the one that replaces it.
            LoggerFactory.getLogger(ProjectSession).warn('qulymph could not update the tables', error)
        }
    }

    /** Cancelling kills Python before it can restore the reclassified images, so a new process does that. */
    private void rollBack(File stagingDirectory) {
        boolean wasInterrupted = Thread.interrupted()
        try {
            // Without `progress`, which would throw again after a cancellation.
            sendRequest(new RollbackRequest(createSnapshot(), stagingDirectory.path), Backend.IGNORE_PROGRESS)
        } catch (QulymphException error) {
            // The caller reports the error that stopped the retraining.
            LoggerFactory.getLogger(ProjectSession).warn('qulymph could not restore the cell types', error)
        } finally {
            if (wasInterrupted)
                Thread.currentThread().interrupt()
        }
    }

    /** Resends the request after Python crashes, so that an image that exhausts memory does not stop the others. */
    private MessageResponse requestWithRetries(Closure<Request> createRequest) {
        QulymphException lastCrash = null
        // Each retry excludes one more image.
        for (int attempt = 0; attempt <= project.getImageList().size(); attempt++) {
            Response response
            try {
                response = sendRequest(createRequest(attempt > 0), progress)
            } catch (QulymphException error) {
                if (!(error.cause instanceof IOException))
                    throw error
                lastCrash = error
                continue
            }
            if (response instanceof MessageResponse)
                return response
            break // No image caused the crash.
        }
        throw lastCrash
    }

    private String requestMessage(Request request) { (sendRequest(request, progress) as MessageResponse).message() }

    private Response sendRequest(Request request, Closure requestProgress) {
        // Only the latest gateway is kept: it holds the scan between two consecutive callbacks.
        ImageGateway gateway = null
        Backend.sendRequest(request, requestProgress) { Callback callback ->
            if (gateway?.entry?.getID() != callback.entryId())
                gateway = createGateway(callback.entryId(), requestProgress)
            gateway.handleCallback(callback)
        }
    }

    private ImageGateway createGateway(String entryId, Closure requestProgress) {
        ProjectImageEntry<BufferedImage> entry = project.getImageList().find { it.getID() == entryId }
        if (entry == null)
            throw new QulymphException("The image with ID $entryId was removed from the project.")
        new ImageGateway(project: project, entry: entry, findOpenImage: findOpenImage.curry(entry),
                progress: requestProgress)
    }
}
