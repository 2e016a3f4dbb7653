package qulymph.core

import java.awt.image.BufferedImage
import java.nio.file.Path
import qupath.lib.images.ImageData
import qupath.lib.images.servers.ServerTools
import qupath.lib.projects.Project
import qupath.lib.projects.ProjectImageEntry

/**
 * Executes Python's callbacks (qupath/gateway.py) on one image: on its open objects if it is open,
 * otherwise on its saved ones. The plugin and paquo both use it, and Python decides the order of the calls.
 */
class ImageGateway {
    private static final String IMPORT_STAGE = 'Adding the results to QuPath'

    /** Null outside a project, and under paquo, where Python writes the project's own files. */
    Project<BufferedImage> project
    /** Null outside a project. */
    ProjectImageEntry<BufferedImage> entry
    /** Returns the image if it is open, else null. The user may open or close it between callbacks. */
    Closure<ImageData<BufferedImage>> findOpenImage = { null }
    /** The user's selection, whose objects receive the measurements. If null, the callback's region is used. */
    AnalysisRegion selection
    /** Whether a selection's cells are imported as annotations. If null, the open image's current form is kept. */
    Boolean editable
    /** Edits that a command has already scanned. If null, the image is scanned. */
    ImageEdits commandEdits
    Closure progress = Backend.IGNORE_PROGRESS

    private ImageEdits scannedEdits
    /** Null if `scannedEdits` come from the saved image. */
    private ImageData<BufferedImage> scannedOpenImage

    /** Executes an encoded `Callback` and returns the encoded `CallbackResult`. This is paquo's entry point. */
    String handleEncodedCallback(String line) {
        Protocol.encodeMessage(new CallbackResult(handleCallback((Callback) Protocol.decodeMessage(line))))
    }

    /** Executes `callback` and returns its value. */
    Object handleCallback(Callback callback) {
        switch (callback) {
            case ScanEditsCallback -> scanEdits()
            case MarkSyncedCallback -> markSynced()
            case GetAnnotationsCallback -> readAnnotations()
            case GetAnalysisKeyCallback -> readAnalysisKey()
            case GetMaxCellCountCallback -> UnloadedCells.getMaxCellCount()
            case HasResultsCallback -> hasResults()
            case ExportNucleiCallback -> exportNuclei(Path.of(callback.path()))
            case ImportResultsCallback -> importResults(callback)
            case SetMetadataCallback -> replaceMetadata(callback.metadata())
            default -> throw new IllegalArgumentException("Unsupported callback: $callback")
        }
    }

    /** Returns the entry's name, or the open image's if it has no entry. */
    String getImageName() { entry?.getImageName() ?: ServerTools.getDisplayableImageName(requireOpenImage().getServer()) }

    /** Replaces the entry's qulymph metadata with `managedMetadata`, and saves the project if that changed it. */
    void replaceMetadata(Map<String, String> managedMetadata) {
        Hosts.current.runOnUiThread {
            Map<String, String> metadata = entry.getMetadata()
            Map<String, String> previous = metadata.findAll { AnalysisResults.isManagedName(it.key) }
            if (previous != managedMetadata) {
                previous.keySet().each { metadata.remove(it) }
                metadata.putAll(managedMetadata)
                project.syncChanges()
            }
        }
    }

    private List<Map> scanEdits() {
        scannedOpenImage = findOpenImage()
        if (commandEdits != null)
            scannedEdits = commandEdits
        else if (scannedOpenImage != null)
            scannedEdits = ImageEdits.scan(scannedOpenImage, true)
        else
            scannedEdits = storedImage.scanEdits()
        scannedEdits?.records ?: []
    }

    /** Returns the scan's warning about objects that were not taken as corrections, or ''. */
    private String markSynced() {
        ImageEdits edits = scannedEdits
        ImageData<BufferedImage> image = scannedOpenImage
        scannedEdits = null // It references every object of the image.
        scannedOpenImage = null
        if (edits == null)
            return ''
        if (image == null) {
            storedImage.markSynced(edits)
            return edits.warning
        }
        Hosts.current.runOnUiThread {
            edits.markSynced(image)
            if (edits.needsSync()) {
                CellCounts.updateMeasurements(image)
                image.getHierarchy().fireObjectClassificationsChangedEvent(ImageSession, [])
            }
        }
        edits.warning
    }

    private List<Map> readAnnotations() {
        ImageData<BufferedImage> image = findOpenImage()
        if (image == null)
            return UserAnnotations.parseJson(storedImage.readAnnotationsJson())
        Hosts.current.runOnUiThread { UserAnnotations.describeImage(image) } as List<Map>
    }

    private String readAnalysisKey() {
        ImageData<BufferedImage> image = findOpenImage()
        image == null ? storedImage.readAnalysisKey() : ResultImporter.getAnalysisKey(image)
    }

    private boolean hasResults() {
        ImageData<BufferedImage> image = findOpenImage()
        image == null ? storedImage.hasResults() : ResultImporter.hasResults(image)
    }

    private void exportNuclei(Path file) {
        ImageData<BufferedImage> image = findOpenImage()
        if (image == null)
            storedImage.exportNuclei(file)
        else
            ExternalDetections.exportNuclei(image, file, imageName)
    }

    /** Returns the note of `ResultImporter.importResults`. */
    private String importResults(ImportResultsCallback callback) {
        AnalysisRegion region = selection ?: AnalysisRegion.fromWkbHex(callback.regionWkbHex())
        boolean isEditable = !region.isFullImage() && callback.importCells() &&
                (editable == null ? hasEditableCells() : editable)
        progress(IMPORT_STAGE, 0, 1)
        AnalysisResults results = AnalysisResults.read(Path.of(callback.directory()), isEditable)
        progress(IMPORT_STAGE, 1, 1)
        Closure<String> importInto = { ImageData image ->
            ResultImporter.importResults(image, results, region, callback.importCells(), callback.zIndex())
        }
        String note = Hosts.current.runOnUiThread {
            Hosts.current.addClasses(project, (results.cellTypes + results.otherClasses).unique())
            ImageData<BufferedImage> image = findOpenImage()
            image == null ? null : importIntoOpenImage(image, importInto)
        }
        note == null ? storedImage.modifyImage(importInto) : note
    }

    /** Undo would restore the previous compartments, and the new ones would then look deleted by the user. */
    private static String importIntoOpenImage(ImageData<BufferedImage> image, Closure<String> importInto) {
        boolean hadCompartments = image.getHierarchy().getAnnotationObjects().any { ObjectIds.isCompartment(it) }
        String note = importInto(image)
        if (hadCompartments)
            Hosts.current.clearUndoHistory()
        note
    }

    private boolean hasEditableCells() {
        ImageData<BufferedImage> image = findOpenImage()
        image != null && image.getHierarchy().getAnnotationObjects().any { ObjectIds.isManagedCell(it) }
    }

    private StoredImage getStoredImage() {
        if (entry == null)
            throw createClosedImageError()
        new StoredImage(entry)
    }

    private ImageData<BufferedImage> requireOpenImage() {
        ImageData<BufferedImage> image = findOpenImage()
        if (image == null)
            throw createClosedImageError()
        image
    }

    private static QulymphException createClosedImageError() {
        new QulymphException(
                'The image was closed before its results arrived; open it and analyse again, which will be quick.')
    }
}
