import java.awt.image.BufferedImage
import java.util.concurrent.ConcurrentLinkedQueue
import javafx.application.Platform
import javafx.embed.swing.SwingFXUtils
import javafx.event.Event
import javafx.scene.Node
import javafx.scene.Parent
import javafx.scene.control.*
import javafx.scene.input.KeyCode
import javafx.scene.input.KeyEvent
import javafx.scene.robot.Robot
import javafx.stage.Screen
import javafx.stage.Stage
import javafx.stage.Window
import javafx.stage.WindowEvent
import javax.imageio.ImageIO
import qulymph.core.Hosts
import qulymph.gui.BackgroundTask
import qupath.fx.dialogs.FileChoosers
import qupath.lib.gui.QuPathGUI
import qupath.lib.projects.ProjectIO

/** The base class of the scripts that window tests evaluate. Its methods act as a user does, through controls. */
abstract class WindowScript extends Script {
    private static final long POLL_INTERVAL_MILLIS = 100
    private static final Queue<Throwable> UNCAUGHT_ERRORS = new ConcurrentLinkedQueue<>()
    private static final Queue<File> CHOSEN_FILES = new ConcurrentLinkedQueue<>()

    /** The `System.nanoTime()` at which `waitUntil` fails. */
    static volatile long deadlineNanos

    static QuPathGUI getGui() { QuPathGUI.getInstance() }

    /** Calls `action` on the UI thread, and returns its result. */
    static Object runOnUi(Closure action) { Hosts.current.runOnUiThread(action) }

    /** Polls `condition` on the UI thread, and returns its first true value. */
    static Object waitUntil(Closure condition) {
        while (true) {
            Object value = runOnUi(condition)
            if (value)
                return value
            throwRecordedError()
            if (System.nanoTime() > deadlineNanos)
                throw new AssertionError('waitUntil timed out')
            Thread.sleep(POLL_INTERVAL_MILLIS)
        }
    }

    /** Waits until no `BackgroundTask` is running. */
    static void waitForIdle() { waitUntil { !BackgroundTask.isBusy() } }

    /** Returns the root of the newest secondary window whose title or text contains `text`. */
    static Parent waitForWindow(String text = '') {
        waitUntil {
            List<Stage> windows = listSecondaryWindows().reverse()
            Stage window = windows.find { describeWindow(it).contains(text) }
            if (window == null && windows.any { describeWindow(it).contains('Something went wrong') })
                throw new AssertionError('The plugin reported an unexpected error')
            window?.scene?.root
        }
    }

    /** Fires the item of Extensions > qulymph whose text starts with `prefix`. */
    static void fireMenuItem(String prefix) {
        MenuItem item = runOnUi { findMenuItem(gui.getMenu('Extensions>qulymph', false), prefix) }
        assert item != null, "The menu has no item '$prefix'"
        runWithoutBlocking {
            if (item instanceof CheckMenuItem)
                item.selected = !item.selected
            item.fire()
        }
    }

    /** Fires the visible button under `root` whose text starts with `prefix`, once it is enabled. */
    static void pressButton(Node root, String prefix) {
        ButtonBase button = waitUntil {
            listNodes(root).find { it instanceof ButtonBase && !it.disabled && it.text?.startsWith(prefix) }
        }
        runWithoutBlocking { button.fire() }
    }

    /** Sends the press and release of a key to the focused node of the window of `root`. */
    static void pressKey(Node root, KeyCode code, boolean isShortcutDown = false) {
        runWithoutBlocking {
            Node target = root.scene.focusOwner ?: root
            [KeyEvent.KEY_PRESSED, KeyEvent.KEY_RELEASED].each { type ->
                Event.fireEvent(target, new KeyEvent(
                        type, KeyEvent.CHAR_UNDEFINED, code.char.toLowerCase(), code, false, isShortcutDown, false, false))
            }
        }
    }

    /** Returns the first visible node under `root` that has `type` and satisfies `predicate`, once there is one. */
    static <T extends Node> T findNode(Node root, Class<T> type, Closure predicate = { true }) {
        waitUntil { listNodes(root).find { type.isInstance(it) && predicate(it) } }
    }

    /** Returns the visible text under `root`, one control per line. */
    static String readText(Node root) {
        runOnUi {
            listNodes(root).findAll { it instanceof Labeled || it instanceof TextInputControl }*.text.findAll().join('\n')
        }
    }

    /** Makes the plugin's next `FileChoosers` prompt return `path`, since a native dialog has no nodes. */
    static void chooseFile(String path) { CHOSEN_FILES << new File(path) }

    static void openProject(String path) {
        def project = ProjectIO.loadProject(new File(path), BufferedImage)
        runOnUi { gui.setProject(project) }
    }

    /** Opens an image of the project. Unsaved changes of the previous image are discarded. */
    static void openImage(int index) {
        runOnUi {
            gui.imageData?.setChanged(false)
            assert gui.openImageEntry(gui.project.imageList[index])
            gui.viewer.zoomToFit()
        }
    }

    static void saveImage() { runOnUi { gui.project.getEntry(gui.imageData).saveImageData(gui.imageData) } }

    /** Writes a PNG of the entire screen, after the viewer has had time to load its tiles. */
    static void saveScreenshot(String path) {
        Thread.sleep(1500)
        def image = runOnUi { new Robot().getScreenCapture(null, Screen.primary.bounds) }
        ImageIO.write(SwingFXUtils.fromFXImage(image, null), 'png', new File(path))
    }

    /** Xvfb has no window manager that could maximise the window. */
    static void maximiseWindow() {
        waitUntil { gui.stage.showing }
        runOnUi {
            def bounds = Screen.primary.bounds
            gui.stage.with { x = 0; y = 0; width = bounds.width; height = bounds.height }
        }
    }

    /** Cancels any task, and closes the secondary windows, the image and the project without saving the image. */
    static void resetWindow() {
        runOnUi { BackgroundTask.cancel() }
        waitForIdle()
        while (runOnUi { listSecondaryWindows() }) {
            Stage window = runOnUi { listSecondaryWindows().last() }
            runWithoutBlocking { window.fireEvent(new WindowEvent(window, WindowEvent.WINDOW_CLOSE_REQUEST)) }
            runOnUi { window.close() }
            waitForIdle()
        }
        CHOSEN_FILES.clear()
        runOnUi {
            gui.imageData?.setChanged(false)
            gui.viewer.resetImageData()
            gui.setProject(null)
        }
    }

    /** Records uncaught errors instead of showing them, and connects `FileChoosers` to `chooseFile`. */
    static void installHooks() {
        Thread.setDefaultUncaughtExceptionHandler { Thread thread, Throwable error ->
            error.printStackTrace()
            // QuPath's own controls throw on an older JavaFX than they were written for.
            String origin = error.stackTrace*.className.find { it ==~ /(qulymph|qupath)\..*/ }
            if (origin?.startsWith('qulymph.'))
                UNCAUGHT_ERRORS << error
        }
        FileChoosers.metaClass.static.invokeMethod = { String name, Object[] arguments ->
            name.startsWith('prompt') ? CHOSEN_FILES.remove() :
                    FileChoosers.metaClass.getStaticMetaMethod(name, arguments).doMethodInvoke(FileChoosers, arguments)
        }
    }

    /** Throws the oldest uncaught error of the plugin, if any. */
    static void throwRecordedError() {
        Throwable error = UNCAUGHT_ERRORS.poll()
        UNCAUGHT_ERRORS.clear()
        if (error != null)
            throw error
    }

    /** Returns `error`, its Groovy frames and the text of the secondary windows. */
    static String describeFailure(Throwable error) {
        List frames = error.stackTrace.findAll { it.fileName?.endsWith('.groovy') }.take(12)
        List windowTexts = runOnUi { listSecondaryWindows().collect { "Open window: ${describeWindow(it)}" } }
        [error, *frames, *windowTexts].join('\n')
    }

    /** Replaces each GString in `value` by a String, which Gson can encode. */
    static Object convertStrings(Object value) {
        if (value instanceof Map)
            return value.collectEntries { key, item -> [key.toString(), convertStrings(item)] }
        if (value instanceof Collection)
            return value.collect { convertStrings(it) }
        // A script that ends with `waitForWindow` or `findNode` returns a node by accident.
        value instanceof GString || value instanceof Node ? value.toString() : value
    }

    /** Returns once `action` has ended or has opened a modal dialog, whose event loop runs the second task. */
    private static void runWithoutBlocking(Closure action) {
        Platform.runLater(action)
        runOnUi {}
    }

    private static List<Stage> listSecondaryWindows() {
        Window.windows.findAll { it instanceof Stage && !it.is(gui.stage) && it.scene != null }
    }

    private static String describeWindow(Stage window) { "$window.title\n${readText(window.scene.root)}" }

    /** Applies CSS and layout first, since a control has no children before its skin exists. */
    private static List<Node> listNodes(Node root) {
        root.applyCss()
        root.scene?.root?.layout()
        listVisibleDescendants(root)
    }

    private static List<Node> listVisibleDescendants(Node node) {
        if (!node.visible)
            return []
        [node] + (node instanceof Parent ? node.childrenUnmodifiable.collectMany { listVisibleDescendants(it) } : [])
    }

    private static MenuItem findMenuItem(Menu menu, String prefix) {
        menu.onShowing?.handle(null)
        menu.items.findResult { it instanceof Menu ? findMenuItem(it, prefix) : it.text?.startsWith(prefix) ? it : null }
    }
}
