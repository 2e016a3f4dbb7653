package qulymph.core

import groovy.transform.CompileStatic
import org.locationtech.jts.geom.Geometry
import org.locationtech.jts.geom.Polygon
import qupath.lib.geom.Point2
import qupath.lib.objects.PathCellObject
import qupath.lib.objects.PathObject
import qupath.lib.objects.hierarchy.PathObjectHierarchy
import qupath.lib.regions.ImageRegion
import qupath.lib.roi.PolygonROI
import qupath.lib.roi.interfaces.ROI

/** Extracts a nucleus's ROI, centroid and boundary from a QuPath object, in full-resolution pixels. */
@CompileStatic
class NucleusGeometry {
    private static final double MIN_COVERED_FRACTION = 0.5
    /** An annotation whose area exceeds this multiple of a nucleus's is no outline of that nucleus. */
    private static final double MAX_AREA_RATIO = 2

    /** Returns whether one cell, or one annotation of a similar size, covers most of `roi`. */
    static boolean isAlreadyOutlined(PathObjectHierarchy hierarchy, ROI roi) {
        hierarchy.getAllObjectsForRegion(ImageRegion.createInstance(roi), null).any { PathObject object ->
            ROI otherRoi = getNucleusRoi(object)
            boolean isNucleus = ObjectIds.isManagedCell(object) || otherRoi.getArea() <= MAX_AREA_RATIO * roi.getArea()
            isNucleus && otherRoi.isArea() &&
                    otherRoi.getGeometry().intersection(roi.getGeometry()).getArea() >= MIN_COVERED_FRACTION * roi.getArea()
        }
    }

    /** Returns the nucleus ROI of a QuPath cell object that has one, and otherwise the object's ROI. */
    static ROI getNucleusRoi(PathObject object) {
        ROI nucleusRoi = object.isCell() ? ((PathCellObject) object).getNucleusROI() : null
        nucleusRoi ?: object.getROI()
    }

    /** Returns the current centroid of the object's nucleus as a packed position. */
    static long packCentroid(PathObject object) {
        ROI roi = getNucleusRoi(object)
        ObjectIds.packPosition(roi.getCentroidX(), roi.getCentroidY())
    }

    /** Returns the exterior boundary of the largest polygon in `roi`, without a closing vertex. */
    static List<Point2> getExteriorVertices(ROI roi) {
        if (roi instanceof PolygonROI)
            return roi.getAllPoints()
        Geometry geometry = roi.getGeometry()
        List<Geometry> components = (0..<geometry.getNumGeometries()).collect { geometry.getGeometryN(it) }
        Polygon largestPolygon = (Polygon) components.max { it.getArea() }
        largestPolygon.getExteriorRing().getCoordinates().toList().tail().collect { new Point2(it.x, it.y) }
    }
}
