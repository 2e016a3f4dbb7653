package qulymph.gui

import javafx.beans.value.ChangeListener
import javafx.geometry.Insets
import javafx.scene.Scene
import javafx.scene.control.Button
import javafx.scene.control.Label
import javafx.scene.control.TextField
import javafx.scene.input.KeyCode
import javafx.scene.input.KeyEvent
import javafx.scene.layout.VBox
import javafx.stage.Stage
import javafx.stage.WindowEvent
import org.locationtech.jts.geom.Geometry
import qulymph.core.AnalysisRegion
import qulymph.core.AnalysisResults
import qulymph.core.CellLabels
import qulymph.core.Hosts
import qulymph.core.ImageEdits
import qulymph.core.ImageSession
import qulymph.core.QulymphException
import qulymph.core.ReviewResponse
import qupath.lib.gui.QuPathGUI
import qupath.lib.gui.viewer.QuPathViewer
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass
import qupath.lib.roi.GeometryTools

/**
 * The "Review next" dialog: shows the cells that active learning selects, and one key labels each.
 * `ClassChangeLog` identifies its class changes as manual by this class's name.
 */
class ReviewDialog {
    /** The side of the square around each queued cell in which cells are loaded. */
    private static final double CONTEXT_SIZE_PX = 300
    /** In µm per screen pixel. */
    private static final double DISPLAY_MPP = 0.1d
    /** Used only for the zoom, if the image has no pixel size. */
    private static final double FALLBACK_IMAGE_MPP = 0.25d
    private static final int MAX_SHORTCUT_DIGIT = 9
    // The edit types that the correction store records.
    private static final String LABELLED = 'review'
    private static final String NOT_A_CELL = 'not a cell'
    private static final String BAD_OUTLINE = 'bad outline'
    private static final String OUTLINING_HELP =
            'The outline is removed. Click the middle of each nucleus here to outline it again, then press Space.'
    private static volatile ReviewDialog openDialog

    private final QuPathGUI gui
    private final OverlayController overlays
    private final ImageSession session
    private final ImageData image
    /** If not null, the cells are selected for this class. */
    private final String targetClassName
    private final Stage window = new Stage()
    private final Label heading = new Label(style: '-fx-font-weight: bold', wrapText: true, minHeight: 54)
    private final VBox classButtons = new VBox(4)
    private final TextField newClassField = new TextField(promptText: 'New class, then Enter', focusTraversable: false)
    private Button skipButton
    /** The classes that have a button, in the order of their shortcut digits. */
    private final List<PathClass> pathClasses = []
    private List<PathObject> queue = []
    /** The decisions on the first cells of `queue`. They are not stored yet, and can be undone. */
    private final List<CellReview> reviews = []
    private int storedReviewCount
    /** Enabled after "Bad outline", until the user continues. */
    private final NucleusClickHandler clickHandler
    private boolean isOutlining

    ReviewDialog(ViewerCommands viewerCommands, ImageSession session, String targetClassName) {
        this.targetClassName = targetClassName
        gui = viewerCommands.gui
        overlays = viewerCommands.overlays
        this.session = session
        image = session.findOpenImage.call()
        clickHandler = new NucleusClickHandler(gui, session)
        clickHandler.onAdded = { window.requestFocus() }
        buildWindow()
    }

    /** Returns whether a dialog is showing. Its labels can still be undone, so nothing else may store them. */
    static boolean isOpen() { openDialog != null }

    /** Calls `action`, which retypes cells, once an open dialog has stored its reviews and closed. */
    static void runAfterClosing(Closure action) {
        if (isOpen())
            openDialog.closeWindow(action)
        else
            action()
    }

    /** Stores the labels so far, and shows the cells that the backend selects with them. */
    void requestNextQueue() {
        ImageEdits edits = collectLabels()
        BackgroundTask.start('Choosing cells to review', { BackgroundTask task ->
            syncLabels(edits, task)
            ReviewResponse response = session.requestReviewQueue(new Random().nextInt(1 << 30), targetClassName)
            if (response.positions())
                session.loadCells(createContextRegion(response.positions()))
            response
        }) { ReviewResponse response ->
            dropReviewedCells(queue.size())
            showQueue(response)
        }
    }

    /** Stores the reviews so far, closes the window, and then calls `onStored`. Throws while a task is running. */
    private void closeWindow(Closure onStored = {}) {
        storeLabels {
            window.close()
            onStored()
        }
    }

    /** Stores the reviews so far, which can then no longer be undone. They stay in `reviews` if that fails. */
    private void storeLabels(Closure onStored) {
        ImageEdits edits = collectLabels()
        BackgroundTask.start('Storing the labels', { BackgroundTask task -> syncLabels(edits, task) }) {
            dropReviewedCells(reviews.size())
            onStored()
        }
    }

    /** Returns the image's edits, with those of `reviews`. */
    private ImageEdits collectLabels() {
        ImageEdits edits = ImageEdits.scan(image, true)
        for (CellReview review : reviews) {
            if (review.editType() == LABELLED)
                edits.confirmLabel(review.cell(), review.label(), LABELLED)
            else if (review.editType() != null)
                edits.rejectCell(review.cell(), review.editType())
        }
        edits
    }

    private void syncLabels(ImageEdits edits, BackgroundTask task) {
        session.progress = task.&reportProgress
        session.syncCorrections(edits)
    }

    private void dropReviewedCells(int cellCount) {
        storedReviewCount = countReviews()
        queue = queue.drop(cellCount)
        reviews.clear()
    }

    private int countReviews() { storedReviewCount + reviews.count { it.editType() != null } }

    private static AnalysisRegion createContextRegion(List<List<Double>> positions) {
        List<Geometry> squares = positions.collect { List<Double> position ->
            GeometryTools.createRectangle(position[0] - CONTEXT_SIZE_PX / 2, position[1] - CONTEXT_SIZE_PX / 2,
                    CONTEXT_SIZE_PX, CONTEXT_SIZE_PX)
        }
        AnalysisRegion.fromGeometry(GeometryTools.union(squares))
    }

    private void buildWindow() {
        skipButton = createButton('Space   Skip') { skipCell() }
        VBox content = new VBox(8, heading, classButtons, newClassField,
                createButton('Enter   It is right') { confirmCell() },
                createButton('X   Not a cell') { rejectCell() },
                createButton('B   Bad outline') { rejectOutline() },
                skipButton,
                createButton('Backspace   Back') { undoLastReview() })
        content.padding = new Insets(12)
        content.prefWidth = 280
        newClassField.onAction = { Alerts.runReportingErrors { labelWithNewClass() } }
        window.initOwner(gui.getStage())
        window.title = 'Review next'
        window.scene = new Scene(content)
        window.scene.addEventHandler(KeyEvent.KEY_PRESSED) { KeyEvent event ->
            Alerts.runReportingErrors { handleKeyPress(event) }
        }
        window.showingProperty().addListener({ property, boolean wasShowing, boolean isNowShowing ->
            openDialog = isNowShowing ? this : null
            setOutlining(false)
            overlays.setCellIsolation(this, isNowShowing)
        } as ChangeListener)
        window.onCloseRequest = { WindowEvent event ->
            if (BackgroundTask.isBusy() && reviews) // They cannot be stored yet.
                event.consume()
            Alerts.runReportingErrors { closeWindow() }
        }
    }

    private Button createButton(String text, Closure action) {
        Button button = new Button(text: text, mnemonicParsing: false, focusTraversable: false,
                maxWidth: Double.MAX_VALUE, style: '-fx-alignment: center-left')
        button.onAction = {
            if (isReady())
                Alerts.runReportingErrors(action)
        }
        button
    }

    private void addClassButton(PathClass pathClass) {
        if (pathClass in pathClasses)
            return
        pathClasses << pathClass
        Hosts.current.addClasses(session.project, [pathClass])
        String shortcut = pathClasses.size() <= MAX_SHORTCUT_DIGIT ? pathClasses.size().toString() : ' '
        classButtons.children << createButton("$shortcut   ${CellLabels.formatClassName(pathClass)}") {
            labelCell(pathClass)
        }
        window.sizeToScene()
    }

    private void showQueue(ReviewResponse response) {
        queue = CellLabels.findCellsAt(image, response.positions()).toList().findAll()
        if (!queue) {
            window.close()
            throw new QulymphException(targetClassName
                    ? "This image has no more cells like $targetClassName to review."
                    : "This image has no cell of qulymph's left to review; analyse it first.")
        }
        response.classes().each { addClassButton(AnalysisResults.parsePathClass(it)) }
        if (!window.showing) {
            window.x = gui.getStage().x + 20
            window.y = gui.getStage().y + 140
        }
        showCurrentCell()
        window.show()
        window.requestFocus()
        classButtons.requestFocus()
    }

    private PathObject getCurrentCell() { queue[reviews.size()] }

    private boolean isReady() { !BackgroundTask.isBusy() && (isOutlining || reviews.size() < queue.size()) }

    private void showCurrentCell() {
        PathObject cell = getCurrentCell()
        heading.text = "Now: ${CellLabels.formatClassName(cell.getPathClass())}\n${countReviews()} reviewed"
        double imageMpp = image.getServer().getPixelCalibration().getAveragedPixelSizeMicrons()
        QuPathViewer viewer = gui.getViewer()
        viewer.setDownsampleFactor(DISPLAY_MPP / (Double.isNaN(imageMpp) ? FALLBACK_IMAGE_MPP : imageMpp))
        viewer.setCenterPixelLocation(cell.getROI().centroidX, cell.getROI().centroidY)
        image.getHierarchy().getSelectionModel().setSelectedObject(cell)
    }

    private void handleKeyPress(KeyEvent event) {
        if (!isReady() || event.target.is(newClassField) || isOutlining && event.code != KeyCode.SPACE)
            return
        // The key code is used, not the character, since some keyboard layouts need Shift for a digit.
        int digit = event.code.isDigitKey() ? event.code.name()[-1] as int : 0
        if (digit >= 1 && digit <= pathClasses.size())
            labelCell(pathClasses[digit - 1])
        else if (event.code == KeyCode.ENTER)
            confirmCell()
        else if (event.code in [KeyCode.X, KeyCode.DELETE])
            rejectCell()
        else if (event.code == KeyCode.B)
            rejectOutline()
        else if (event.code == KeyCode.SPACE)
            skipCell()
        else if (event.code == KeyCode.BACK_SPACE)
            undoLastReview()
    }

    private void labelWithNewClass() {
        String className = newClassField.text.trim()
        newClassField.clear()
        classButtons.requestFocus()
        if (!className || !isReady())
            return
        PathClass pathClass = ClassColours.findOrCreateClass(gui, className)
        addClassButton(pathClass)
        labelCell(pathClass)
    }

    private void confirmCell() { labelCell(getCurrentCell().getPathClass()) }

    private void labelCell(PathClass label) {
        setCellClass(addReview(LABELLED, label), label)
        showNextCell()
    }

    private void skipCell() {
        if (isOutlining)
            setOutlining(false)
        else
            addReview(null)
        showNextCell()
    }

    private void rejectCell() {
        removeCell(addReview(NOT_A_CELL))
        showNextCell()
    }

    /** The reviews are stored first, since adding a nucleus stores every edit of the image. */
    private void rejectOutline() {
        removeCell(addReview(BAD_OUTLINE))
        storeLabels {
            setOutlining(window.showing)
            heading.text = OUTLINING_HELP
            window.requestFocus()
        }
    }

    private void setOutlining(boolean isEnabled) {
        isOutlining = isEnabled
        clickHandler.setEnabled(isEnabled)
        skipButton.text = isEnabled ? 'Space   Continue' : 'Space   Skip'
        window.scene.root.children.each { it.disable = isEnabled && !it.is(heading) && !it.is(skipButton) }
    }

    /** Records the decision on the current cell, and returns the cell. `editType` is null if it is skipped. */
    private PathObject addReview(String editType, PathClass label = null) {
        if (!image.is(gui.getImageData()))
            throw new QulymphException('Another image is open; close this window and choose Review next again.')
        PathObject cell = getCurrentCell()
        reviews << new CellReview(cell, editType, label, cell.getPathClass(), cell.getParent())
        cell
    }

    private void showNextCell() {
        if (reviews.size() < queue.size())
            showCurrentCell()
        else
            requestNextQueue()
    }

    private void undoLastReview() {
        if (reviews.isEmpty())
            return
        CellReview review = reviews.removeLast()
        if (review.editType() == LABELLED)
            setCellClass(review.cell(), review.previousClass())
        else if (review.editType() != null && review.parent() != null)
            image.getHierarchy().addObjectBelowParent(review.parent(), review.cell(), true)
        showCurrentCell()
    }

    private void removeCell(PathObject cell) {
        image.getHierarchy().getSelectionModel().clearSelection()
        image.getHierarchy().removeObject(cell, true)
    }

    private void setCellClass(PathObject cell, PathClass pathClass) {
        cell.setPathClass(pathClass)
        image.getHierarchy().fireObjectClassificationsChangedEvent(this, [cell])
    }
}

/** A decision on `cell`, with the class and parent that it had before. `editType` is null for a skipped cell. */
record CellReview(PathObject cell, String editType, PathClass label, PathClass previousClass, PathObject parent) {}
