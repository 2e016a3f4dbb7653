package qulymph.core

import groovy.transform.CompileStatic
import qupath.lib.images.ImageData

/**
 * Sets of longs that are saved in an image's properties, for state that its objects cannot hold.
 * Positions come from `ObjectIds.packPosition`, and assignments from `ObjectIds.hashAssignment`.
 * Saved projects depend on the property keys.
 */
@CompileStatic
enum ImageProperties {
    /** The positions of imported cells, in one group per import. */
    IMPORTED_POSITIONS('qulymph.placed'),
    /** The positions of cells that the user deleted. */
    DELETED_POSITIONS('qulymph.deleted'),
    /** The classes that qulymph assigned to another tool's detections. */
    EXTERNAL_ASSIGNMENTS('qulymph.typed'),
    /** The imported classes of editable cells, which an ID no longer identifies after reshaping. */
    EDITABLE_ASSIGNMENTS('qulymph.editable'),
    /** The classes that a QuPath classifier or a script assigned. */
    AUTOMATIC_ASSIGNMENTS('qulymph.automatic')

    private final String key

    ImageProperties(String key) { this.key = key }

    /** Returns a mutable copy of the stored set, which is empty if the property is absent. */
    Set<Long> read(ImageData<?> image) {
        List<long[]> groups = readGroups(image)
        long[] storedValues = groups.isEmpty() ? new long[0] : groups.get(0)
        Set<Long> values = new HashSet<>(2 * storedValues.length)
        for (long value : storedValues)
            values.add(value)
        values
    }

    /** Stores `values`, or removes the property if there are none. */
    void write(ImageData<?> image, Set<Long> values) { writeGroups(image, [values as long[]]) }

    /** Returns the stored groups. The arrays are not copies, and must not be modified. */
    List<long[]> readGroups(ImageData<?> image) {
        long[][] groups = (long[][]) image.getProperty(key)
        groups == null ? new ArrayList<long[]>() : new ArrayList<long[]>(Arrays.asList(groups))
    }

    /** Stores the non-empty groups, or removes the property if there are none. */
    void writeGroups(ImageData<?> image, List<long[]> groups) {
        List<long[]> storedGroups = groups.findAll { long[] group -> group.length > 0 }
        if (storedGroups)
            image.setProperty(key, storedGroups.toArray(new long[0][]))
        else
            image.removeProperty(key)
    }
}
