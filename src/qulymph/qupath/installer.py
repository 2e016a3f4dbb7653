"""Installation of the extension jar and example scripts in QuPath's user directory."""

import json
import os
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

from qulymph.cells.colours import CLASS_COLOURS
from qulymph.filesystem import compute_digest, compute_file_digest, write_atomically
from qulymph.qupath.jvm import compile_plugin, find_qupath, get_resource_directory, load_java_class

_BACKEND_RESOURCE = "qulymph/backend.json"
_SERVICE_RESOURCE = "META-INF/services/qupath.lib.gui.extensions.QuPathExtension"
_SCRIPT_DIGESTS_FILE = ".installed"
"""Lists the digests of the installed scripts, by which unedited ones are recognised."""
_PREFERENCES_CLASS = "qupath.lib.gui.prefs.PathPrefs"


def get_user_directory() -> Path | None:
    """Return the directory in which QuPath looks for extensions, or None if none is configured."""
    configured_path = load_java_class(_PREFERENCES_CLASS).userPathProperty().get()
    return Path(str(configured_path)) if configured_path else None


def ensure_user_directory() -> Path:
    """Create and return QuPath's user directory, configuring the default one if there is none."""
    preferences = load_java_class(_PREFERENCES_CLASS)
    configured_directory = get_user_directory()
    directory = configured_directory or Path(str(preferences.getDefaultQuPathUserDirectory()))
    directory.mkdir(parents=True, exist_ok=True)
    if not configured_directory:
        preferences.userPathProperty().set(load_java_class("java.lang.String")(str(directory)))
        preferences.savePreferences()
    return directory


def _get_jar_path(user_directory: Path) -> Path:
    return user_directory / "extensions" / "qulymph.jar"


def _get_script_directory(user_directory: Path) -> Path:
    return user_directory / "scripts" / "qulymph"


def _compute_source_digest() -> str:
    sources = sorted(get_resource_directory("plugin").rglob("*.groovy"))
    return compute_digest([compute_file_digest(source) for source in sources])


def is_extension_current(user_directory: Path) -> bool:
    """Return whether the installed jar has this version's source and starts this interpreter."""
    try:
        with zipfile.ZipFile(_get_jar_path(user_directory)) as jar:
            backend = json.loads(jar.read(_BACKEND_RESOURCE))
        return (backend["python"], backend["source"]) == (sys.executable, _compute_source_digest())
    except OSError, KeyError, ValueError, zipfile.BadZipFile:
        return False


def _build_backend_environment() -> dict[str, str]:
    """Return the backend's variables: a QuPath started from a desktop icon inherits none."""
    environment = {
        name: str(Path(path).absolute())
        for name in ("QULYMPH_HOME", "HF_HOME")
        if (path := os.environ.get(name))
    }
    return environment | {"PAQUO_QUPATH_DIR": str(find_qupath().absolute()), "PYTHONUTF8": "1"}


def _remove_unedited_scripts(script_directory: Path) -> None:
    digests_file = script_directory / _SCRIPT_DIGESTS_FILE
    if not digests_file.exists():
        return
    installed_digests = digests_file.read_text().split()
    for script in script_directory.glob("*.groovy"):
        if compute_file_digest(script) in installed_digests:
            script.unlink()
    digests_file.unlink()


def _install_scripts(script_directory: Path) -> None:
    _remove_unedited_scripts(script_directory)
    digests = []
    for script in get_resource_directory("qupath_scripts").glob("*.groovy"):
        digests.append(compute_file_digest(script))
        if not (script_directory / script.name).exists():
            write_atomically(script_directory / script.name, script.read_bytes())
    write_atomically(script_directory / _SCRIPT_DIGESTS_FILE, " ".join(digests).encode())


def add_extension(user_directory: Path) -> Path:
    """Compile the jar, install the scripts except over edited ones, and return the jar's path."""
    backend = {
        "python": sys.executable,
        "environment": _build_backend_environment(),
        "source": _compute_source_digest(),
        "classColours": CLASS_COLOURS,
    }
    resources = {
        _BACKEND_RESOURCE: json.dumps(backend),
        _SERVICE_RESOURCE: "qulymph.gui.QulymphExtension\n",
        "META-INF/MANIFEST.MF": f"Implementation-Version: {version('qulymph')}\n",
    }
    jar_path = _get_jar_path(user_directory)
    compile_plugin(jar_path, ["qulymph/core", "qulymph/gui"], resources)
    _install_scripts(_get_script_directory(user_directory))
    return jar_path


def remove_extension(user_directory: Path) -> bool:
    """Delete the jar and the unedited scripts, and return whether the jar existed."""
    script_directory = _get_script_directory(user_directory)
    _remove_unedited_scripts(script_directory)
    if script_directory.is_dir() and not any(script_directory.iterdir()):
        script_directory.rmdir()
    jar_path = _get_jar_path(user_directory)
    was_installed = jar_path.exists()
    jar_path.unlink(missing_ok=True)
    return was_installed
