// Detect and classify the cells of the current image, and predict its subtype if there is a model.
// Works with Run, with Run for project, and headless:
//   QuPath script --project project.qpproj --save [--args MODEL_DIRECTORY] analyse_image.groovy
// A failure leaves a file named *.failed in the project's qulymph/status directory.
import qulymph.core.Qulymph

def summary = Qulymph.analyse(
    model: args ? args[0] : null,  // a model directory; null selects the project's model
    existingNuclei: false,         // true classifies another tool's detections instead of detecting nuclei
    redo: false,                   // true ignores the cached analysis
)
println Qulymph.describe(summary)
