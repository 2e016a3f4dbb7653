package qulymph.gui

import java.util.concurrent.CancellationException
import javafx.animation.KeyFrame
import javafx.animation.Timeline
import javafx.application.Platform
import javafx.event.EventHandler
import javafx.geometry.Insets
import javafx.geometry.Pos
import javafx.scene.Scene
import javafx.scene.control.Alert
import javafx.scene.control.Button
import javafx.scene.control.Label
import javafx.scene.control.ProgressBar
import javafx.scene.layout.BorderPane
import javafx.scene.layout.VBox
import javafx.stage.Stage
import javafx.util.Duration
import qulymph.core.Backend
import qulymph.core.OverallProgress
import qulymph.core.PlannedStep
import qulymph.core.ProgressState
import qulymph.core.Protocol
import qulymph.core.QulymphException
import qupath.fx.dialogs.Dialogs
import qupath.lib.gui.QuPathGUI

/** Runs one task at a time off the UI thread, in a window with its progress, remaining time and Cancel button. */
class BackgroundTask {
    /** The stage that counts a batch's slides, shown in the heading. */
    private static final String SLIDES_STAGE = 'Slides'
    /** The remaining time is estimated from this many earlier reports, since the first steps may have been cached. */
    private static final int RATE_SAMPLE_COUNT = 12
    /** A longer remaining time is shown in minutes. */
    private static final int MAX_DISPLAYED_SECONDS = 90
    private static volatile BackgroundTask runningTask

    private final Stage window = new Stage()
    private final Label headingLabel = new Label()
    private final Label stepLabel = new Label()
    private final Label remainingLabel = new Label()
    private final Label stageLabel = new Label('Starting')
    private final ProgressBar progressBar = new ProgressBar(prefWidth: 400)
    private final Map<String, List<ProgressSample>> samplesByStage = [:]
    private final Set<String> warnings = Collections.synchronizedSet(new LinkedHashSet<>())
    private final long startNanoTime = System.nanoTime()
    private final Timeline overallTimer =
            new Timeline(new KeyFrame(Duration.seconds(1), { showOverallProgress() } as EventHandler))
    /** Null for a task without a plan, whose bar shows the running stage. */
    private OverallProgress overallProgress
    private long stageRemainingSeconds
    private volatile boolean isCancelled

    /** Returns whether a task is running. */
    static boolean isBusy() { runningTask != null }

    /**
     * Calls `action` with the task on a new thread, then `onSuccess` with its result on the UI thread. Call on that.
     * With `steps`, the bar shows the overall progress, which reports of `Protocol.STEPS_STAGE` advance.
     */
    static void start(String title, List<PlannedStep> steps = [], Closure action, Closure onSuccess) {
        if (isBusy())
            throw new QulymphException(Backend.BUSY_MESSAGE)
        BackgroundTask task = new BackgroundTask()
        runningTask = task
        task.overallProgress = steps ? new OverallProgress(steps) : null
        task.showWindow(title)
        Thread.startDaemon('qulymph') { task.execute(action, onSuccess) }
    }

    /** Adds warnings to the dialog at the end of the running task, or shows them now. Call on any thread. */
    static void showWarnings(List<String> warnings) {
        BackgroundTask task = runningTask
        if (task != null)
            task.warnings.addAll(warnings)
        else
            Platform.runLater { Dialogs.showWarningNotification('qulymph', warnings.join('\n\n')) }
    }

    /** Cancels the running task, if any, by killing the backend. Call on the UI thread. */
    static void cancel() {
        BackgroundTask task = runningTask
        if (task == null)
            return
        task.isCancelled = true
        task.stageLabel.text = 'Cancelling'
        Backend.stop()
    }

    /** Shows that `done` of `total` steps of `stage` are complete. Throws once the task is cancelled. */
    void reportProgress(String stage, int done, int total) {
        if (isCancelled)
            throw new CancellationException()
        long remainingSeconds = estimateRemainingSeconds(stage, done, total)
        String remainingTime = formatRemainingTime(remainingSeconds)
        Platform.runLater {
            if (overallProgress != null) {
                updateOverallProgress(stage, done, total, remainingSeconds)
            } else if (stage == SLIDES_STAGE) {
                // Skipped slides make a short estimate meaningless.
                boolean isLongEstimate = remainingSeconds > MAX_DISPLAYED_SECONDS
                headingLabel.text = "$stage: $done of $total${isLongEstimate ? remainingTime : ''}"
            } else {
                stageLabel.text = total > 1 ? "$stage: $done of $total$remainingTime" : stage
                progressBar.progress = total > 1 ? done / (double) total : ProgressBar.INDETERMINATE_PROGRESS
            }
        }
    }

    private double getElapsedSeconds() { (System.nanoTime() - startNanoTime) / 1e9d }

    private void updateOverallProgress(String stage, int done, int total, long remainingSeconds) {
        boolean isStep = stage == Protocol.STEPS_STAGE
        stageRemainingSeconds = isStep ? 0 : remainingSeconds
        stageLabel.text = isStep ? '' : total > 1 ? "$stage: $done of $total" : stage
        if (isStep) {
            overallProgress.startStep(done, elapsedSeconds)
            showOverallProgress()
        }
    }

    private void showOverallProgress() {
        ProgressState state = overallProgress.computeState(elapsedSeconds, stageRemainingSeconds)
        stepLabel.text = state.stepTitle()
        remainingLabel.text = state.remainingText()
        progressBar.progress = state.fraction()
    }

    private void execute(Closure action, Closure onSuccess) {
        Closure reportOutcome
        try {
            Object result = action(this)
            reportOutcome = { onSuccess(result) }
        } catch (Throwable error) {
            reportOutcome = {
                if (!isCancelled)
                    throw error
            }
        }
        Platform.runLater {
            runningTask = null
            overallTimer.stop()
            window.close()
            Alerts.runReportingErrors(reportOutcome)
            if (warnings && !isCancelled)
                Alerts.showAlert(Alert.AlertType.WARNING, warnings.join('\n\n'))
        }
    }

    /** Returns 0 while the rate is unknown. */
    private long estimateRemainingSeconds(String stage, int done, int total) {
        List<ProgressSample> samples = samplesByStage[stage]
        boolean isContinued = samples && samples.last().done() < done
        samples = isContinued ? samples.takeRight(RATE_SAMPLE_COUNT) : []
        samples << new ProgressSample(done, System.nanoTime())
        samplesByStage[stage] = samples
        if (!isContinued)
            return 0
        double elapsedSeconds = (samples.last().nanoTime() - samples.first().nanoTime()) / 1e9d
        Math.ceil(elapsedSeconds / (done - samples.first().done()) * (total - done)) as long
    }

    private static String formatRemainingTime(long seconds) {
        if (seconds > MAX_DISPLAYED_SECONDS)
            return ", about ${Math.round(seconds / 60d)} min left"
        seconds > 0 ? ", about $seconds s left" : ''
    }

    private void showWindow(String title) {
        headingLabel.text = title
        headingLabel.style = '-fx-font-weight: bold'
        Button cancelButton = new Button(text: 'Cancel', cancelButton: true, focusTraversable: false, onAction: { cancel() })
        BorderPane.setAlignment(remainingLabel, Pos.CENTER_LEFT)
        BorderPane footer = new BorderPane(left: remainingLabel, right: cancelButton)
        VBox content = new VBox(8, headingLabel, stageLabel, progressBar, footer)
        if (overallProgress != null) {
            stepLabel.maxWidth = progressBar.prefWidth
            content.children.add(1, stepLabel)
            showOverallProgress()
            overallTimer.cycleCount = Timeline.INDEFINITE
            overallTimer.play()
        }
        content.padding = new Insets(14)
        window.initOwner(QuPathGUI.getInstance().getStage())
        window.title = 'qulymph'
        window.scene = new Scene(content)
        window.onCloseRequest = { cancel() }
        window.show()
    }
}

/** The completed step count of a stage at `System.nanoTime()`. */
record ProgressSample(int done, long nanoTime) {}
