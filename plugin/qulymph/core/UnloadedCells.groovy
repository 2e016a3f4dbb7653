package qulymph.core

import groovy.transform.CompileStatic
import qupath.lib.geom.Point2
import qupath.lib.images.ImageData
import qupath.lib.objects.classes.PathClass

/**
 * The cells of an image that exceed `getMaxCellCount` and so have no QuPath object.
 * Each takes 9 bytes, for its position and class, and is included in all counts.
 */
@CompileStatic
class UnloadedCells {
    /** A reanalysis holds the old cells, the new cells and a verification copy, besides the viewer's tiles. */
    private static final long HEAP_BYTES_PER_CELL = 16_000
    private static final String POSITIONS_PROPERTY = 'qulymph.hidden'
    private static final String CLASS_INDICES_PROPERTY = 'qulymph.hidden.kinds'
    private static final String CLASS_NAMES_PROPERTY = 'qulymph.hidden.names'

    private long[] positions = new long[0]
    private byte[] classIndices = new byte[0]
    private int count
    private final List<PathClass> pathClasses = []

    /** Returns the limit on cell objects per image: QULYMPH_MOST_CELLS, or maximum heap / HEAP_BYTES_PER_CELL. */
    static int getMaxCellCount() {
        String configuredLimit = System.getenv('QULYMPH_MOST_CELLS')
        if (configuredLimit ==~ /\d{1,9}/)
            return configuredLimit as int
        (int) Runtime.getRuntime().maxMemory().intdiv(HEAP_BYTES_PER_CELL)
    }

    /** Returns the unloaded cells that are stored in the properties of `image`. */
    static UnloadedCells read(ImageData<?> image) {
        UnloadedCells cells = new UnloadedCells()
        if (image.getProperty(POSITIONS_PROPERTY) != null) {
            cells.positions = (long[]) image.getProperty(POSITIONS_PROPERTY)
            cells.classIndices = (byte[]) image.getProperty(CLASS_INDICES_PROPERTY)
            cells.count = cells.positions.length
            for (String name : (String[]) image.getProperty(CLASS_NAMES_PROPERTY))
                cells.pathClasses.add(PathClass.fromString(name))
        }
        cells
    }

    /** Replaces the unloaded cells in the properties of `image` with these. */
    void write(ImageData<?> image) {
        [POSITIONS_PROPERTY, CLASS_INDICES_PROPERTY, CLASS_NAMES_PROPERTY].each { image.removeProperty(it) }
        if (count > 0) {
            image.setProperty(CLASS_NAMES_PROPERTY, pathClasses*.toString() as String[])
            image.setProperty(CLASS_INDICES_PROPERTY, Arrays.copyOf(classIndices, count))
            image.setProperty(POSITIONS_PROPERTY, Arrays.copyOf(positions, count))
        }
    }

    /** Returns the number of cells. */
    int getCount() { count }

    /** Returns the packed position of cell `index`. */
    long getPosition(int index) { positions[index] }

    /** Returns the class of cell `index`. */
    PathClass getPathClass(int index) { pathClasses.get(classIndices[index] & 0xff) }

    /** Returns the distinct classes of the cells. */
    List<PathClass> getPathClasses() { pathClasses }

    /** Appends a cell at a packed position. */
    void addCell(long position, PathClass pathClass) {
        if (count == positions.length) {
            positions = Arrays.copyOf(positions, 2 * count + 16)
            classIndices = Arrays.copyOf(classIndices, positions.length)
        }
        if (!pathClasses.contains(pathClass))
            pathClasses.add(pathClass)
        classIndices[count] = (byte) pathClasses.indexOf(pathClass)
        positions[count] = position
        count++
    }

    /** Returns whether every point is within one pixel of a cell's centre. */
    boolean hasCellAtEveryPoint(List<Point2> points) {
        PositionIndex<Point2> pointIndex = new PositionIndex<>()
        for (Point2 point : points)
            pointIndex.insertSquare(point.x, point.y, 1d, point)
        Set<Point2> matchedPoints = new HashSet<>()
        for (int i = 0; i < count; i++)
            matchedPoints.addAll(pointIndex.findItemsAt(positions[i]))
        matchedPoints.containsAll(points)
    }

    /** Returns whether `region` contains any cell's centre. */
    boolean hasCellIn(AnalysisRegion region) {
        for (int i = 0; i < count; i++) {
            if (region.containsPosition(positions[i]))
                return true
        }
        false
    }
}
