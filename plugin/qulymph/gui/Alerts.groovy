package qulymph.gui

import javafx.scene.control.Alert
import javafx.scene.control.ButtonType
import javafx.scene.control.CheckBox
import javafx.scene.control.Label
import javafx.scene.control.TextArea
import javafx.scene.layout.Region
import javafx.scene.layout.VBox
import org.slf4j.LoggerFactory
import qulymph.core.Backend
import qulymph.core.QulymphException
import qupath.fx.dialogs.Dialogs
import qupath.lib.gui.QuPathGUI

/** Message, error and choice dialogs. Call on the UI thread. */
class Alerts {
    /** A longer message is shown in a scrolling text area, so that the dialog fits a laptop's screen. */
    private static final int MAX_LABEL_LENGTH = 1500
    private static final int MAX_LABEL_LINE_COUNT = 24

    /** Calls `action`, and shows any error that it throws in a dialog. */
    static void runReportingErrors(Closure action) {
        try {
            action()
        } catch (QulymphException error) {
            showAlert(Alert.AlertType.ERROR, error.message)
        } catch (Throwable error) {
            LoggerFactory.getLogger(Alerts).error('qulymph failed', error)
            showAlert(Alert.AlertType.ERROR, Backend.describeUnexpectedError(error))
        }
    }

    /** Shows a check box for each of `classNames`. Returns the ticked ones, or null if the user cancels. */
    static List<String> promptForClasses(
            String title, String prompt, List<String> classNames, List<String> initialSelection = []) {
        List<CheckBox> checkBoxes = classNames.collect {
            new CheckBox(text: it, mnemonicParsing: false, selected: it in initialSelection)
        }
        VBox form = new VBox(8, new Label(prompt))
        form.children.addAll(checkBoxes)
        Dialogs.showConfirmDialog(title, form) ? checkBoxes.findAll { it.selected }*.text : null
    }

    /** Shows `message` in a dialog, without waiting for it to close. */
    static void showAlert(Alert.AlertType type, String message) {
        Alert alert = new Alert(type, message, ButtonType.OK)
        alert.initOwner(QuPathGUI.getInstance().getStage())
        alert.title = 'qulymph'
        alert.headerText = null
        alert.dialogPane.prefWidth = 600
        alert.dialogPane.minHeight = Region.USE_PREF_SIZE
        if (message.length() > MAX_LABEL_LENGTH || message.readLines().size() > MAX_LABEL_LINE_COUNT)
            alert.dialogPane.content = new TextArea(text: message, editable: false, wrapText: true, prefRowCount: 20)
        alert.show()
    }
}
