package qulymph.core

import java.awt.image.BufferedImage
import java.lang.reflect.Constructor
import java.nio.ByteBuffer
import java.nio.channels.FileChannel
import java.nio.file.Files
import java.nio.file.Path
import java.nio.file.StandardCopyOption
import java.nio.file.StandardOpenOption
import java.nio.file.attribute.PosixFileAttributes
import qupath.lib.images.ImageData
import qupath.lib.images.servers.ImageServerMetadata
import qupath.lib.io.GsonTools
import qupath.lib.io.PathIO
import qupath.lib.objects.hierarchy.PathObjectHierarchy
import qupath.lib.projects.ProjectImageEntry

/**
 * Reads and writes the saved objects (data.qpdata) of a project entry that no viewer has open.
 *
 * QuPath's own reader returns an empty image for a corrupt file, and its writer briefly leaves no
 * file at all. Here corruption is an error, and a file is replaced atomically after verification.
 */
class StoredImage {
    /** Increment this when `ImageEdits` starts to record something new, so that saved images are rescanned. */
    private static final int SCAN_VERSION = 3
    private static final String MISSING_FILE_VERSION = 'none'

    private final ProjectImageEntry<BufferedImage> entry
    private final Path dataFile
    /** QuPath's summary of `dataFile`, which its project browser shows. */
    private final Path summaryFile
    /**
     * Exists for a version of `dataFile` whose edits are all in the correction store, and caches what
     * was read from it, since reading a million objects takes seconds.
     */
    private final Path scanCacheFile

    StoredImage(ProjectImageEntry<BufferedImage> entry) {
        this.entry = entry
        dataFile = entry.getEntryPath().resolve('data.qpdata')
        summaryFile = dataFile.resolveSibling('summary.json')
        scanCacheFile = resultsDirectory.resolve('settled.txt')
    }

    /** Returns the directory of the entry's results. */
    Path getResultsDirectory() { entry.getEntryPath().resolve('qulymph') }

    /** Returns `ResultImporter.getAnalysisKey` of the saved image. */
    String readAnalysisKey() {
        ScanCache cache = readScanCache()
        cache ? cache.analysisKey : ResultImporter.getAnalysisKey(readImage())
    }

    /** Returns `ResultImporter.hasResults` of the saved image. */
    boolean hasResults() {
        ScanCache cache = readScanCache()
        cache ? cache.hasResults : ResultImporter.hasResults(readImage())
    }

    /** Returns `UserAnnotations.toJson` of the saved image. */
    String readAnnotationsJson() {
        ScanCache cache = readScanCache()
        cache ? cache.annotationsJson : UserAnnotations.toJson(readImage())
    }

    /** Returns the edits in the saved image, or null if it was never saved or all are already stored. */
    ImageEdits scanEdits() {
        String fileVersion = readFileVersion()
        if (readScanCache())
            return null
        ImageData<BufferedImage> image = readImage() // This throws if only a backup of the file exists.
        if (fileVersion == MISSING_FILE_VERSION)
            return null
        ImageEdits edits = ImageEdits.scan(image, true)
        edits.fileVersion = fileVersion
        edits
    }

    /** Records that the result of `scanEdits` is in the correction store. */
    void markSynced(ImageEdits edits) {
        boolean isFileUnchanged = edits.fileVersion == readFileVersion()
        if (edits.needsSync())
            rewriteImage(isFileUnchanged) { ImageData image -> edits.markSynced(image) }
        else if (isFileUnchanged)
            writeScanCache(edits.image)
    }

    /** Writes the saved image's external detections to `file`. */
    void exportNuclei(Path file) { ExternalDetections.exportNuclei(readImage(), file, entry.getImageName()) }

    /** Calls `modification` with the saved image, saves the image, and returns the call's result. */
    def <T> T modifyImage(Closure<T> modification) {
        rewriteImage(readScanCache() != null || !Files.exists(dataFile), modification)
    }

    /** Returns the saved image, or an empty one if it was never saved. Throws if the file is corrupt. */
    ImageData<BufferedImage> readImage() {
        try {
            if (!Files.exists(dataFile)) {
                if (Files.exists(dataFile.resolveSibling('data.qpdata.bkp')))
                    throw new IOException('only its backup is there')
                return new ImageData<>(entry.getServerBuilder(), new PathObjectHierarchy(), ImageData.ImageType.UNSET)
            }
            if (!hasEndMarker(dataFile))
                throw new IOException('it is truncated')
            ImageData<BufferedImage> image = PathIO.readImageData(dataFile, entry.getServerBuilder())
            if (image.getHierarchy().isEmpty() && readSummaryObjectCount() > 1)
                throw new IOException('its objects did not load')
            image
        } catch (IOException error) {
            throw new QulymphException("$dataFile, which holds the objects of ${entry.getImageName()}, cannot be " +
                    "read (${error.message}); restore it from a backup.", error)
        }
    }

    /** `isSynced` states that every edit in the modified image is in the correction store. */
    private <T> T rewriteImage(boolean isSynced, Closure<T> modification) {
        String originalVersion = readFileVersion()
        ImageData<BufferedImage> image = readImage()
        T result = modification(image)
        Path temporaryFile = getTemporaryFile(dataFile)
        try {
            Files.createDirectories(resultsDirectory)
            writeAndVerify(image, temporaryFile)
            if (readFileVersion() != originalVersion) {
                throw new QulymphException("${entry.getImageName()} was saved by another program just now, and is " +
                        'left as that program saved it; close the project there and run again.')
            }
            replaceFile(temporaryFile, dataFile)
            writeAtomically(summaryFile, formatSummary(image))
            if (isSynced)
                writeScanCache(image)
        } catch (IOException error) {
            throw new QulymphException("$dataFile cannot be written (${error.message}); check that the directory " +
                    'is writable and that its disk has free space.', error)
        } finally {
            temporaryFile.toFile().delete()
        }
        result
    }

    private static void writeAndVerify(ImageData<BufferedImage> image, Path file) {
        Files.newOutputStream(file).withCloseable { PathIO.writeImageData(it, image) }
        FileChannel.open(file, StandardOpenOption.WRITE).withCloseable { it.force(true) }
        if (!hasEndMarker(file) || PathIO.readHierarchy(file).nObjects() != image.getHierarchy().nObjects())
            throw new IOException('the written file failed verification')
    }

    /** Returns null if the cache is missing, or belongs to another version of the file or the scan. */
    private ScanCache readScanCache() {
        List<String> lines = Files.exists(scanCacheFile) ? Files.readAllLines(scanCacheFile) : []
        if (lines.size() != 4 || lines[0] != formatScanCacheKey())
            return null
        new ScanCache(analysisKey: lines[1], hasResults: lines[2] == 'true', annotationsJson: lines[3])
    }

    private void writeScanCache(ImageData<?> image) {
        Files.createDirectories(resultsDirectory)
        List<String> lines = [formatScanCacheKey(), ResultImporter.getAnalysisKey(image),
                              String.valueOf(ResultImporter.hasResults(image)), UserAnnotations.toJson(image)]
        writeAtomically(scanCacheFile, lines.join('\n'))
    }

    private String formatScanCacheKey() { "$SCAN_VERSION ${readFileVersion()}" }

    /** Returns the size and modification time of `dataFile`. */
    private String readFileVersion() {
        Files.exists(dataFile) ? "${Files.size(dataFile)} ${Files.getLastModifiedTime(dataFile)}" : MISSING_FILE_VERSION
    }

    /** QuPath ends the file with 'EOF', but does not check for it when reading. */
    private static boolean hasEndMarker(Path file) {
        ByteBuffer lastBytes = ByteBuffer.allocate(3)
        FileChannel.open(file).withCloseable { it.read(lastBytes, Math.max(it.size() - 3, 0L)) }
        new String(lastBytes.array(), 'US-ASCII') == 'EOF'
    }

    private int readSummaryObjectCount() {
        if (!Files.exists(summaryFile))
            return 0
        Map hierarchySummary = AnalysisResults.readJson(summaryFile)?.hierarchy as Map
        (hierarchySummary?.nObjects ?: 0) as int
    }

    private String formatSummary(ImageData<BufferedImage> image) {
        // ImageData.getServerMetadata would open the slide of an entry without metadata, perhaps at an outdated URI.
        ImageServerMetadata metadata = entry.getServerBuilder().getMetadata().orElse(null)
        GsonTools.getInstance().toJson([
                timestamp: Files.getLastModifiedTime(dataFile).toMillis(),
                imageType: image.getImageType(),
                server: metadata ? createSummaryPart('ServerSummary', ImageServerMetadata, metadata) : null,
                hierarchy: createSummaryPart('HierarchySummary', PathObjectHierarchy, image.getHierarchy())])
    }

    /** Uses reflection, since QuPath's summary classes are not public. */
    private static Object createSummaryPart(String className, Class parameterType, Object argument) {
        Class summaryClass = Class.forName('qupath.lib.projects.DefaultProject$' + className)
        Constructor constructor = summaryClass.getDeclaredConstructor(parameterType)
        constructor.accessible = true
        constructor.newInstance(argument)
    }

    private static Path getTemporaryFile(Path file) { file.resolveSibling("${file.fileName}.qulymph".toString()) }

    private static void writeAtomically(Path file, String text) {
        replaceFile(Files.writeString(getTemporaryFile(file), text), file)
    }

    /** Keeps the permissions and group of `target`, so that its other users can still write it. */
    private static void replaceFile(Path source, Path target) {
        try {
            PosixFileAttributes attributes = Files.readAttributes(target, PosixFileAttributes)
            Files.setPosixFilePermissions(source, attributes.permissions())
            Files.setAttribute(source, 'posix:group', attributes.group())
        } catch (IOException | UnsupportedOperationException ignored) {
            // `target` does not exist, or this file system or user cannot set POSIX attributes.
        }
        Files.move(source, target, StandardCopyOption.ATOMIC_MOVE)
    }

    private static class ScanCache {
        String analysisKey
        boolean hasResults
        String annotationsJson
    }
}
