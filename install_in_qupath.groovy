/*
 * Installs qulymph: drop this file on QuPath, then press Run.
 * Leave it in the directory that you downloaded. Running it again upgrades qulymph.
 */
import groovy.transform.Field
import java.nio.file.Files
import java.nio.file.Path
import java.security.MessageDigest
import qupath.fx.dialogs.Dialogs
import qupath.fx.utils.FXUtils
import qupath.lib.gui.QuPathGUI
import qupath.lib.gui.prefs.PathPrefs

@Field final boolean isWindows = System.getProperty('os.name').startsWith('Windows')
@Field final boolean isMac = System.getProperty('os.name').startsWith('Mac')
@Field final boolean hasWindow = QuPathGUI.getInstance() != null
@Field final Path installDirectory =
        Path.of(System.getenv('QULYMPH_HOME') ?: System.getProperty('user.home') + '/.qulymph').toAbsolutePath()

/** Returns the directory of the running QuPath, as PAQUO_QUPATH_DIR expects it. */
Path findQuPathDirectory() {
    Path jarDirectory = Path.of(QuPathGUI.protectionDomain.codeSource.location.toURI()).parent
    isWindows ? jarDirectory.parent : jarDirectory.parent.parent
}

/** Runs `command` and prints its output. On failure, throws an IOException with the last lines of output. */
void runCommand(List command) {
    ProcessBuilder builder = new ProcessBuilder(command*.toString()).redirectErrorStream(true)
    builder.environment().putAll(
            PAQUO_QUPATH_DIR: findQuPathDirectory().toString(),
            PYTHONUTF8: '1',
            UV_PYTHON_INSTALL_DIR: installDirectory.resolve('runtimes').toString())
    Process process = builder.start()
    List<String> outputLines = []
    try {
        process.inputStream.eachLine('UTF-8') { String line ->
            println line
            outputLines << line
        }
        if (process.waitFor() != 0)
            throw new IOException(outputLines.findAll().takeRight(3).join('\n'))
    } finally {
        process.destroy()
    }
}

/** Returns the command of an installed Python `version` that can create a virtual environment, or null. */
List<String> findPythonCommand(String version) {
    List<List<String>> candidates = [['python' + version], ['python'], ['py', '-' + version]]
    if (!isMac) // On macOS, running python3 would prompt the user to install Xcode.
        candidates.add(0, ['python3'])
    // The Microsoft Store's Python, in WindowsApps, cannot start Java.
    String checkCode = 'import sys, venv, ensurepip; ' +
            "sys.exit(not sys.version.startswith('$version.') or 'WindowsApps' in sys.executable)"
    candidates.find { List<String> command ->
        try {
            new ProcessBuilder(command + ['-c', checkCode]).start().waitFor() == 0
        } catch (IOException ignored) {
            false
        }
    }
}

/** Downloads uv, which installs its own Python, and returns its path. The property qulymph.uv sets a mirror. */
Path downloadUv() {
    String architecture = System.getProperty('os.arch') == 'aarch64' ? 'aarch64' : 'x86_64'
    String suffix = isWindows ? 'pc-windows-msvc.zip' : isMac ? 'apple-darwin.tar.gz' : 'unknown-linux-gnu.tar.gz'
    String archiveName = "uv-$architecture-$suffix"
    String releaseUrl = System.getProperty('qulymph.uv', 'https://github.com/astral-sh/uv/releases/latest/download')
    byte[] archive = URI.create("$releaseUrl/$archiveName").toURL().bytes
    String checksum = MessageDigest.getInstance('SHA-256').digest(archive).encodeHex().toString()
    if (!URI.create("$releaseUrl/${archiveName}.sha256").toURL().text.startsWith(checksum))
        throw new IOException('The download of uv is corrupt: its SHA-256 checksum does not match.')
    Path uvDirectory = Files.createDirectories(installDirectory.resolve('uv'))
    Path archiveFile = Files.write(uvDirectory.resolve(archiveName), archive)
    runCommand(['tar', '-xf', archiveFile, '-C', uvDirectory] + (isWindows ? [] : ['--strip-components=1']))
    uvDirectory.resolve(isWindows ? 'uv.exe' : 'uv')
}

/** Returns the text of the confirmation dialog, which lists every download. */
String describeInstallation(boolean needsPython) {
    String location = System.getenv('QULYMPH_HOME') ?: '.qulymph in your home directory'
    List<String> downloads = [
            "- PyTorch and other Python packages (${isWindows || isMac ? 'about 0.5 GB' : 'about 3 GB'})",
            '- later, when you first train or use a model, an image encoder from huggingface.co (47 MB)']
    if (needsPython)
        downloads.add(0, '- uv and Python, from github.com (about 60 MB)')
    "qulymph will be installed in ${location}. This downloads:\n\n${downloads.join('\n')}\n\n" +
            'It takes some minutes. No slide ever leaves this computer.'
}

/** Installs `sourceDirectory` in a virtual environment and returns its Python. A null `pythonCommand` uses uv. */
Path installPackage(Path sourceDirectory, String version, List<String> pythonCommand) {
    // A virtual environment cannot change its Python version, so each version has its own.
    Path environment = installDirectory.resolve('python' + version)
    Path python = environment.resolve(isWindows ? 'Scripts/python.exe' : 'bin/python')
    if (pythonCommand) {
        runCommand(pythonCommand + ['-m', 'venv', environment])
        runCommand([python, '-m', 'pip', 'install', '--quiet', '--upgrade', 'pip'])
        runCommand([python, '-m', 'pip', 'install', sourceDirectory])
    } else {
        Path uv = downloadUv()
        runCommand([uv, 'venv', '--allow-existing', '--python', version, environment])
        runCommand([uv, 'pip', 'install', '--python', python, '--reinstall-package', 'qulymph', sourceDirectory])
    }
    python
}

/** Sets QuPath's user directory if it has none. The running QuPath would overwrite another process's setting. */
void ensureUserDirectory() {
    if (PathPrefs.userPathProperty().get())
        return
    Path userDirectory = PathPrefs.getDefaultQuPathUserDirectory()
    Files.createDirectories(userDirectory.resolve('extensions'))
    Closure savePreference = {
        PathPrefs.userPathProperty().set(userDirectory.toString())
        PathPrefs.savePreferences()
    }
    if (hasWindow)
        FXUtils.callOnApplicationThread(savePreference)
    else
        savePreference()
}

try {
    Path sourceDirectory = Path.of(getProperty('qupath.script.file') as String).toAbsolutePath().parent
    if (['pyproject.toml', '.python-version'].any { !Files.exists(sourceDirectory.resolve(it)) }) {
        throw new IOException('This script is not in the qulymph directory. ' +
                'Unpack the whole download, and drop the script from there.')
    }
    // The version is pinned, since a newer Python would have to compile some dependencies.
    String version = Files.readString(sourceDirectory.resolve('.python-version')).trim()
    List<String> pythonCommand = findPythonCommand(version)
    String description = describeInstallation(pythonCommand == null)
    println description
    if (hasWindow && !Dialogs.showConfirmDialog('Install qulymph', description))
        return

    Path python = installPackage(sourceDirectory, version, pythonCommand)
    ensureUserDirectory()
    runCommand([python, '-P', '-m', 'qulymph', 'install'])
    if (hasWindow) {
        Dialogs.showMessageDialog(
                'Install qulymph', 'qulymph is installed. Start QuPath again, and look under Extensions > qulymph.')
    }
} catch (IOException error) {
    if (!hasWindow)
        throw error
    Dialogs.showErrorMessage('Install qulymph', "qulymph could not be installed:\n\n$error.message\n\n" +
            'Check the internet connection and the free disk space, then run this script again.')
}
