"""Starts QuPath's JVM through paquo on first use, and loads the plugin's classes into it."""

import os
import shlex
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from qulymph.errors import OutOfMemoryError, QulymphError, is_out_of_memory
from qulymph.filesystem import (
    compute_digest,
    compute_file_digest,
    create_temporary_directory,
    ensure_cached_files,
    get_cache_directory,
)

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_MIN_QUPATH_VERSION = (0, 6)


def get_resource_directory(name: str) -> Path:
    """Return `plugin` or `qupath_scripts`, from the installed package or the repository's root."""
    installed_directory = _PACKAGE_DIRECTORY / name
    if installed_directory.is_dir():
        return installed_directory
    return _PACKAGE_DIRECTORY.parents[1] / name


def find_qupath() -> Path:
    """Return the directory of the QuPath installation that paquo will start."""
    from paquo._config import settings, to_kwargs
    from paquo.jpype_backend import find_qupath as find_installation

    try:
        app_directory = Path(find_installation(**to_kwargs(settings)).app_dir)
    except (ValueError, OSError) as error:
        raise QulymphError(
            "QuPath was not found; install it from qupath.github.io, "
            "or set PAQUO_QUPATH_DIR to its directory."
        ) from error
    parent = app_directory.parent
    return parent.parent if parent.name in ("lib", "Contents") else parent


@cache
def start_qupath() -> str:
    """Start the JVM and return QuPath's version. A process cannot stop or restart its JVM."""
    qupath_directory = find_qupath()
    from paquo._config import settings, to_kwargs
    from paquo.jpype_backend import JClass, start_jvm

    options = to_kwargs(settings)
    java_options = options["java_opts"] or []
    if isinstance(java_options, str):
        java_options = shlex.split(java_options)
    # Java would shrink the main thread's stack, and deep recursion would then crash Python.
    options["java_opts"] = ["-Xss16m", *java_options]
    try:
        version = str(start_jvm(finder_kwargs=options) or "0.0")
    except (OSError, RuntimeError) as error:
        raise QulymphError(
            f"The Java in {qupath_directory} does not start; install a QuPath built for the same "
            "CPU architecture as this Python."
        ) from error
    # On macOS, creating the first image would otherwise block on a UI thread that does not exist.
    JClass("java.lang.System").setProperty("java.awt.headless", "true")
    if tuple(int(part) for part in version.split(".")[:2]) < _MIN_QUPATH_VERSION:
        raise QulymphError(f"{qupath_directory} is QuPath {version}; install QuPath 0.6 or later.")
    # This import enables QuPath's verbose log, so it must precede disabling that.
    import paquo.projects  # noqa: F401

    root_logger = JClass("org.slf4j.LoggerFactory").getLogger("ROOT")
    root_logger.setLevel(JClass("ch.qos.logback.classic.Level").OFF)
    return version


def load_java_class(name: str) -> Any:
    """Return the Java class with the fully qualified `name`, starting the JVM if necessary."""
    start_qupath()
    from paquo.jpype_backend import JClass

    return JClass(name)


def load_plugin_class(name: str) -> Any:
    """Return a class of plugin/qulymph/core, so that a batch runs the same code as the menu."""
    class_loader = _create_plugin_class_loader()
    from paquo.jpype_backend import JClass

    return JClass(class_loader.loadClass(f"qulymph.core.{name}"))


def to_java_path(path: Path) -> Any:
    """Return `path` as an absolute `java.nio.file.Path`."""
    return load_java_class("java.io.File")(str(path.absolute())).toPath()


@contextmanager
def translate_java_errors(subject: object) -> Iterator[None]:
    """Re-raise Java exceptions as `QulymphError`. `subject` names what was being processed.

    A `QulymphException` keeps its message, which is written for users. Others get a remedy added.
    """
    try:
        yield
    except load_java_class("java.lang.Throwable") as error:
        if is_out_of_memory(error):
            raise OutOfMemoryError(subject) from error
        message = " ".join(str(error.getMessage() or error).split())
        if str(error.getClass().getSimpleName()) != "QulymphException":
            message = f"QuPath failed on {subject} ({message}); check that QuPath itself opens it."
        raise QulymphError(message) from error


def compile_plugin(jar_path: Path, packages: list[str], resources: dict[str, str]) -> None:
    """Compile the plugin's `packages` into a jar, and add `resources` (text by path in the jar).

    QuPath's own Groovy compiles them, so users need no compiler and the versions match.
    """
    with create_temporary_directory(jar_path) as build_directory:
        class_directory = build_directory / "classes"
        configuration = load_java_class("org.codehaus.groovy.control.CompilerConfiguration")()
        configuration.setSourceEncoding("UTF-8")
        configuration.setTargetDirectory(str(class_directory))
        # Call-site caching warms up in half the time of invokedynamic.
        java_false = load_java_class("java.lang.Boolean").FALSE
        configuration.getOptimizationOptions().put("indy", java_false)
        # Without invokedynamic, Groovy 5.0 emits a fast path for primitives that miscompiles a
        # `return` inside try/finally: it reads the block's local variables as properties.
        configuration.getOptimizationOptions().put("int", java_false)
        unit = load_java_class("org.codehaus.groovy.control.CompilationUnit")(configuration)
        for source_path in _list_source_files(packages):
            unit.addSource(to_java_path(source_path).toFile())
        with translate_java_errors("the plugin's source"):
            unit.compile()
        archive_path = shutil.make_archive(str(build_directory / "plugin"), "zip", class_directory)
        with zipfile.ZipFile(archive_path, "a") as archive:
            for name, text in resources.items():
                archive.writestr(name, text)
        if os.name == "nt" and jar_path.exists():  # Windows cannot replace a jar that is open.
            shutil.copyfile(archive_path, jar_path)
        else:
            Path(archive_path).replace(jar_path)


def _list_source_files(packages: list[str]) -> list[Path]:
    plugin_directory = get_resource_directory("plugin")
    return [
        source_path
        for package in packages
        for source_path in sorted((plugin_directory / package).glob("*.groovy"))
    ]


@cache
def _create_plugin_class_loader() -> Any:
    """Return a class loader for the core package, which is compiled once per source version."""
    packages = ["qulymph/core"]
    source_digests = [compute_file_digest(path) for path in _list_source_files(packages)]
    jar_name = f"{compute_digest(start_qupath(), source_digests)}.jar"
    jar_path = get_cache_directory() / "plugin" / jar_name
    ensure_cached_files(
        [jar_path], lambda directory: compile_plugin(directory / jar_name, packages, {})
    )
    parent_loader = load_java_class("qupath.lib.io.PathIO").class_.getClassLoader()
    urls = load_java_class("java.net.URL")[:]([to_java_path(jar_path).toUri().toURL()])
    return load_java_class("java.net.URLClassLoader")(urls, parent_loader)
