// Subtype each core of a tissue microarray. The probabilities become measurements of the core.
import qulymph.core.Qulymph

getTMACoreList().findAll { !it.isMissing() }.each { core ->
    println "${core.getName()}: ${Qulymph.describe(Qulymph.analyse(selection: [core]))}"
}
