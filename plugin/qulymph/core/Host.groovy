package qulymph.core

import java.awt.image.BufferedImage
import qupath.lib.images.ImageData
import qupath.lib.objects.classes.PathClass
import qupath.lib.projects.Project
import qupath.lib.projects.ProjectImageEntry

/** The operations that differ between QuPath with a window (`GuiHost`) and without one (`HeadlessHost`). */
interface Host {
    /** Returns whether QuPath has a window. */
    boolean hasWindow()

    /** Calls `action` on the thread that handles user input, so that no edit can interleave, and returns its result. */
    Object runOnUiThread(Closure action)

    /** Adds `classes` to QuPath's class list. `project` is null for an image outside a project. */
    void addClasses(Project<BufferedImage> project, List<PathClass> classes)

    /** Returns the image of `entry` if a viewer has it open, else null. */
    ImageData<BufferedImage> findOpenImage(ProjectImageEntry<BufferedImage> entry)

    /** Returns the Z index at which a viewer shows `image`, or null if none shows it. */
    Integer findViewedPlane(ImageData<BufferedImage> image)

    /** Clears the undo history. Undoing an import would make its cells look deleted by the user. */
    void clearUndoHistory()

    /** Shows warnings from the backend. May be called on any thread. */
    void showWarnings(List<String> warnings)
}
