package qulymph.core

import groovy.transform.CompileStatic
import qupath.lib.images.ImageData
import qupath.lib.io.GsonTools
import qupath.lib.objects.PathObject
import qupath.lib.objects.TMACoreObject
import qupath.lib.objects.classes.PathClass
import qupath.lib.objects.classes.PathClassTools
import qupath.lib.objects.hierarchy.TMAGrid

/** Serialises an image's TMA cores and user-created area annotations for the backend. */
@CompileStatic
class UserAnnotations {
    /** In square pixels. A smaller annotation covers only one or two nuclei. */
    private static final double MIN_AREA_PX = 2500

    /** Returns one record per area, with `area` (hexadecimal WKB in pixels), `kind`, `name`, `core` and `case`. */
    static List<Map> describeImage(ImageData<?> image) {
        List<Map> records = []
        TMAGrid grid = image.getHierarchy().getTMAGrid()
        for (TMACoreObject core : grid?.getTMACoreList() ?: new ArrayList<TMACoreObject>()) {
            if (core.isMissing())
                continue
            String diagnosis = findMetadataValue(core, 'diagnosis') ?: core.getPathClass()?.toString()
            records << describeArea(core, diagnosis, core.getCaseID() ?: findMetadataValue(core, 'case'))
        }
        for (PathObject annotation : image.getHierarchy().getAnnotationObjects().toList().sort { it.getID() }) {
            PathClass pathClass = annotation.getPathClass()
            boolean isIgnored = pathClass != null && PathClassTools.isIgnoredClass(pathClass)
            if (ObjectIds.isUserCreated(annotation) && !isIgnored && annotation.getROI().getArea() >= MIN_AREA_PX)
                records << describeArea(annotation, pathClass?.toString(), '')
        }
        records
    }

    /** Returns `describeImage` as one line of JSON. */
    static String toJson(ImageData<?> image) { GsonTools.getInstance().toJson(describeImage(image)) }

    /** Parses the output of `toJson`. */
    static List<Map> parseJson(String json) { (List<Map>) GsonTools.getInstance().fromJson(json, List) }

    private static Map describeArea(PathObject object, String className, String caseId) {
        [area: AnalysisRegion.fromAreas([object]).wkbHex,
         kind: className?.trim() ?: '',
         name: object.getName() ?: '',
         core: object.isTMACore(),
         'case': caseId?.trim() ?: '']
    }

    private static String findMetadataValue(TMACoreObject core, String key) {
        core.getMetadata().find { it.key.trim().equalsIgnoreCase(key) }?.value
    }
}
