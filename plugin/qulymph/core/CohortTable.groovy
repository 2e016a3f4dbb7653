package qulymph.core

import java.awt.image.BufferedImage
import java.math.MathContext
import java.util.concurrent.ConcurrentHashMap
import java.util.regex.Matcher
import java.util.regex.Pattern
import qupath.lib.images.ImageData
import qupath.lib.images.servers.ImageServer
import qupath.lib.images.servers.ImageServerMetadata
import qupath.lib.images.servers.PixelCalibration
import qupath.lib.projects.Project
import qupath.lib.projects.ProjectImageEntry

/**
 * The diagnosis, case, site and pixel size of a project's images. Each change is saved at once:
 * the pixel size as the entry's calibration, and the others as its metadata.
 */
class CohortTable {
    public static final String MPP_COLUMN = 'mpp'
    public static final Map<String, String> COLUMN_TITLES =
            [diagnosis: 'Diagnosis', case: 'Case', site: 'Site', mpp: 'Pixel size (µm)'].asImmutable()
    private static final Pattern MPP_PATTERN = ~/(?i)(\d*[.,]?\d+(?:e-\d+)?)\s*(?:[µμu]m.*)?/

    final Project<BufferedImage> project
    /** Returns an entry's image if it is open, else null. */
    Closure<ImageData<BufferedImage>> findOpenImage = { ProjectImageEntry entry -> Hosts.current.findOpenImage(entry) }

    /** By entry ID. Only Python knows the pixel size of an image that QuPath has not opened. */
    private final Map<String, String> mppTexts = new ConcurrentHashMap<>()
    /** By entry ID, the pixel sizes that could not be stored, which stay in their cells until corrected. */
    private final Map<String, RejectedValue> rejectedValues = new ConcurrentHashMap<>()

    CohortTable(Project<BufferedImage> project) { this.project = project }

    /** Returns the text of a cell, which is empty if it has no value. */
    String getValue(ProjectImageEntry<BufferedImage> entry, String column) {
        if (column == MPP_COLUMN)
            return rejectedValues[entry.getID()]?.text() ?: mppTexts[entry.getID()] ?: ''
        entry.getMetadata().get(findMetadataKey(entry, column))?.toString() ?: ''
    }

    /** Takes the pixel sizes from a plan of the project's current state. */
    void updatePixelSizes(PlanResponse plan) {
        plan.images().each { mppTexts[it.entryId()] = formatPixelSize(it.mpp()) }
    }

    /** Returns an error for each pixel size that could not be stored. */
    List<Problem> listRejectedValues() {
        rejectedValues.collect { entryId, value -> new Problem(value.reason(), true, [entryId], MPP_COLUMN) }
    }

    /**
     * Stores texts by entry ID and column, and saves the project. A blank text removes a label, or restores the
     * file's pixel size.
     */
    void storeValues(Map<String, Map<String, String>> valuesByEntry) {
        project.getImageList().each { ProjectImageEntry<BufferedImage> entry ->
            valuesByEntry[entry.getID()]?.each { String column, String text -> storeText(entry, column, text) }
        }
        saveProject()
    }

    /** Returns the imported values that differ from the table's. */
    List<CellChange> listChanges(Map<String, Map<String, String>> valuesByEntry) {
        project.getImageList().collectMany { ProjectImageEntry<BufferedImage> entry ->
            (valuesByEntry[entry.getID()] ?: [:]).findResults { String column, String text ->
                String oldText = getValue(entry, column).strip()
                String displayedText = column == MPP_COLUMN ? formatPixelSize([text.toDouble()]) : text
                displayedText == oldText ? null : new CellChange(entry.getID(), entry.getImageName(), column, oldText, text)
            }
        }
    }

    /** Returns the changes that copy a cell's value to the empty cells below it. */
    List<CellChange> listFillChanges(ProjectImageEntry<BufferedImage> sourceEntry, String column) {
        String text = getValue(sourceEntry, column)
        project.getImageList().dropWhile { !it.is(sourceEntry) }
                .findAll { text && !getValue(it, column) }
                .findAll { column != MPP_COLUMN || mppTexts.containsKey(it.getID()) } // Else its file may have one.
                .collect { new CellChange(it.getID(), it.getImageName(), column, '', text) }
    }

    /**
     * Stores the result of `listChanges` or `listFillChanges`, or a part of it, and saves the project. It skips
     * the cells that the user has edited since they were listed. `progress` is called for each entry.
     */
    void storeChanges(List<CellChange> changes, Closure progress = Backend.IGNORE_PROGRESS) {
        Map<String, List<CellChange>> changesByEntry = changes.groupBy { it.entryId() }
        List<ProjectImageEntry<BufferedImage>> entries = project.getImageList().findAll { changesByEntry[it.getID()] }
        entries.eachWithIndex { ProjectImageEntry<BufferedImage> entry, int index ->
            progress('Storing', index, entries.size())
            for (CellChange change : changesByEntry[entry.getID()]) {
                if (getValue(entry, change.column()).strip() == change.oldText())
                    storeText(entry, change.column(), change.newText())
            }
        }
        saveProject()
    }

    /** Returns one number, or two if the pixels are not square. */
    static String formatPixelSize(List<Double> mpp) {
        mpp.collect { new BigDecimal(it, new MathContext(4)).stripTrailingZeros().toPlainString() }.unique().join(' × ')
    }

    private void storeText(ProjectImageEntry<BufferedImage> entry, String column, String text) {
        if (column == MPP_COLUMN)
            storePixelSize(entry, text.strip())
        else
            Hosts.current.runOnUiThread { storeLabel(entry, column, text.strip()) }
    }

    private void saveProject() {
        try {
            Hosts.current.runOnUiThread { project.syncChanges() }
        } catch (IOException error) {
            throw new QulymphException("${project.getPath()} cannot be written (${error.message}), so the table is " +
                    'not saved; check that the directory is writable and that its disk has free space.', error)
        }
    }

    /** Returns the existing key that equals `name` regardless of case and padding, or else `name`. */
    private static String findMetadataKey(ProjectImageEntry<BufferedImage> entry, String name) {
        entry.getMetadata().keySet().find { it.toString().trim().equalsIgnoreCase(name) } ?: name
    }

    private static void storeLabel(ProjectImageEntry<BufferedImage> entry, String column, String text) {
        String key = findMetadataKey(entry, column)
        if (text)
            entry.getMetadata().put(key, text)
        else
            entry.getMetadata().remove(key)
    }

    private void storePixelSize(ProjectImageEntry<BufferedImage> entry, String text) {
        Matcher matcher = MPP_PATTERN.matcher(text)
        Double mpp = matcher.matches() ? matcher.group(1).replace(',', '.').toDouble() : null
        if (text && !mpp) {
            rejectPixelSize(entry, text, 'give a plain number such as 0.25')
            return
        }
        ImageServer<BufferedImage> server
        try {
            server = entry.getServerBuilder().build()
        } catch (Exception error) { // Image readers throw arbitrary types.
            rejectPixelSize(entry, text, "QuPath cannot open the image (${error.message})")
            return
        }
        mppTexts[entry.getID()] = formatPixelSize(server.withCloseable { calibrateEntry(entry, server, mpp) })
        rejectedValues.remove(entry.getID())
    }

    private void rejectPixelSize(ProjectImageEntry<BufferedImage> entry, String text, String reason) {
        rejectedValues[entry.getID()] =
                new RejectedValue(text, "The pixel size '$text' of ${entry.getImageName()} is not stored; $reason.")
    }

    /** Sets the pixel size to `mpp`, or to the file's if that is null. Returns the new one, which may be empty. */
    private List<Double> calibrateEntry(ProjectImageEntry<BufferedImage> entry, ImageServer<BufferedImage> server, Double mpp) {
        PixelCalibration original = server.getOriginalMetadata().getPixelCalibration()
        List<Double> size = mpp ? [mpp, mpp] : [original.getPixelWidthMicrons(), original.getPixelHeightMicrons()]
        Closure<ImageServerMetadata> calibrate = { ImageServerMetadata metadata ->
            new ImageServerMetadata.Builder(metadata).pixelSizeMicrons(size[0], size[1]).build()
        }
        server.setMetadata(calibrate(server.getMetadata()))
        Hosts.current.runOnUiThread {
            // QuPath's only public way is saveImageData, which would also save the user's unsaved objects.
            entry.@serverBuilder = server.getBuilder()
            ImageData<BufferedImage> image = findOpenImage(entry)
            if (image != null)
                image.updateServerMetadata(calibrate(image.getServerMetadata()))
        }
        size.findAll { !it.isNaN() }
    }
}

/** A typed value that could not be stored. */
record RejectedValue(String text, String reason) {}

/** A new value for a cell. `oldText` is empty if the cell had none. */
record CellChange(String entryId, String imageName, String column, String oldText, String newText) {}
