package qulymph.core

import com.google.gson.Gson
import com.google.gson.JsonElement
import com.google.gson.JsonObject
import com.google.gson.JsonParser
import qupath.lib.io.GsonTools

/**
 * Encodes and decodes the messages between the plugin and Python, one JSON object per line.
 *
 * Each record below mirrors the class of the same name in backend/protocol.py or qupath/gateway.py,
 * which document the fields. tests/backend/protocol_messages.json has an example of each.
 */
class Protocol {
    /** Must equal PROTOCOL_VERSION in backend/protocol.py. */
    public static final int VERSION = 3
    /** The progress stage that counts the steps of a `PlanResponse`; Stage.STEPS in progress.py. */
    public static final String STEPS_STAGE = 'Steps'

    /** Returns `message` as one line of JSON, with its class name under `type`. */
    static String encodeMessage(Message message) {
        Gson gson = GsonTools.getInstance(false)
        JsonObject json = gson.toJsonTree(message).getAsJsonObject()
        json.addProperty('type', message.getClass().getSimpleName())
        gson.toJson(json)
    }

    /** Returns the message in `line`. Throws if its type is missing or unknown. */
    static Message decodeMessage(String line) {
        JsonObject json = JsonParser.parseString(line).getAsJsonObject()
        String typeName = json.get('type')?.getAsString()
        try {
            Class messageClass = Class.forName("qulymph.core.$typeName", false, Protocol.getClassLoader())
            GsonTools.getInstance(false).fromJson(json, messageClass.asSubclass(Message))
        } catch (ClassNotFoundException | ClassCastException error) {
            throw new QulymphException("qulymph's menu and its Python are different versions; " +
                    'run the qulymph installer again, then restart QuPath.', error)
        }
    }
}

interface Message {}

/** Sent by the plugin. Python answers with events and callbacks, then with exactly one response. */
interface Request extends Message {}

interface Response extends Message {}

/** Sent by Python during a request, and answered with `CallbackResult` or `CallbackError`. */
interface Callback extends Message {
    String entryId()
}

record ImageSnapshot(String entryId, String name, JsonElement serverBuilder, String resultsDirectory,
                     String projectPath, String modelDirectory) {}

record EntrySnapshot(String entryId, String name, JsonElement serverBuilder, Map<String, String> metadata,
                     boolean isOpen) {}

record ProjectSnapshot(String path, List<EntrySnapshot> entries) {}

record HandshakeRequest(int protocolVersion) implements Request {}

record AnnotateRequest(ImageSnapshot image, String regionWkbHex, Integer zIndex, boolean useExistingNuclei,
                       boolean redo, boolean skipCurrent, boolean restoreDeleted,
                       boolean showCellsFirst, List<String> regionTypes) implements Request {}

record LoadCellsRequest(ImageSnapshot image, String regionWkbHex) implements Request {}

record SyncCorrectionsRequest(ImageSnapshot image) implements Request {}

record WithdrawCorrectionsRequest(ImageSnapshot image, String regionWkbHex) implements Request {}

record OutlineNucleusRequest(ImageSnapshot image, double x, double y) implements Request {}

record ReviewRequest(ImageSnapshot image, ProjectSnapshot project, int seed, String className) implements Request {}

record RetrainRequest(ProjectSnapshot project, String stagingDirectory,
                      List<String> recallClasses, boolean isRetry, boolean upgradeSegmenter) implements Request {}

record RollbackRequest(ProjectSnapshot project, String stagingDirectory) implements Request {}

record RevertModelRequest(ProjectSnapshot project, String stagingDirectory, boolean isRetry) implements Request {}

record CellMapRequest(ProjectSnapshot project, String navigationFile) implements Request {}

record UseModelRequest(ProjectSnapshot project, String modelDirectory) implements Request {}

record ImportTableRequest(ProjectSnapshot project, String tablePath) implements Request {}

record PlanRequest(ProjectSnapshot project, String command, List<String> entryIds, String bagType,
                   boolean useExistingNuclei) implements Request {}

record TrainRequest(ProjectSnapshot project, String bagType, List<String> entryIds) implements Request {}

record EvaluateRequest(ProjectSnapshot project, String bagType, List<String> entryIds) implements Request {}

record UpdateTablesRequest(ProjectSnapshot project, Map<String, String> errorsByEntry, boolean isBatch,
                           String modelDirectory) implements Request {}

record DoctorRequest() implements Request {}

record ProgressEvent(String stage, int done, int total) implements Message {}

record WarningEvent(List<String> warnings) implements Message {}

record ErrorResponse(String error) implements Response {}

record EmptyResponse() implements Response {}

record MessageResponse(String message, String reportPath, List<List<String>> table) implements Response {}

record AnnotateResponse(Map summary, String note, boolean skipped) implements Response {}

record LoadCellsResponse(int zIndex) implements Response {}

record CorrectionsResponse(List<Map> cellStates, int withdrawnCount, int areaCount) implements Response {}

record OutlineNucleusResponse(List<List<Double>> vertices) implements Response {}

record ReviewResponse(List<List<Double>> positions, List<Map> classes) implements Response {}

record CellMapResponse(String url) implements Response {}

record ImportTableResponse(Map<String, Map<String, String>> valuesByEntry, List<String> problems) implements Response {}

record Problem(String message, boolean isError, List<String> entryIds, String column) {}

record PlannedImage(String entryId, boolean isSelected, String note, List<Double> mpp) {}

record PlannedStep(String title, double seconds) {}

record PlanResponse(String description, List<PlannedImage> images, List<Problem> problems, List<PlannedStep> steps,
                    String estimateBasis) implements Response {
    /** Returns the entry IDs of the selected images. */
    List<String> getSelectedIds() { images.findAll { it.isSelected }*.entryId() }
}

record UpdateTablesResponse(List<String> disagreements) implements Response {}

record ScanEditsCallback(String entryId) implements Callback {}

record MarkSyncedCallback(String entryId) implements Callback {}

record GetAnnotationsCallback(String entryId) implements Callback {}

record GetAnalysisKeyCallback(String entryId) implements Callback {}

record GetMaxCellCountCallback(String entryId) implements Callback {}

record HasResultsCallback(String entryId) implements Callback {}

record ExportNucleiCallback(String entryId, String path) implements Callback {}

record ImportResultsCallback(String entryId, String directory, boolean importCells, int zIndex,
                             String regionWkbHex) implements Callback {}

record SetMetadataCallback(String entryId, Map<String, String> metadata) implements Callback {}

record CallbackResult(Object value) implements Message {}

record CallbackError(String error) implements Message {}
