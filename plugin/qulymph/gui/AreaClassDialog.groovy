package qulymph.gui

import javafx.collections.FXCollections
import javafx.scene.control.ButtonBar
import javafx.scene.control.ButtonType
import javafx.scene.control.ComboBox
import javafx.scene.control.Dialog
import javafx.scene.layout.VBox
import javafx.stage.Window
import qulymph.core.AreaEdits
import qupath.lib.objects.PathObject

/** Prompts for the class of the selected areas. Call on the UI thread. */
class AreaClassDialog {
    private static final String KEEP_CLASSES = '(each keeps its class)'
    private static final ButtonType RETRAIN_BUTTON = new ButtonType('Teach and retrain', ButtonBar.ButtonData.OK_DONE)
    private static final ButtonType STORE_BUTTON = new ButtonType('Teach, retrain later', ButtonBar.ButtonData.OTHER)

    /** After `promptForClass`: the chosen class, or null if each area keeps its own. */
    String className
    /** After `promptForClass`: whether to retrain at once. */
    boolean shouldRetrain

    /** Shows the dialog for `areas`, offering `knownClassNames` too. Returns false if the user cancels it. */
    boolean promptForClass(Window owner, List<PathObject> areas, List<String> knownClassNames) {
        List<String> currentNames = areas*.getClassification().unique()
        boolean hasMixedClasses = currentNames.size() > 1 && currentNames.every()
        List<String> choices = (hasMixedClasses ? [KEEP_CLASSES] : []) + AreaEdits.SUGGESTED_CLASSES + knownClassNames
        ComboBox<String> classBox = new ComboBox<>(FXCollections.observableArrayList(choices.unique()))
        classBox.editable = true
        classBox.maxWidth = Double.MAX_VALUE
        classBox.value = hasMixedClasses ? KEEP_CLASSES : currentNames.size() == 1 ? currentNames[0] : null

        Dialog<ButtonType> dialog = new Dialog<>(title: 'Teach the selected areas')
        dialog.initOwner(owner)
        String subject = areas.size() == 1 ? 'is the selected area' : "are the ${areas.size()} selected areas"
        dialog.dialogPane.content = new VBox(8,
                Controls.createLabel("What $subject? Choose a class, or type a new one."), classBox,
                Controls.createLabel('Retraining then finds similar tissue in every analysed image.'))
        dialog.dialogPane.buttonTypes.addAll(RETRAIN_BUTTON, STORE_BUTTON, ButtonType.CANCEL)
        for (ButtonType buttonType : [RETRAIN_BUTTON, STORE_BUTTON])
            dialog.dialogPane.lookupButton(buttonType).disableProperty().bind(classBox.editor.textProperty().isEmpty())
        dialog.onShown = { classBox.requestFocus() }

        ButtonType pressedButton = dialog.showAndWait().orElse(ButtonType.CANCEL)
        String text = classBox.editor.text?.trim()
        className = text == KEEP_CLASSES ? null : choices.find { it.equalsIgnoreCase(text) } ?: text
        shouldRetrain = pressedButton == RETRAIN_BUTTON
        pressedButton != ButtonType.CANCEL && text
    }
}
