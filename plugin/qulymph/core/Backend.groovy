package qulymph.core

import java.nio.charset.StandardCharsets
import java.nio.file.Path
import java.util.concurrent.CancellationException
import java.util.concurrent.TimeUnit
import java.util.concurrent.locks.ReentrantLock
import org.slf4j.LoggerFactory
import qupath.lib.io.GsonTools

/**
 * The client of the Python process (backend/server.py), which exchanges `Protocol` messages over its standard streams.
 * The process stays alive between requests, since starting it takes longer than analysing a small selection.
 */
class Backend {
    public static final String BUSY_MESSAGE = 'qulymph is still working; wait for it to finish, or cancel it.'
    public static final Closure IGNORE_PROGRESS = { String stage, int done, int total -> }
    private static final int LOCK_TIMEOUT_SECONDS = 5
    private static final ReentrantLock REQUEST_LOCK = new ReentrantLock()

    private static volatile Process process
    /** The process that last completed the handshake. */
    private static Process verifiedProcess
    private static volatile boolean isCancelled
    private static volatile String lastStderrLine = ''

    /**
     * Sends `request` and returns its response. Throws `QulymphException` for an `ErrorResponse`.
     *
     * `progress` receives the stage name, the completed step count and the total step count.
     * `handleCallback` receives each `Callback` and returns its value. Both run on the calling thread.
     */
    static Response sendRequest(Request request, Closure progress = IGNORE_PROGRESS, Closure handleCallback = null) {
        if (!REQUEST_LOCK.tryLock(LOCK_TIMEOUT_SECONDS, TimeUnit.SECONDS))
            throw new QulymphException(BUSY_MESSAGE)
        boolean isAnswered = false
        try {
            isCancelled = false
            Process python = getOrStartProcess()
            if (!python.is(verifiedProcess)) {
                requireSuccess(exchangeMessages(python, new HandshakeRequest(Protocol.VERSION), progress, null))
                verifiedProcess = python
            }
            Response response = exchangeMessages(python, request, progress, handleCallback)
            isAnswered = true
            return requireSuccess(response)
        } catch (IOException error) {
            if (isCancelled)
                throw new CancellationException()
            String cause = lastStderrLine ?: 'perhaps out of memory'
            throw new QulymphException("qulymph's Python stopped unexpectedly ($cause); " +
                    'try again, then use Extensions > qulymph > Check the set-up.', error)
        } finally {
            if (!isAnswered) // Otherwise the next request would read this one's response.
                stop()
            REQUEST_LOCK.unlock()
        }
    }

    /** Starts Python unless it is running, without waiting, so that its warm-up precedes the next request. */
    static void startInBackground() {
        if (!REQUEST_LOCK.tryLock())
            return
        try {
            getOrStartProcess()
        } finally {
            REQUEST_LOCK.unlock()
        }
    }

    /** Returns the settings that the installer (qupath/installer.py) wrote into the plugin's jar. */
    static Map readSettings() {
        GsonTools.getInstance().fromJson(Backend.getResource('/qulymph/backend.json').getText('UTF-8'), Map)
    }

    /** Returns the report of `qulymph doctor`. */
    static String checkInstallation() { (sendRequest(new DoctorRequest()) as MessageResponse).message() }

    /** Kills Python and its child processes, which cancels the current request. Completed tiles stay cached. */
    static void stop() {
        isCancelled = true
        Process python = process
        process = null
        python?.descendants()?.forEach { it.destroyForcibly() }
        python?.destroyForcibly()
    }

    private static Response exchangeMessages(Process python, Request request, Closure progress, Closure handleCallback) {
        writeMessage(python, request)
        while (true) {
            Message message = readMessage(python)
            if (message instanceof Response)
                return message
            if (message instanceof ProgressEvent)
                progress(message.stage(), message.done(), message.total())
            else if (message instanceof WarningEvent)
                Hosts.current.showWarnings(message.warnings())
            else
                writeMessage(python, answerCallback((Callback) message, handleCallback))
        }
    }

    /** A failure is returned to Python, which decides whether the other images continue. */
    private static Message answerCallback(Callback callback, Closure handleCallback) {
        try {
            return new CallbackResult(handleCallback(callback))
        } catch (CancellationException | InterruptedException cancellation) {
            throw cancellation
        } catch (QulymphException error) {
            return new CallbackError(error.message)
        } catch (Exception error) {
            LoggerFactory.getLogger(Backend).error('qulymph failed', error)
            return new CallbackError(describeUnexpectedError(error))
        }
    }

    /** Returns the user's message for an error that is not a `QulymphException`, and that has been logged. */
    static String describeUnexpectedError(Throwable error) {
        "Something went wrong ($error); View > Show log has the details."
    }

    private static Response requireSuccess(Response response) {
        if (response instanceof ErrorResponse)
            throw new QulymphException(response.error())
        response
    }

    private static void writeMessage(Process python, Message message) {
        Writer writer = python.outputWriter(StandardCharsets.UTF_8)
        writer.write(Protocol.encodeMessage(message) + '\n')
        writer.flush()
    }

    private static Message readMessage(Process python) {
        String line = python.inputReader(StandardCharsets.UTF_8).readLine()
        if (line == null || isCancelled) // After a kill, buffered lines are obsolete and may be incomplete.
            throw new EOFException()
        Protocol.decodeMessage(line)
    }

    /** Returns the running QuPath's directory if its jars are in `app`, `lib/app` or `Contents/app`, else null. */
    private static Path findQuPathDirectory() {
        URI jarUri = GsonTools.protectionDomain.codeSource.location.toURI()
        Path jarDirectory = new File(jarUri.schemeSpecificPart).toPath().parent
        if (jarDirectory.fileName.toString() != 'app')
            return null
        Path parent = jarDirectory.parent
        parent.fileName?.toString() in ['lib', 'Contents'] ? parent.parent : parent
    }

    private static Process getOrStartProcess() {
        Process python = process
        python?.isAlive() ? python : startProcess()
    }

    private static Process startProcess() {
        Map settings = readSettings()
        // An argument list, not a command line, so that spaces and accents in the path need no quoting.
        ProcessBuilder builder = new ProcessBuilder(settings.python as String, '-P', '-m', 'qulymph', 'serve')
        // QuPath may have been upgraded or moved since the installation.
        Path qupathDirectory = findQuPathDirectory()
        if (qupathDirectory != null)
            builder.environment().put('PAQUO_QUPATH_DIR', qupathDirectory.toString())
        settings.environment.each { name, value -> builder.environment().putIfAbsent(name, value) }
        lastStderrLine = ''
        Process python
        try {
            python = builder.start()
        } catch (IOException error) {
            throw new QulymphException(
                    "qulymph's Python is no longer at ${settings.python}; run the qulymph installer again.", error)
        }
        process = python
        Thread.startDaemon('qulymph-log') { forwardStderr(python) }
        python
    }

    private static void forwardStderr(Process python) {
        try {
            python.errorReader(StandardCharsets.UTF_8).eachLine { String line ->
                lastStderrLine = line
                LoggerFactory.getLogger(Backend).warn('{}', line)
            }
        } catch (IOException ignored) {
            // The process was killed.
        }
    }
}
