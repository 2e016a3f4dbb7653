package qulymph.core

import groovy.transform.CompileStatic
import java.nio.file.Path
import qupath.lib.geom.Point2
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass

/** Nuclei that another tool detected. qulymph changes only their class, and only if nothing else set it. */
@CompileStatic
class ExternalDetections {
    /** Returns whether `object` is a detection, other than a tile, that qulymph did not create. */
    static boolean isExternalDetection(PathObject object) {
        ObjectIds.isUserCreated(object) && object.isDetection() && !object.isTile()
    }

    /** Writes the nuclei to `file` in the format of `CellColumns`. `imageName` is used in error messages. */
    static void exportNuclei(ImageData<?> image, Path file, String imageName) {
        Map<Long, PathObject> nuclei = findNuclei(image)
        if (!nuclei) {
            throw new QulymphException(
                    "$imageName has no detections from another tool; detect nuclei first, or let qulymph find them.")
        }
        if (nuclei.values().collect { it.getROI().getZ() }.toSet().size() > 1) {
            throw new QulymphException("$imageName has detections on several planes, which would count each " +
                    'nucleus more than once; keep those of one plane.')
        }
        List<List<Point2>> polygons = nuclei.values().collect {
            NucleusGeometry.getExteriorVertices(NucleusGeometry.getNucleusRoi(it))
        }
        CellColumns.writePolygons(file, nuclei.keySet().toList(), polygons)
    }

    /**
     * Copies the class of each of `classifiedCells` to the nucleus at its position. Returns the
     * number of nuclei that were skipped because the user or another tool had classified them.
     */
    static int assignClasses(ImageData<?> image, List<CellRecord> classifiedCells) {
        Map<Long, PathObject> nuclei = findNuclei(image)
        Set<Long> assignments = ImageProperties.EXTERNAL_ASSIGNMENTS.read(image)
        int skippedCount = 0
        for (CellRecord cell : classifiedCells) {
            PathObject nucleus = nuclei.get(cell.position)
            if (nucleus == null)
                continue
            if (nucleus.getPathClass() == null || assignments.remove(ObjectIds.hashCurrentAssignment(nucleus))) {
                nucleus.setPathClass(cell.pathClass)
                assignments.add(ObjectIds.hashCurrentAssignment(nucleus))
            } else {
                skippedCount++
            }
        }
        ImageProperties.EXTERNAL_ASSIGNMENTS.write(image, assignments)
        skippedCount
    }

    /** Removes the classes that `assignClasses` set, except where they have been changed since. */
    static void clearClasses(ImageData<?> image) {
        Set<Long> assignments = ImageProperties.EXTERNAL_ASSIGNMENTS.read(image)
        for (PathObject detection : image.getHierarchy().getDetectionObjects()) {
            if (assignments.contains(ObjectIds.hashCurrentAssignment(detection)))
                detection.setPathClass((PathClass) null)
        }
        ImageProperties.EXTERNAL_ASSIGNMENTS.write(image, new HashSet<Long>())
    }

    /** Returns all external detections if `assignClasses` has classified any, and otherwise none. */
    static List<PathObject> findAnalysedDetections(ImageData<?> image) {
        if (ImageProperties.EXTERNAL_ASSIGNMENTS.read(image).isEmpty())
            return new ArrayList<PathObject>()
        image.getHierarchy().getDetectionObjects().findAll { isExternalDetection(it) }.toList()
    }

    /** Returns the nuclei whose class was changed after `assignClasses` set it. */
    static List<PathObject> findReclassifiedNuclei(ImageData<?> image) {
        Set<Long> assignments = ImageProperties.EXTERNAL_ASSIGNMENTS.read(image)
        if (assignments.isEmpty())
            return new ArrayList<PathObject>()
        Set<PathClass> assignedClasses = new HashSet<>()
        List<PathObject> candidates = []
        for (PathObject nucleus : findNuclei(image).values()) {
            if (assignments.contains(ObjectIds.hashCurrentAssignment(nucleus)))
                assignedClasses.add(nucleus.getPathClass())
            else
                candidates.add(nucleus)
        }
        candidates.findAll { PathObject nucleus ->
            assignedClasses.any { assignments.contains(ObjectIds.hashAssignment(nucleus, it)) }
        }
    }

    /** Returns the nuclei by packed centroid. They are sorted, so that the exported file is deterministic. */
    private static Map<Long, PathObject> findNuclei(ImageData<?> image) {
        Map<Long, PathObject> nuclei = new TreeMap<>()
        for (PathObject object : image.getHierarchy().getDetectionObjects()) {
            boolean isSubcellular = object.getParent()?.isCell()
            if (isExternalDetection(object) && !isSubcellular && NucleusGeometry.getNucleusRoi(object).getArea() >= 1)
                nuclei.put(NucleusGeometry.packCentroid(object), object)
        }
        nuclei
    }
}
