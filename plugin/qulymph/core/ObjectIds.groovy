package qulymph.core

import groovy.transform.CompileStatic
import qupath.lib.geom.Point2
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass

/**
 * Encodes in an object's UUID whether qulymph created it (a managed object) and whether it was edited.
 *
 * A UUID survives reclassification, reshaping and saving, and costs no extra memory. Its layout is:
 *
 *   high 64 bits: signature (24), object type (8), fingerprint of the imported state (32)
 *   low 64 bits:  packed position at import
 *
 * Saved projects depend on this layout and on the fingerprint, so neither may change.
 */
@CompileStatic
class ObjectIds {
    // Object types. QuPath paints in order of ID, so tiles are painted below cells.
    static final int USER_CREATED = 0
    static final int TILE = 1
    static final int CELL = 2
    static final int REGION = 3
    static final int EXCLUDED = 4
    static final int COMPARTMENT = 5
    static final int FIELD = 6

    private static final long SIGNATURE = 0x71756cL
    private static final long LOW_32_BITS = 0xffffffffL
    /** Bits 12 to 15 hold the UUID version: 4 in a random ID, and 8 in a managed one. */
    private static final long VERSION_MASK = 0xf000L
    private static final long MANAGED_VERSION = 0x8000L

    /** Packs full-resolution pixel coordinates into one long, as two float32 values. */
    static long packPosition(double x, double y) {
        ((long) Float.floatToIntBits((float) x) << 32) | (Float.floatToIntBits((float) y) & LOW_32_BITS)
    }

    /** Returns the x coordinate of a packed position, in pixels. */
    static double unpackX(long position) { Float.intBitsToFloat((int) (position >> 32)) }

    /** Returns the y coordinate of a packed position, in pixels. */
    static double unpackY(long position) { Float.intBitsToFloat((int) position) }

    /** Returns the packed position at which a managed cell was imported. */
    static long getPosition(PathObject cell) { getKey(cell) }

    /** Returns the low 64 bits of any object's ID, which are independent of its class and ROI. */
    static long getKey(PathObject object) { object.getID().leastSignificantBits }

    /** Returns the object type of a managed object, and USER_CREATED for any other. */
    static int getObjectType(PathObject object) {
        long highBits = object.getID().mostSignificantBits
        boolean isManaged = highBits >>> 40 == SIGNATURE && (highBits & VERSION_MASK) == MANAGED_VERSION
        isManaged ? (int) (highBits >>> 32 & 0xffL) : USER_CREATED
    }

    /** Returns whether `object` is a cell that qulymph imported, as a detection or an annotation. */
    static boolean isManagedCell(PathObject object) { getObjectType(object) == CELL }

    /** Returns whether `object` is a compartment annotation that qulymph imported. */
    static boolean isCompartment(PathObject object) { getObjectType(object) == COMPARTMENT }

    /** Returns whether the user or another tool created `object`. */
    static boolean isUserCreated(PathObject object) { getObjectType(object) == USER_CREATED }

    /** Makes `object` a managed object, with its current state as the unedited one. */
    static void assignId(PathObject object, int objectType, long key) {
        long fingerprint = computeTypeFingerprint(object, objectType)
        object.setID(new UUID(SIGNATURE << 40 | (long) objectType << 32 | fingerprint, key))
    }

    /** Returns the fingerprint of only the class and ROI of `object`. */
    static long computeAssignmentFingerprint(PathObject object) {
        computeFingerprint(object, object.getPathClass(), null, null, false, packVertices(object))
    }

    /**
     * Returns whether `cell` was imported with `pathClass` and the sorted, packed `vertices`, by default those of
     * its current ROI. Other edits are ignored.
     */
    static boolean wasImportedAs(PathObject cell, PathClass pathClass, long[] vertices = packVertices(cell)) {
        getStoredFingerprint(cell) == computeFingerprint(cell, pathClass, null, null, false, vertices)
    }

    /**
     * Records the current class and ROI of `cell` as the imported ones. Other edits still count as edits.
     * `vertices` are the ROI's, sorted and packed.
     */
    static void acceptClass(PathObject cell, long[] vertices = packVertices(cell)) {
        long fingerprint = computeFingerprint(cell, cell.getPathClass(), null, null, false, vertices)
        cell.setID(new UUID(cell.getID().mostSignificantBits & ~LOW_32_BITS | fingerprint, getKey(cell)))
    }

    /**
     * Returns whether a managed object has a changed class, name, colour, lock or ROI, has metadata,
     * or has a descendant that is user-created or edited.
     */
    static boolean isEdited(PathObject object) {
        if (getStoredFingerprint(object) != computeTypeFingerprint(object, getObjectType(object)) ||
                object.hasMetadata())
            return true
        for (PathObject child : object.getChildObjects()) {
            if (isUserCreated(child) || isEdited(child))
                return true
        }
        false
    }

    /** Returns a hash of an object's key and a class, as `ImageProperties` stores class assignments. */
    static long hashAssignment(PathObject object, PathClass pathClass) {
        hashAssignment(getKey(object), pathClass)
    }

    /** Returns the same hash for a key from `getKey`. */
    static long hashAssignment(long key, PathClass pathClass) {
        mixBits(key) + Objects.hashCode(pathClass?.toString())
    }

    /** Returns the assignment hash of `object` and its current class. */
    static long hashCurrentAssignment(PathObject object) { hashAssignment(object, object.getPathClass()) }

    private static long mixBits(long value) {
        long mixed = (value ^ value >>> 31) * -7046029254386353131L
        mixed ^ mixed >>> 29
    }

    private static long getStoredFingerprint(PathObject object) { object.getID().mostSignificantBits & LOW_32_BITS }

    /** `Compartments` tracks a compartment's name and colour, which are no part of a correction. */
    private static long computeTypeFingerprint(PathObject object, int objectType) {
        if (objectType == COMPARTMENT)
            return computeAssignmentFingerprint(object)
        computeFingerprint(object, object.getPathClass(), object.getName(), object.getColor(), object.isLocked(),
                packVertices(object))
    }

    /** Saving may reorder a polygon's vertices or repeat the first, so only the set of vertices is hashed. */
    private static long[] packVertices(PathObject object) {
        List<Point2> points = object.getROI().getAllPoints()
        long[] vertices = new long[points.size()]
        for (int i = 0; i < vertices.length; i++)
            vertices[i] = packPosition(points.get(i).getX(), points.get(i).getY())
        Arrays.sort(vertices)
        vertices
    }

    private static long computeFingerprint(
            PathObject object, PathClass pathClass, String name, Integer colour, boolean isLocked, long[] vertices) {
        long hash = mixBits(Objects.hashCode(pathClass?.toString()))
        hash = mixBits(hash + Objects.hashCode(name))
        hash = mixBits(hash + Objects.hashCode(colour))
        hash = mixBits(hash + (isLocked ? 2 : 0) + (object.isAnnotation() ? 1 : 0))
        for (int i = 0; i < vertices.length; i++) {
            if (i == 0 || vertices[i] != vertices[i - 1])
                hash = mixBits(hash + vertices[i])
        }
        hash & LOW_32_BITS & ~VERSION_MASK | MANAGED_VERSION
    }
}
