"""A real QuPath window on a virtual X display, in which tests evaluate Groovy."""

import json
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from qupath_helpers import GROOVY_IMPORTS, run_groovy

_SCRIPT_DIRECTORY = Path(__file__).parent / "plugin" / "window"
_SCREEN_SIZE = "1366x768"
"""That of a small laptop."""
_IMPORTS = f"""{GROOVY_IMPORTS}
import javafx.scene.control.*
import javafx.scene.input.KeyCode
import qulymph.core.*
import qulymph.gui.*
"""
_SET_PREFERENCES = """
    import qupath.lib.gui.prefs.PathPrefs
    PathPrefs.autoUpdateCheckProperty().set(PathPrefs.AutoUpdateType.NONE)
    PathPrefs.showStartupMessageProperty().set(false)
    PathPrefs.showLicenseMessageOnStartupProperty().set(false)
    PathPrefs.imageTypeSettingProperty().set(PathPrefs.ImageTypeSetting.NONE)
    PathPrefs.savePreferences()
"""


class QuPathWindow:
    """The client of driver.groovy. Scripts can call the methods of WindowScript.groovy."""

    def __init__(self, process, directory):
        self._process = process
        self._response_path = directory / "response.json"
        self._log_path = directory / "qupath.log"

    def run(self, code, timeout=300, **variables):
        """Evaluate `code` off the UI thread. `variables` and the result pass through JSON."""
        request = {"code": _IMPORTS + code, "variables": variables, "timeout": timeout}
        self._process.stdin.write(json.dumps(request, default=str) + "\n")
        self._process.stdin.flush()
        # The driver reports its own timeout, with more detail.
        deadline = time.monotonic() + timeout + 30
        while not self._response_path.exists():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self._process.kill()
                raise AssertionError(f"QuPath did not respond:\n{self._log_path.read_text()}")
            time.sleep(0.05)
        response = json.loads(self._response_path.read_bytes())
        self._response_path.unlink()
        if "error" in response:
            raise AssertionError(response["error"])
        return response.get("value")

    def open_project(self, project_path, image_index=0):
        """Open a project and, unless `image_index` is None, one of its images."""
        self.run("openProject(path)", path=project_path)
        if image_index is not None:
            self.run(f"openImage({image_index})")

    def save_screenshot(self, path):
        """Write a PNG of the entire screen."""
        self.run("saveScreenshot(path)", path=path)


@contextmanager
def _start_process(command, **options):
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def open_window(directory):
    """Start Xvfb and QuPath, with the installed plugin, and yield the `QuPathWindow`."""
    run_groovy(_SET_PREFERENCES)
    with ExitStack() as stack:
        log_file = stack.enter_context((directory / "qupath.log").open("w"))
        # Xvfb chooses a free display and prints its number.
        command = f"Xvfb -displayfd 1 -screen 0 {_SCREEN_SIZE}x24 -nolisten tcp -noreset"
        server = stack.enter_context(
            _start_process(command.split(), stdout=subprocess.PIPE, stderr=log_file)
        )
        driver_option = f"-Dqupath.startup.script={_SCRIPT_DIRECTORY / 'driver.groovy'}"
        environment = os.environ | {
            "DISPLAY": f":{server.stdout.readline().strip()}",
            "WINDOW_SCRIPT_DIRECTORY": str(_SCRIPT_DIRECTORY),
            "_JAVA_OPTIONS": f"{os.environ.get('_JAVA_OPTIONS', '')} {driver_option}",
        }
        process = stack.enter_context(
            _start_process(
                [Path(os.environ["PAQUO_QUPATH_DIR"], "bin", "QuPath"), "--quiet=true"],
                cwd=directory,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
            )
        )
        window = QuPathWindow(process, directory)
        window.run("maximiseWindow()")
        log = (directory / "qupath.log").read_text()
        assert "Error loading extension" not in log, log
        yield window
