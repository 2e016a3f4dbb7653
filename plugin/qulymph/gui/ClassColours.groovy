package qulymph.gui

import qulymph.core.Backend
import qulymph.core.CellLabels
import qulymph.core.Hosts
import qulymph.core.QulymphException
import qupath.lib.common.ColorTools
import qupath.lib.gui.QuPathGUI
import qupath.lib.objects.classes.PathClass

/** Gives the classes that are typed into qulymph's dialogs the colours of cells/colours.py. Call on the UI thread. */
class ClassColours {
    /**
     * Returns the class in QuPath's list that is named `className`, ignoring case, or else adds one with
     * the least used colour. Throws if the name cannot be stored as a label.
     */
    static PathClass findOrCreateClass(QuPathGUI gui, String className) {
        List<PathClass> knownClasses = gui.getAvailablePathClasses().findAll { it.isValid() }
        PathClass pathClass = knownClasses.find { it.toString().equalsIgnoreCase(className) }
        if (pathClass == null) {
            List<Integer> colours = Backend.readSettings().classColours.collect { List<Number> rgb ->
                ColorTools.packRGB(rgb[0].intValue(), rgb[1].intValue(), rgb[2].intValue())
            }
            pathClass = PathClass.fromString(className, colours.min { knownClasses*.getColor().count(it) })
        }
        if (!CellLabels.isValidLabel(pathClass)) {
            throw new QulymphException(
                    "A class name must have at most $CellLabels.MAX_LABEL_LENGTH characters, and not end with *.")
        }
        Hosts.current.addClasses(gui.getProject(), [pathClass])
        pathClass
    }
}
