// Analyse only the selected annotations or, if none is selected, those of one class.
import qulymph.core.Qulymph

def className = args ? args[0] : 'Region*'

def annotations = getSelectedObjects() ?: getAnnotationObjects().findAll { it.getPathClass()?.toString() == className }
def summary = Qulymph.analyse(
    selection: annotations,
    editable: false,  // true imports the cells as annotations, whose outlines can be edited
)
println Qulymph.describe(summary)
