package qulymph.gui

import java.nio.file.Files
import java.nio.file.Path
import org.slf4j.LoggerFactory
import qulymph.core.AnalysisResults
import qulymph.core.CellLabels
import qulymph.core.Hosts
import qupath.lib.gui.QuPathGUI
import qupath.lib.gui.viewer.QuPathViewer
import qupath.lib.images.ImageData
import qupath.lib.projects.Project
import qupath.lib.projects.ProjectImageEntry

/**
 * Shows the cell that the user clicked in the cell map. The backend sends messages only during a request,
 * so it writes the target to a file (cellmap/navigation.py), whose deletion is the acknowledgement.
 */
class CellMapNavigator {
    private static final long POLL_INTERVAL_MILLISECONDS = 200
    /** In µm per screen pixel. */
    private static final double DISPLAY_MPP = 0.125d
    private static CellMapNavigator instance

    final Path targetFile
    /** The project whose cell map was last opened. */
    volatile Project project
    private final QuPathGUI gui

    private CellMapNavigator(QuPathGUI gui) {
        this.gui = gui
        Path directory = Files.createTempDirectory('qulymph-map')
        directory.toFile().deleteOnExit()
        targetFile = directory.resolve('target.json')
    }

    /** Returns the navigator, and starts its daemon thread on the first call. Call on the UI thread. */
    static CellMapNavigator getInstance(QuPathGUI gui) {
        if (instance == null) {
            CellMapNavigator navigator = new CellMapNavigator(gui)
            Thread.startDaemon('qulymph-map') { navigator.pollTargetFile() }
            instance = navigator
        }
        instance
    }

    private void pollTargetFile() {
        while (true) {
            Thread.sleep(POLL_INTERVAL_MILLISECONDS)
            try {
                if (Files.exists(targetFile))
                    Hosts.current.runOnUiThread { consumeTarget() }
            } catch (Exception error) {
                LoggerFactory.getLogger(CellMapNavigator).warn('qulymph could not show a cell of the map', error)
            }
        }
    }

    /** A target that is not consumed times out in the backend, which tells the page. */
    private void consumeTarget() {
        if (project == null || !project.is(gui.getProject()) || BackgroundTask.isBusy() || ReviewDialog.isOpen())
            return
        Map target = AnalysisResults.readJson(targetFile)
        ProjectImageEntry entry = project.getImageList().find { it.getID() == target.entryId }
        if (entry != null && Files.deleteIfExists(targetFile))
            showCell(entry, target)
    }

    private void showCell(ProjectImageEntry entry, Map target) {
        gui.getStage().setIconified(false)
        if (Hosts.current.findOpenImage(entry) == null)
            gui.openImageEntry(entry)
        ImageData image = Hosts.current.findOpenImage(entry)
        if (image == null) // The user cancelled the prompt to save the previous image.
            return
        QuPathViewer viewer = gui.getAllViewers().find { image.is(it.getImageData()) }
        double x = target.x as double
        double y = target.y as double
        viewer.setZPosition(target.zIndex as int)
        viewer.setDownsampleFactor(DISPLAY_MPP / (target.mpp as double))
        viewer.setCenterPixelLocation(x, y)
        // The cell is null if it is not loaded, which clears the selection.
        image.getHierarchy().getSelectionModel().setSelectedObject(CellLabels.findCellsAt(image, [[x, y]])[0])
    }
}
