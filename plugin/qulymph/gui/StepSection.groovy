package qulymph.gui

import javafx.geometry.Pos
import javafx.scene.control.Button
import javafx.scene.control.Hyperlink
import javafx.scene.control.Label
import javafx.scene.layout.HBox
import javafx.scene.layout.VBox
import qulymph.core.NextStep

/** The panel's button for the next step. Its controls are reused, since replacing one during a click loses the click. */
class StepSection {
    final VBox root
    private final Button stepButton
    private final Hyperlink skipLink = new Hyperlink(onAction: { skipStep() })
    private final Label reasonLabel = Controls.createLabel('', Controls.NOTE_STYLE)
    private final Set<NextStep> skippedSteps = []
    private List<NextStep> steps = []

    /** `runStep` receives the step whose button the user presses. */
    StepSection(Closure runStep) {
        stepButton = Controls.createButton('') { runStep(findCurrentStep()) }
        stepButton.style = Controls.BOLD_STYLE
        HBox row = new HBox(8, new Label('Next:'), stepButton, skipLink)
        row.alignment = Pos.CENTER_LEFT
        root = new VBox(3, row, reasonLabel)
    }

    /** Shows the first of `newSteps` that the user has not skipped. */
    void showSteps(List<NextStep> newSteps) {
        steps = newSteps
        Controls.setShown(root, !steps.isEmpty())
        if (steps.isEmpty())
            return
        NextStep step = findCurrentStep()
        stepButton.text = step.buttonText
        reasonLabel.text = step.reason
        skipLink.text = step == steps.last() ? 'Back' : 'Skip'
        skipLink.visible = steps.size() > 1
    }

    /** Offers the skipped steps again. */
    void resetSkippedSteps() { skippedSteps.clear() }

    private NextStep findCurrentStep() { steps.find { !(it in skippedSteps) } ?: steps.last() }

    /** After the last step, the first is offered again. */
    private void skipStep() {
        NextStep step = findCurrentStep()
        step == steps.last() ? skippedSteps.removeAll(steps) : skippedSteps.add(step)
        showSteps(steps)
    }
}
