package qulymph.gui

import java.util.concurrent.CancellationException
import java.util.concurrent.ExecutorService
import java.util.concurrent.Executors
import java.util.concurrent.ThreadFactory
import javafx.application.Platform
import javafx.scene.control.Label
import org.slf4j.LoggerFactory
import qulymph.core.Backend
import qulymph.core.QulymphException

/** Runs a window's short backend requests in order, off the UI thread, while it stays usable. Call on the UI thread. */
class RequestQueue {
    private static final int POLL_INTERVAL_MILLIS = 200
    private static final ExecutorService EXECUTOR = Executors.newSingleThreadExecutor(
            { Runnable runnable -> new Thread(runnable, 'qulymph-requests').tap { daemon = true } } as ThreadFactory)

    /** Shows the running request's progress, and is empty when the queue is. */
    final Label statusLabel = new Label(id: 'status')
    private int pendingCount
    private volatile int latestCheckNumber
    private volatile boolean isClosed

    /**
     * Calls `action` with a progress callback, and then `onSuccess` with its result, unless a later check has
     * superseded it or the queue is closed. `onFailure` receives the message of an error.
     */
    void submitCheck(Closure action, Closure onSuccess, Closure onFailure) {
        int checkNumber = ++latestCheckNumber
        Closure<Boolean> isCurrent = { checkNumber == latestCheckNumber && !isClosed }
        Closure progress = { String stage, int done, int total ->
            if (isClosed)
                throw new CancellationException()
            showProgress(stage, done, total)
        }
        enqueue({ isCurrent() ? action(progress) : null }, { if (isCurrent()) onSuccess(it) }) { Throwable error ->
            if (!isCurrent())
                return
            if (!(error instanceof QulymphException))
                LoggerFactory.getLogger(RequestQueue).error('qulymph failed', error)
            onFailure(error instanceof QulymphException ? error.message : Backend.describeUnexpectedError(error))
        }
    }

    /** Calls `action` with a progress callback, even after `close`, and then `onSuccess`. Errors are shown. */
    void submit(Closure action, Closure onSuccess) {
        enqueue({ action(this.&showProgress) }, onSuccess) { Throwable error -> throw error }
    }

    /** Cancels the checks. */
    void close() { isClosed = true }

    private void enqueue(Closure action, Closure onSuccess, Closure onError) {
        pendingCount++
        statusLabel.text = BackgroundTask.isBusy() ? 'Waiting for the running task...' : 'Checking...'
        EXECUTOR.execute {
            while (BackgroundTask.isBusy())
                Thread.sleep(POLL_INTERVAL_MILLIS)
            Closure reportOutcome
            try {
                Object result = action()
                reportOutcome = { onSuccess(result) }
            } catch (Throwable error) {
                reportOutcome = { onError(error) }
            }
            Platform.runLater { finishRequest(reportOutcome) }
        }
    }

    private void finishRequest(Closure reportOutcome) {
        if (--pendingCount == 0)
            statusLabel.text = ''
        Alerts.runReportingErrors(reportOutcome)
    }

    private void showProgress(String stage, int done, int total) {
        Platform.runLater { statusLabel.text = "$stage: $done of $total" }
    }
}
