// QuPath's startup script in window tests. It evaluates each line of standard input, a JSON request of
// tests/qupath_window.py, and writes response.json to the working directory.
import java.nio.file.Files
import java.nio.file.Path
import java.nio.file.StandardCopyOption
import org.codehaus.groovy.control.CompilerConfiguration
import qupath.lib.io.GsonTools

Thread.startDaemon('window-driver') {
    try {
        serveRequests()
    } catch (Throwable error) {
        error.printStackTrace()
    } finally {
        Runtime.runtime.halt(0) // Standard input also closes when the test process is killed.
    }
}

void serveRequests() {
    GroovyClassLoader loader = new GroovyClassLoader(getClass().classLoader)
    Class baseClass = loader.parseClass(new File(System.getenv('WINDOW_SCRIPT_DIRECTORY'), 'WindowScript.groovy'))
    CompilerConfiguration configuration = new CompilerConfiguration(scriptBaseClass: baseClass.name)
    baseClass.installHooks()
    System.in.eachLine('UTF-8') { String line ->
        Map request = GsonTools.instance.fromJson(line, Map)
        String response
        try {
            baseClass.deadlineNanos = System.nanoTime() + (long) (request.timeout * 1e9)
            Object value = new GroovyShell(loader, new Binding(request.variables), configuration).evaluate(request.code)
            baseClass.throwRecordedError()
            response = GsonTools.instance.toJson([value: baseClass.convertStrings(value)])
        } catch (Throwable error) {
            response = GsonTools.instance.toJson([error: baseClass.describeFailure(error)])
        }
        Path temporaryFile = Files.writeString(Path.of('response.tmp'), response)
        Files.move(temporaryFile, Path.of('response.json'), StandardCopyOption.ATOMIC_MOVE)
    }
}
