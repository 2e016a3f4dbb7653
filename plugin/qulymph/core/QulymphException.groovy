package qulymph.core

/** An error in the input or the installation. Its message is shown to the user unchanged. */
class QulymphException extends RuntimeException {
    QulymphException(String message, Throwable cause = null) { super(message, cause) }
}
