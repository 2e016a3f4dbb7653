package qulymph.gui

import java.nio.file.Path
import java.util.concurrent.Executors
import java.util.concurrent.ThreadFactory
import java.util.concurrent.TimeUnit
import javafx.application.Platform
import org.slf4j.LoggerFactory
import qulymph.core.Backend
import qulymph.core.CellCounts
import qulymph.core.ClassChangeLog
import qulymph.core.Hosts
import qulymph.core.ImageEdits
import qulymph.core.ImageSession
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.objects.hierarchy.events.PathObjectHierarchyEvent
import qupath.lib.objects.hierarchy.events.PathObjectHierarchyListener
import qupath.lib.projects.Project

/**
 * Updates the open image in the background: its annotations' counts and, once a cell map is open, its labels.
 * It also starts the backend when an image is opened or edited, so that the next command need not wait.
 */
class HierarchyListener implements PathObjectHierarchyListener {
    private static final long POLL_INTERVAL_SECONDS = 1

    private final AnalysisCommands analysisCommands
    private volatile ImageData activeImage
    /** The project whose cell map was last opened, or null. */
    private volatile Project cellMapProject
    private volatile boolean needsRecount
    private volatile boolean needsLabelSync
    private volatile boolean needsBackend
    private boolean isWarmedUp
    /** The number of files in the correction store at the last sync. */
    private int lastStoreFileCount

    HierarchyListener(AnalysisCommands analysisCommands) { this.analysisCommands = analysisCommands }

    /** Starts the daemon thread that applies the updates. */
    void startPolling() {
        ThreadFactory threadFactory = { Runnable task ->
            Thread thread = new Thread(task, 'qulymph-watch')
            thread.daemon = true
            thread
        }
        Executors.newSingleThreadScheduledExecutor(threadFactory).scheduleWithFixedDelay(
                { updateImage() }, POLL_INTERVAL_SECONDS, POLL_INTERVAL_SECONDS, TimeUnit.SECONDS)
    }

    /** Listens to `image`, which may be null, instead of the previous image. */
    void attachTo(ImageData image) {
        activeImage?.getHierarchy()?.removeListener(this)
        activeImage = image
        if (image != null) {
            image.getHierarchy().addListener(this)
            ClassChangeLog.attach(image) { Runnable task -> Platform.runLater(task) }
        }
        needsLabelSync = true
        needsBackend = true
    }

    /** From now on, keeps the open image of `project` in sync with the correction store. */
    void startLabelSync(Project project) { cellMapProject = project }

    @Override
    void hierarchyChanged(PathObjectHierarchyEvent event) {
        Object source = event.getSource()
        if (event.isChanging() || this.is(source) || ImageSession.is(source))
            return
        needsRecount = true
        needsBackend = true
        needsLabelSync = true
    }

    private void updateImage() {
        ImageData image = activeImage
        if (image == null || BackgroundTask.isBusy())
            return
        try {
            if (needsBackend) {
                needsBackend = false
                Backend.startInBackground()
            }
            if (!isWarmedUp && CellCounts.isAnalysed(image)) {
                isWarmedUp = true
                ImageEdits.scan(image, true).toJson() // Its first run takes a second, mostly for compilation.
            }
            if (needsRecount) {
                needsRecount = false
                updateCounts(image)
            }
            if (cellMapProject?.getEntry(image) && CellCounts.isAnalysed(image) && !ReviewDialog.isOpen())
                syncLabels(image)
        } catch (Exception error) { // The user's next command will report the error.
            LoggerFactory.getLogger(HierarchyListener).warn('qulymph could not update the image', error)
        }
    }

    private void updateCounts(ImageData image) {
        Map<PathObject, Map<String, Number>> measurementsByArea = CellCounts.computeMeasurements(image)
        if (measurementsByArea.isEmpty())
            return
        Hosts.current.runOnUiThread {
            CellCounts.applyMeasurements(measurementsByArea)
            image.getHierarchy().fireObjectMeasurementsChangedEvent(this, measurementsByArea.keySet())
        }
    }

    /** Deletions are stored only by a command, since the user may still undo them. */
    private void syncLabels(ImageData image) {
        Path storeDirectory = cellMapProject.getPath().resolveSibling('qulymph/corrections')
        int fileCount = storeDirectory.toFile().list()?.count { !it.startsWith('.') }?.intValue() ?: 0
        if (!needsLabelSync && fileCount == lastStoreFileCount)
            return
        needsLabelSync = false
        lastStoreFileCount = fileCount
        ImageSession session = analysisCommands.createSession(cellMapProject.getEntry(image), image)
        session.syncCorrections(ImageEdits.scan(image, false))
    }
}
