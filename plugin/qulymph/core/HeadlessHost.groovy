package qulymph.core

import java.awt.image.BufferedImage
import org.slf4j.LoggerFactory
import qupath.lib.images.ImageData
import qupath.lib.objects.classes.PathClass
import qupath.lib.projects.Project
import qupath.lib.projects.ProjectImageEntry

/** The `Host` of `QuPath script` and of paquo, which have no viewer and no UI thread. */
class HeadlessHost implements Host {
    @Override
    boolean hasWindow() { false }

    @Override
    Object runOnUiThread(Closure action) { action() }

    @Override
    void addClasses(Project<BufferedImage> project, List<PathClass> classes) {
        if (project != null)
            project.setPathClasses((project.getPathClasses() + classes).unique())
    }

    @Override
    ImageData<BufferedImage> findOpenImage(ProjectImageEntry<BufferedImage> entry) { null }

    @Override
    Integer findViewedPlane(ImageData<BufferedImage> image) { null }

    @Override
    void clearUndoHistory() {}

    @Override
    void showWarnings(List<String> warnings) {
        for (String warning : warnings)
            LoggerFactory.getLogger(Backend).warn('qulymph: {}', warning)
    }
}
