package qulymph.core

import groovy.transform.CompileStatic
import java.nio.ByteBuffer
import java.nio.file.Files
import java.nio.file.Path
import qupath.lib.geom.Point2
import qupath.lib.objects.classes.PathClass

/** Reads and writes cells in the binary columnar format that storage/transfer.py defines. */
@CompileStatic
class CellColumns {
    /**
     * Returns the cells in `file` as records of detections, or of annotations if `isEditable`.
     * The cells of blocks without vertices are appended to `unloadedCells` instead.
     */
    static List<CellRecord> readCells(Path file, List<PathClass> cellTypes, List<String> measurementNames,
                                      boolean isEditable, UnloadedCells unloadedCells) {
        List<CellRecord> cells = new ArrayList<>()
        try (DataInputStream input = new DataInputStream(new BufferedInputStream(Files.newInputStream(file)))) {
            while (input.available() > 0) {
                int cellCount = input.readInt()
                int vertexCount = input.readInt()
                int measurementCount = input.readInt()
                float[] centres = readFloats(input, 2 * cellCount)
                int[] typeIndices = readIntegers(input, cellCount)
                if (vertexCount == 0) {
                    for (int i = 0; i < cellCount; i++)
                        unloadedCells.addCell(packPoint(centres, i), cellTypes.get(typeIndices[i]))
                    continue
                }
                CellBlock block = new CellBlock(measurementNames: measurementNames, isEditable: isEditable)
                block.vertexOffsets = readIntegers(input, cellCount + 1)
                block.values = readFloats(input, cellCount * measurementCount)
                block.vertices = readFloats(input, 2 * vertexCount)
                for (int i = 0; i < cellCount; i++)
                    cells.add(new CellRecord(packPoint(centres, i), cellTypes.get(typeIndices[i]), block, i))
            }
        }
        cells
    }

    /** Writes one block with packed centre `positions` and `polygons`, type index 0 and no measurements. */
    static void writePolygons(Path file, List<Long> positions, List<List<Point2>> polygons) {
        int vertexCount = 0
        for (List<Point2> polygon : polygons)
            vertexCount += polygon.size()
        ByteBuffer buffer = ByteBuffer.allocate(16 + 16 * polygons.size() + 8 * vertexCount)
        buffer.putInt(polygons.size()).putInt(vertexCount).putInt(0)
        for (long position : positions)
            buffer.putLong(position)
        buffer.put(new byte[4 * polygons.size()]) // The type indices.
        int vertexOffset = 0
        buffer.putInt(vertexOffset)
        for (List<Point2> polygon : polygons) {
            vertexOffset += polygon.size()
            buffer.putInt(vertexOffset)
        }
        for (List<Point2> polygon : polygons) {
            for (Point2 vertex : polygon)
                buffer.putLong(ObjectIds.packPosition(vertex.getX(), vertex.getY()))
        }
        Files.createDirectories(file.parent)
        Files.write(file, buffer.array())
    }

    /** Returns point `index` of `coordinates`, which alternates x and y, as a packed position. */
    static long packPoint(float[] coordinates, int index) {
        ObjectIds.packPosition(coordinates[2 * index], coordinates[2 * index + 1])
    }

    private static float[] readFloats(DataInputStream input, int count) {
        float[] values = new float[count]
        ByteBuffer.wrap(input.readNBytes(4 * count)).asFloatBuffer().get(values)
        values
    }

    private static int[] readIntegers(DataInputStream input, int count) {
        int[] values = new int[count]
        ByteBuffer.wrap(input.readNBytes(4 * count)).asIntBuffer().get(values)
        values
    }
}
