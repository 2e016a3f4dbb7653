package qulymph.core

import groovy.transform.CompileStatic
import org.locationtech.jts.geom.Envelope
import org.locationtech.jts.index.strtree.STRtree

/** A spatial index of bounding boxes, queried by packed position. Insert all items before the first query. */
@CompileStatic
class PositionIndex<T> {
    private final STRtree tree = new STRtree()

    /** Returns an index of squares that extend `radiusPx` from each packed position. */
    static PositionIndex<Long> fromPositions(Collection<Long> positions, double radiusPx) {
        PositionIndex<Long> index = new PositionIndex<>()
        for (Long position : positions)
            index.insertSquare(ObjectIds.unpackX(position), ObjectIds.unpackY(position), radiusPx, position)
        index
    }

    /** Adds `item` with a bounding box in pixels. */
    void insertBox(Envelope bounds, T item) { tree.insert(bounds, item) }

    /** Adds `item` with a square that extends `radiusPx` from (x, y). */
    void insertSquare(double x, double y, double radiusPx, T item) {
        tree.insert(new Envelope(x - radiusPx, x + radiusPx, y - radiusPx, y + radiusPx), item)
    }

    /** Returns the items whose box contains the packed `position`. */
    List<T> findItemsAt(long position) {
        double x = ObjectIds.unpackX(position)
        double y = ObjectIds.unpackY(position)
        (List<T>) tree.query(new Envelope(x, x, y, y))
    }

    /** Returns whether any box contains the packed `position`. */
    boolean hasItemAt(long position) { !tree.isEmpty() && !findItemsAt(position).isEmpty() }
}
