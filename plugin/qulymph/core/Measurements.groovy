package qulymph.core

import groovy.transform.CompileStatic
import java.util.regex.Pattern
import qupath.lib.measurements.MeasurementList
import qupath.lib.objects.PathObject

/** Updates qulymph's measurements on an object without changing the user's. */
@CompileStatic
class Measurements {
    /** Removes the measurements of `object` whose names match `managedNames`, and adds `values`. */
    static void replaceMatching(PathObject object, Pattern managedNames, Map<String, Number> values) {
        List<String> staleNames = object.getMeasurementList().getNames().findAll { managedNames.matcher(it).matches() }
        replaceNamed(object, staleNames, values)
    }

    /** Removes the measurements `staleNames` of `object`, and adds `values`. */
    static void replaceNamed(PathObject object, List<String> staleNames, Map<String, Number> values) {
        MeasurementList measurements = object.getMeasurementList()
        measurements.removeAll(staleNames as String[])
        values.each { String name, Number value -> measurements.put(name, value.doubleValue()) }
        measurements.close()
    }
}
