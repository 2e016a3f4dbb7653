package qulymph.gui

import javafx.beans.value.ChangeListener
import javafx.collections.FXCollections
import javafx.geometry.Insets
import javafx.scene.Scene
import javafx.scene.control.Button
import javafx.scene.control.ComboBox
import javafx.scene.control.Label
import javafx.scene.layout.HBox
import javafx.scene.layout.VBox
import javafx.stage.Stage
import qulymph.core.ImageSession
import qupath.lib.gui.QuPathGUI
import qupath.lib.images.ImageData
import qupath.lib.objects.PathObject
import qupath.lib.objects.classes.PathClass

/** The "Add missed nuclei" window. While it is open, a click in the viewer adds a nucleus. Call on the UI thread. */
class AddNucleiDialog {
    private static final String NO_LABEL = '(let qulymph decide)'
    private static final String HELP = 'Click the middle of a nucleus that has no outline. ' +
            'It is counted from the next retraining or analysis on.'

    private final QuPathGUI gui
    private final ImageSession session
    private final ImageData image
    private final Stage window = new Stage(title: 'Add missed nuclei')
    private final ComboBox<String> classBox = new ComboBox<>(editable: true, maxWidth: Double.MAX_VALUE)
    private final Label countLabel = new Label()
    private final Button undoButton = new Button('Undo the last')
    private final List<PathObject> addedNuclei = []

    /** `typeNames` are the classes to offer. */
    AddNucleiDialog(QuPathGUI gui, ImageSession session, List<String> typeNames) {
        this.gui = gui
        this.session = session
        image = gui.getImageData()
        classBox.items = FXCollections.observableArrayList([NO_LABEL] + typeNames.findAll { !it.endsWith('(by shape)') })
        classBox.value = NO_LABEL
    }

    /** Shows the window, which closes itself when another image is opened. */
    void showWindow() {
        NucleusClickHandler clickHandler = new NucleusClickHandler(gui, session)
        clickHandler.getLabel = this.&findLabel
        clickHandler.onAdded = { PathObject annotation ->
            addedNuclei << annotation
            updateControls()
        }
        ChangeListener imageListener = { property, oldImage, newImage -> closeWindow() } as ChangeListener
        gui.imageDataProperty().addListener(imageListener)
        window.onHidden = {
            clickHandler.setEnabled(false)
            gui.imageDataProperty().removeListener(imageListener)
        }
        undoButton.onAction = { Alerts.runReportingErrors { removeLastNucleus() } }
        Button closeButton = new Button(text: 'Close', cancelButton: true, onAction: { closeWindow() })
        VBox content = new VBox(8, new Label(text: HELP, wrapText: true, prefWidth: 260),
                new Label('Its class (choose or type one):'), classBox, countLabel, new HBox(8, undoButton, closeButton))
        content.padding = new Insets(12)
        updateControls()
        window.initOwner(gui.getStage())
        window.scene = new Scene(content)
        window.x = gui.getStage().x + 20
        window.y = gui.getStage().y + 140
        window.show()
        clickHandler.setEnabled(true)
        gui.getOverlayOptions().setShowDetections(true)
        gui.getOverlayOptions().setShowAnnotations(true)
    }

    /** Closes the window, if it is open. */
    void closeWindow() { window.close() }

    private PathClass findLabel() {
        String className = classBox.editor.text?.trim()
        className && className != NO_LABEL ? ClassColours.findOrCreateClass(gui, className) : null
    }

    /** Removing the annotation withdraws its correction at the next sync. */
    private void removeLastNucleus() {
        image.getHierarchy().removeObject(addedNuclei.removeLast(), true)
        updateControls()
        BackgroundTask.start('Withdrawing the nucleus', { session.syncCorrections() }) {}
    }

    private void updateControls() {
        countLabel.text = "${addedNuclei.size()} added"
        undoButton.disable = addedNuclei.isEmpty()
    }
}
