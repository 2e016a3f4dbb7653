"""Access to a project that no QuPath has open. Every file is replaced atomically."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import msgspec

from qulymph.data.annotations import Annotation
from qulymph.errors import QulymphError
from qulymph.filesystem import write_atomically
from qulymph.qupath.entries import ProjectEntry, read_entries, read_project
from qulymph.qupath.gateway import Callback, ImageGateway
from qulymph.qupath.jvm import load_plugin_class, start_qupath, to_java_path, translate_java_errors
from qulymph.storage.transfer import read_import_manifest

_CLASSES_FILE = "classifiers/classes.json"


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2, ensure_ascii=False).encode(), durable=True)


class ClosedProject:
    """A context manager that holds a project's lock, excluding other batches and QuPath windows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._java_entries: dict[str, Any] = {}

    def __enter__(self) -> Self:
        start_qupath()
        from paquo.projects import QuPathProject

        self._read_classes()  # A corrupt file must stop the batch before it changes any image.
        with translate_java_errors(self.path):
            project_directory = to_java_path(self.path.parent)
            self._lock = load_plugin_class("ProjectLock").acquireExclusive(project_directory)
            try:
                # Read-only, because neither paquo nor QuPath saves atomically.
                self._project = QuPathProject(self.path.absolute(), mode="r")
            except BaseException:
                self._lock.close()
                raise
        self._java_entries = {image.entry_id: image.java_object for image in self._project.images}
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def create_gateway(self, entry: ProjectEntry) -> ImageGateway:
        """Return a gateway to the saved objects of `entry`."""
        java_gateway = load_plugin_class("ImageGateway")()
        java_gateway.setEntry(self._java_entries[entry.entry_id])

        def send_callback(callback: Callback) -> Any:
            encoded_callback = json.dumps(msgspec.to_builtins(callback))
            with translate_java_errors(entry.name):
                encoded_result = str(java_gateway.handleEncodedCallback(encoded_callback))
            return json.loads(encoded_result).get("value")

        return ImageGateway(entry.entry_id, send_callback)

    def read_all_annotations(self) -> dict[str, list[Annotation]]:
        """Return every image's TMA cores and user-created areas, by entry ID."""
        return {
            entry.entry_id: self.create_gateway(entry).get_annotations()
            for entry in read_entries(self.path)
        }

    def register_results(self, results: Sequence[tuple[ProjectEntry, Path]]) -> None:
        """Add the classes and entry metadata of each (entry, results directory) to the project.

        The project's files are read again, so that other changes to them are kept.
        """
        classes = []
        metadata_by_entry = {}
        for entry, directory in results:
            manifest = read_import_manifest(directory)
            classes += [*manifest["cellTypes"], *manifest["otherClasses"]]
            # The results of a selection do not describe the whole image.
            if directory == entry.get_results_directory(self.path):
                metadata_by_entry[entry.entry_id] = manifest["metadata"]
        self._add_classes(classes)
        self._replace_metadata(metadata_by_entry)

    def _replace_metadata(self, metadata_by_entry: dict[str, dict[str, str]]) -> None:
        is_managed_name = load_plugin_class("AnalysisResults").isManagedName
        content = read_project(self.path)
        is_changed = False
        for image in content["images"]:
            managed_metadata = metadata_by_entry.get(str(image["entryID"]))
            if managed_metadata is None:
                continue
            previous = image.get("metadata") or {}
            user_metadata = {key: previous[key] for key in previous if not is_managed_name(key)}
            image["metadata"] = user_metadata | managed_metadata
            is_changed |= image["metadata"] != previous
        if is_changed:
            _write_json(self.path, content)

    def _read_classes(self) -> tuple[dict[str, Any], set[str]]:
        """Return the content of classes.json, and the class names in it."""
        path = self.path.parent / _CLASSES_FILE
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {"pathClasses": []}
            return content, {path_class["name"] for path_class in content["pathClasses"]}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise QulymphError(
                f"{path} is damaged ({error!r}); save the project in QuPath to write it again."
            ) from error

    def _add_classes(self, classes: list[dict[str, Any]]) -> None:
        """Append the classes that classes.json lacks. The first colour given for a name is used."""
        content, existing_names = self._read_classes()
        new_colours: dict[str, list[int]] = {}
        for path_class in classes:
            if path_class["name"] not in existing_names:
                new_colours.setdefault(path_class["name"], path_class["colour"])
        if not new_colours:
            return
        for name, rgb in new_colours.items():
            argb = int.from_bytes(bytes([255, *rgb]), signed=True)
            content["pathClasses"].append({"name": name, "color": argb})
        _write_json(self.path.parent / _CLASSES_FILE, content)
