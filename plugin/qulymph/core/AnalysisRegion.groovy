package qulymph.core

import groovy.transform.CompileStatic
import org.locationtech.jts.algorithm.locate.IndexedPointInAreaLocator
import org.locationtech.jts.geom.Coordinate
import org.locationtech.jts.geom.Envelope
import org.locationtech.jts.geom.Geometry
import org.locationtech.jts.geom.Location
import org.locationtech.jts.io.WKBReader
import org.locationtech.jts.io.WKBWriter
import qupath.lib.objects.PathObject
import qupath.lib.roi.GeometryTools

/** The part of an image that an operation covers: the full image, or a geometry in full-resolution pixels. */
@CompileStatic
class AnalysisRegion {
    static final AnalysisRegion FULL_IMAGE = new AnalysisRegion([], null)

    /** The annotations or TMA cores that define the region; empty unless it comes from `fromAreas`. */
    final List<PathObject> objects
    /** Null for the full image. */
    final Geometry geometry
    private final Envelope bounds
    private final IndexedPointInAreaLocator locator

    private AnalysisRegion(List<PathObject> objects, Geometry geometry) {
        this.objects = objects
        this.geometry = geometry
        bounds = geometry?.getEnvelopeInternal()
        locator = geometry == null ? null : new IndexedPointInAreaLocator(geometry)
    }

    /** Returns the union of the annotations and TMA cores among `objects` that have an area. */
    static AnalysisRegion fromAreas(Collection<PathObject> objects) {
        List<PathObject> areas = objects.findAll { !it.isDetection() && hasArea(it) }.toList()
        if (!areas)
            throw new QulymphException('No area is selected; draw an annotation around some tissue and select it.')
        Geometry union = GeometryTools.union(areas.collect { it.getROI().getGeometry() })
        new AnalysisRegion(areas, GeometryTools.ensurePolygonal(union))
    }

    /** Returns a region that covers every ROI of `objects`, including detections and points. */
    static AnalysisRegion fromObjects(Collection<PathObject> objects) {
        List<Geometry> geometries = objects.findAll { it.hasROI() }.collect { it.getROI().getGeometry().buffer(0.01d) }
        fromGeometry(GeometryTools.union(geometries))
    }

    /** Returns the region of a polygonal geometry. */
    static AnalysisRegion fromGeometry(Geometry geometry) { new AnalysisRegion([], geometry) }

    /** Parses the output of `getWkbHex`. Null or '' gives the full image. */
    static AnalysisRegion fromWkbHex(String wkbHex) {
        wkbHex ? fromGeometry(new WKBReader().read(WKBReader.hexToBytes(wkbHex))) : FULL_IMAGE
    }

    /** Returns whether `object` has a non-empty area ROI. */
    static boolean hasArea(PathObject object) { object.getROI()?.isArea() && !object.getROI().isEmpty() }

    /** Returns `geometry` as hexadecimal well-known binary. */
    static String formatWkbHex(Geometry geometry) { WKBWriter.toHex(new WKBWriter().write(geometry)) }

    /** Returns `formatWkbHex` of the geometry, or null for the full image. */
    String getWkbHex() { geometry == null ? null : formatWkbHex(geometry) }

    /** Returns the Z index that `objects` share, or null if there are no objects. */
    Integer getPlaneIndex() {
        Set<Integer> zIndices = objects.collect { it.getROI().getZ() }.toSet()
        if (zIndices.size() > 1) {
            throw new QulymphException(
                    'The selected annotations lie on several planes of the Z-stack; select those of one plane.')
        }
        zIndices ? zIndices.first() : null
    }

    /** Returns whether the region is the full image. */
    boolean isFullImage() { geometry == null }

    /** Returns whether a packed position is in the region's interior. */
    boolean containsPosition(long position) {
        if (geometry == null)
            return true
        double x = ObjectIds.unpackX(position)
        double y = ObjectIds.unpackY(position)
        bounds.contains(x, y) && locator.locate(new Coordinate(x, y)) == Location.INTERIOR
    }
}
