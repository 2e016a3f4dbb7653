package qulymph.core

import groovy.transform.CompileStatic
import groovy.transform.EqualsAndHashCode
import java.util.function.Predicate
import qupath.lib.objects.PathObject
import qupath.lib.objects.PathObjectTools
import qupath.lib.objects.hierarchy.PathObjectHierarchy

/** Accepts the objects that a viewer draws. It rejects only managed ones; QuPath always draws a selected one. */
@CompileStatic
@EqualsAndHashCode
class ObjectFilter implements Predicate<PathObject> {
    /** `Heatmap` draws the tiles' values, so only QuPath's own measurement maps need the objects. */
    boolean showTiles
    boolean showCells = true
    /** If not null, only cells of these classes are accepted, regardless of `showCells`. */
    List<String> cellClassNames
    boolean showCompartments = true
    /** A small follicle's field has the follicle's outline, and would be drawn over it. */
    boolean showFields
    boolean showRegions = true

    @Override
    boolean test(PathObject object) {
        int objectType = ObjectIds.getObjectType(object)
        if (objectType == ObjectIds.USER_CREATED)
            return true
        if (objectType == ObjectIds.CELL)
            return cellClassNames == null ? showCells : cellClassNames.contains(object.getClassification())
        if (objectType == ObjectIds.TILE)
            return showTiles || object.getPathClass() != null
        if (objectType == ObjectIds.COMPARTMENT)
            return showCompartments
        objectType == ObjectIds.FIELD ? showFields : showRegions
    }

    /** Returns the smallest accepted object that contains the pixel (`x`, `y`), or null. */
    PathObject findObjectAt(PathObjectHierarchy hierarchy, double x, double y, int zIndex) {
        PathObjectTools.getObjectsForLocation(hierarchy, x, y, zIndex, 0, 0d)
                .findAll { test(it) }.min { it.getROI().getArea() }
    }
}
