package qulymph.core

import groovy.transform.CompileStatic
import qupath.lib.geom.Point2
import qupath.lib.measurements.MeasurementList
import qupath.lib.measurements.MeasurementListFactory
import qupath.lib.objects.PathObject
import qupath.lib.objects.PathObjects
import qupath.lib.objects.classes.PathClass
import qupath.lib.regions.ImagePlane
import qupath.lib.roi.ROIs
import qupath.lib.roi.interfaces.ROI

/**
 * One cell of a results file. It becomes an object only if the image lacks it, since after
 * a retraining nearly every cell keeps its outline, and replacing the objects takes seconds.
 */
@CompileStatic
class CellRecord {
    /** The packed centre. */
    final long position
    final PathClass pathClass
    private final CellBlock block
    private final int row

    CellRecord(long position, PathClass pathClass, CellBlock block, int row) {
        this.position = position
        this.pathClass = pathClass
        this.block = block
        this.row = row
    }

    /** Returns a new managed detection, or an annotation if the block is editable. */
    PathObject createObject() {
        PathObject cell = block.isEditable
                ? PathObjects.createAnnotationObject(createPolygon(), pathClass, createMeasurements())
                : PathObjects.createDetectionObject(createPolygon(), pathClass, createMeasurements())
        ObjectIds.assignId(cell, ObjectIds.CELL, position)
        cell
    }

    /**
     * Gives the unedited managed `cell` this record's class if it has the same outline and object type,
     * and returns whether it did. An annotation must already have the class, as `ResultImporter` logs that.
     */
    boolean applyTo(PathObject cell) {
        boolean hasSameClass = pathClass.is(cell.getPathClass())
        if (cell.isAnnotation() != block.isEditable || block.isEditable && !hasSameClass)
            return false
        int startIndex = block.vertexOffsets[row]
        long[] vertices = new long[block.vertexOffsets[row + 1] - startIndex]
        for (int i = 0; i < vertices.length; i++)
            vertices[i] = CellColumns.packPoint(block.vertices, startIndex + i)
        Arrays.sort(vertices)
        if (!ObjectIds.wasImportedAs(cell, cell.getPathClass(), vertices))
            return false
        if (!hasSameClass) {
            cell.setPathClass(pathClass)
            ObjectIds.acceptClass(cell, vertices)
        }
        true
    }

    private MeasurementList createMeasurements() {
        int columnCount = block.measurementNames.size()
        MeasurementList measurements = MeasurementListFactory.createMeasurementList(
                columnCount, MeasurementList.MeasurementListType.FLOAT)
        for (int column = 0; column < columnCount; column++)
            measurements.put(block.measurementNames.get(column), (double) block.values[row * columnCount + column])
        measurements.close()
        measurements
    }

    private ROI createPolygon() {
        List<Point2> points = new ArrayList<>(block.vertexOffsets[row + 1] - block.vertexOffsets[row])
        for (int i = block.vertexOffsets[row]; i < block.vertexOffsets[row + 1]; i++)
            points.add(new Point2(block.vertices[2 * i], block.vertices[2 * i + 1]))
        ROIs.createPolygonROI(points, ImagePlane.getDefaultPlane())
    }
}

/** The columns that the records of one tile share. `vertices` alternates x and y; `values` has one row per cell. */
@CompileStatic
class CellBlock {
    int[] vertexOffsets
    float[] values
    float[] vertices
    List<String> measurementNames
    boolean isEditable
}
