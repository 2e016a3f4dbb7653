// Remove qulymph's cells, heatmap and regions. Objects that you created or edited are kept.
import qulymph.core.Qulymph

println "Removed. Kept ${Qulymph.removeResults()} objects that you edited."
