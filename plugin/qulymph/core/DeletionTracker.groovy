package qulymph.core

import groovy.transform.CompileStatic
import java.util.stream.LongStream
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject

/** Finds the managed cells that the user deleted, by comparing an image with its imported positions. */
@CompileStatic
class DeletionTracker {
    /** An import that loses this fraction and this number of its cells was undone or cleared, not corrected. */
    private static final double CLEARED_FRACTION = 0.9
    private static final double MIN_CLEARED_COUNT = 10

    /** The packed positions of the deleted cells that are not yet in the correction store. */
    final Set<Long> deletedPositions
    /** Whether the cells of any import were undone or cleared. */
    final boolean hasClearedImport
    private final List<long[]> positionsByImport
    private final ImageData<?> image

    private DeletionTracker(ImageData<?> image, List<long[]> positionsByImport, Set<Long> deletedPositions,
                            boolean hasClearedImport) {
        this.image = image
        this.positionsByImport = positionsByImport
        this.deletedPositions = deletedPositions
        this.hasClearedImport = hasClearedImport
    }

    /** Returns the current deletions of `image`. */
    static DeletionTracker read(ImageData<?> image) {
        Set<Long> deletedPositions = ImageProperties.DELETED_POSITIONS.read(image)
        long[] currentPositions = findCellPositions(image)
        List<long[]> positionsByImport = ImageProperties.IMPORTED_POSITIONS.readGroups(image)
                .collect { long[] group -> Arrays.stream(group).sorted().toArray() }
        boolean hasClearedImport = false
        for (long[] importedPositions : positionsByImport) {
            long[] missingPositions = filterPositions(importedPositions, currentPositions, false)
            if (missingPositions.length < Math.max(CLEARED_FRACTION * importedPositions.length, MIN_CLEARED_COUNT))
                deletedPositions.addAll(missingPositions.toList())
            else
                hasClearedImport = true
        }
        new DeletionTracker(image, positionsByImport, deletedPositions, hasClearedImport)
    }

    /** Stops tracking the deletions at `positions`, once the correction store holds them. */
    static void clearDeletions(ImageData<?> image, Set<Long> positions) {
        DeletionTracker tracker = read(image)
        tracker.deletedPositions.removeAll(positions)
        tracker.write(false)
    }

    /** Stops tracking the deletions in `region`, so that the next import restores those cells. */
    static void clearDeletionsIn(ImageData<?> image, AnalysisRegion region) {
        clearDeletions(image, read(image).deletedPositions.findAll { region.containsPosition(it) })
    }

    /**
     * Stores the deletions and the current cells. Call after adding or removing managed cells.
     * New cells are recorded as a new import or, with `extendLastImport`, as part of the latest.
     */
    void write(boolean extendLastImport) {
        long[] newPositions = findCellPositions(image)
        List<long[]> groups = []
        for (long[] importedPositions : positionsByImport) {
            long[] keptPositions = filterPositions(importedPositions, newPositions, true)
            newPositions = filterPositions(newPositions, keptPositions, false)
            groups.add(keptPositions)
        }
        if (extendLastImport && !groups.isEmpty())
            newPositions = LongStream.concat(Arrays.stream(groups.removeLast()), Arrays.stream(newPositions)).toArray()
        groups.add(newPositions)
        ImageProperties.IMPORTED_POSITIONS.writeGroups(image, groups)
        ImageProperties.DELETED_POSITIONS.write(image, deletedPositions)
    }

    /** Returns the positions sorted, since a set of boxed values is several times as slow for a slide's cells. */
    private static long[] findCellPositions(ImageData<?> image) {
        List<PathObject> cells = CellLabels.findCells(image)
        long[] positions = new long[cells.size()]
        for (int i = 0; i < positions.length; i++)
            positions[i] = ObjectIds.getPosition(cells.get(i))
        Arrays.sort(positions)
        positions
    }

    /** Returns the `positions` whose membership in `otherPositions` equals `isMember`. All three are sorted. */
    private static long[] filterPositions(long[] positions, long[] otherPositions, boolean isMember) {
        long[] selectedPositions = new long[positions.length]
        int count = 0
        int otherIndex = 0
        for (int i = 0; i < positions.length; i++) {
            while (otherIndex < otherPositions.length && otherPositions[otherIndex] < positions[i])
                otherIndex++
            boolean isFound = otherIndex < otherPositions.length && otherPositions[otherIndex] == positions[i]
            if (isFound ? isMember : !isMember) {
                selectedPositions[count] = positions[i]
                count++
            }
        }
        Arrays.copyOf(selectedPositions, count)
    }
}
