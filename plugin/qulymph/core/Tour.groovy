package qulymph.core

import java.awt.geom.Rectangle2D
import qupath.lib.common.GeneralTools
import qupath.lib.objects.PathObject
import qupath.lib.roi.interfaces.ROI

/** The sequences of results that the viewer can step through, each in the report's order. */
enum Tour {
    REGIONS('Regions', 'No area stands out from the rest of this image.'),
    FOLLICLES('Follicles', 'No follicle was found.'),
    FIELDS('Fields', 'This image has no whole follicle, so no field was counted.'),
    GALLERY('Large cells', 'No large or unusual cell was found.')

    /** The size of the view relative to the annotation, or the nucleus, that it shows. */
    private static final double AREA_VIEW_SCALE = 1.4d
    private static final double CELL_VIEW_SCALE = 6d
    private static final String AREA_MEASUREMENT = 'Area µm^2'
    /** Sorts a renamed annotation after the numbered ones. */
    private static final int UNKNOWN_NUMBER = 1_000_000

    final String title
    final String emptyMessage

    Tour(String title, String emptyMessage) {
        this.title = title
        this.emptyMessage = emptyMessage
    }

    /** Returns the items in the image of `files`. */
    List<TourItem> listItems(ResultFiles files) {
        return switch (this) {
            case REGIONS -> findAnnotations(files, ObjectIds.REGION).collect { createRegionItem(it, files.summary) }
            case FOLLICLES -> findAnnotations(files, ObjectIds.COMPARTMENT).collect { createFollicleItem(it, files.summary) }
            case FIELDS -> findAnnotations(files, ObjectIds.FIELD).collect { createFieldItem(it, files.countedTypes) }
            case GALLERY -> listGalleryCells(files)
        }
    }

    /** Among compartments, only follicles have both a name and measurements. */
    private static List<PathObject> findAnnotations(ResultFiles files, int objectType) {
        files.image.getHierarchy().getAnnotationObjects()
                .findAll { ObjectIds.getObjectType(it) == objectType }
                .findAll { !ObjectIds.isCompartment(it) || it.getName() && it.getMeasurements() }
                .toSorted { PathObject a, PathObject b -> parseNumber(a) <=> parseNumber(b) ?: a.getID() <=> b.getID() }
    }

    private static List<TourItem> listGalleryCells(ResultFiles files) {
        List<Map> gallery = files.summary.gallery ?: []
        PathObject[] cells = CellLabels.findCellsAt(files.image, gallery.collect { [it.x, it.y] })
        gallery.withIndex().collect { Map entry, int index ->
            double viewSize = CELL_VIEW_SCALE * entry.diameter_px
            String title = "${index + 1}. $entry.type, ${Math.round(entry.area_um2 as double)} µm²"
            new TourItem(title, createBounds(entry.x, entry.y, viewSize, viewSize), cells[index], entry.sentence as String, [])
        }
    }

    /** An edited region gets no figures, since it may come from an earlier analysis than `summary`. */
    private static TourItem createRegionItem(PathObject region, Map summary) {
        int number = parseNumber(region)
        Map record = ObjectIds.isEdited(region) ? null : summary.regions?.getAt(number - 1)
        if (record == null)
            return createItem(region.getDisplayedName(), region, 'You have edited this region, so its figures may not hold.', [])
        List<List<String>> rows = (record.shares ?: [:]).collect { String typeName, Map shares ->
            [typeName, *['region', 'slide', 'training'].collect { formatShare(shares[it]) }]
        }
        List<List<String>> table = rows ? [['Cell type', 'Here', 'Slide', 'Training'], *rows] : []
        createItem("$number. ${record['class']}${record.weak ? ' (weak)' : ''}", region, record.sentence, table)
    }

    /** The follicles of a full image outlast the summary of a selection, so they are matched by area. */
    private static TourItem createFollicleItem(PathObject follicle, Map summary) {
        double area = follicle.getMeasurementList().get(AREA_MEASUREMENT)
        Map record = summary.follicles?.find { Math.abs((it.measurements[AREA_MEASUREMENT] ?: 0d) - area) < 1 }
        String title = "${follicle.getName()}: ${follicle.getPathClass()}"
        createItem(title, follicle, record?.sentence ?: title, listMeasurements(follicle))
    }

    private static TourItem createFieldItem(PathObject field, List<String> countedTypes) {
        String description = countedTypes ? "Only the counted cells are outlined: ${countedTypes.join(', ')}." : ''
        createItem(field.getDisplayedName(), field, description, listMeasurements(field))
    }

    private static TourItem createItem(String title, PathObject annotation, String description, List<List<String>> table) {
        ROI roi = annotation.getROI()
        Rectangle2D viewBounds = createBounds(roi.boundsX + roi.boundsWidth / 2, roi.boundsY + roi.boundsHeight / 2,
                AREA_VIEW_SCALE * roi.boundsWidth, AREA_VIEW_SCALE * roi.boundsHeight)
        new TourItem(title, viewBounds, annotation, description, table)
    }

    private static List<List<String>> listMeasurements(PathObject annotation) {
        annotation.getMeasurements().collect { String name, Number value ->
            int decimalCount = Math.abs(value.doubleValue()) < 10 ? 3 : 0
            [name.replace('^2', '²'), GeneralTools.formatNumber(value.doubleValue(), decimalCount)]
        }
    }

    private static String formatShare(Number share) { share == null ? '–' : "${Math.round(100 * share.doubleValue())}%" }

    /** Returns the 1-based number in a name such as "2. Large" or "Follicle 2". */
    private static int parseNumber(PathObject annotation) {
        String digits = annotation.getName()?.find(/\d{1,5}/)
        digits ? digits as int : UNKNOWN_NUMBER
    }

    private static Rectangle2D createBounds(double centreX, double centreY, double width, double height) {
        new Rectangle2D.Double(centreX - width / 2, centreY - height / 2, width, height)
    }
}

/** `viewBounds` is in full-resolution pixels. `object` is null for a cell that is not loaded. `table` has rows of text. */
record TourItem(String title, Rectangle2D viewBounds, PathObject object, String description, List<List<String>> table) {
    /** A list view shows this text. */
    @Override
    String toString() { title }
}
