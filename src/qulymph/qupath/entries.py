"""Reading the entries of a QuPath project file, and opening their images in QuPath's frame.

The JVM starts only for an image that no native reader reproduces.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qulymph.errors import QulymphError
from qulymph.filesystem import require_file
from qulymph.qupath.builder_readers import open_builder
from qulymph.qupath.builders import Builder, get_file_builder, get_stored_mpp
from qulymph.qupath.uris import locate_file, parse_file_uri
from qulymph.slides.readers.ome_zarr import find_zarr_root
from qulymph.slides.readers.registry import is_zarr_directory
from qulymph.slides.slide import Slide, resolve_mpp
from qulymph.storage.results import read_summary
from qulymph.storage.settings import record_project_directories

_entry_override: ContextVar[tuple[Path, list[dict[str, Any]]] | None] = ContextVar(
    "entry_override", default=None
)
"""The project path and the image records that `override_entries` has set."""


def get_analysed_plane(summary: Mapping[str, Any] | None) -> int | None:
    """Return the `z_index` of a result, or None if there is none or its image is no Z-stack."""
    if summary is None:
        return None
    z_index: int | None = summary.get("made_by", {}).get("settings", {}).get("z_index")
    return z_index


def find_analysed_plane(results_directory: Path) -> int | None:
    """Return the plane of an image's full-image result, or else of its latest selection."""
    summary = read_summary(results_directory) or read_summary(results_directory / "selection")
    return get_analysed_plane(summary)


@dataclass
class ProjectEntry:
    """One image of a QuPath project."""

    name: str
    builder: Builder
    metadata: dict[str, str]
    entry_id: str = ""
    project_directories: Sequence[Path] = ()
    """The project's earlier directories, followed by its current one."""
    z_index: int | None = None
    """The plane of a Z-stack; by default the one last analysed, or else the sharpest."""

    @property
    def slide_path(self) -> Path:
        """The image's file. One that moved with its project is found by its relative path."""
        uri = get_file_builder(self.builder).get("uri")
        if uri is None:
            raise QulymphError(f"{self.name} is made of several images; analyse each separately.")
        path = locate_file(parse_file_uri(uri), self.project_directories)
        return find_zarr_root(path) or path

    @property
    def declared_mpp(self) -> tuple[float, float] | None:
        """The x and y pixel size stored with the entry, which the user can edit in QuPath."""
        return get_stored_mpp(self.builder)

    def _select_plane(self) -> int | None:
        if self.z_index is not None or not (self.project_directories and self.entry_id):
            return self.z_index
        project_path = self.project_directories[-1] / "project.qpproj"
        return find_analysed_plane(self.get_results_directory(project_path))

    def open_slide(
        self, mpp_override: float | None = None, default_mpp: float | None = None
    ) -> Slide:
        """Open the image with the entry's crop, rotation and calibration.

        The parameters are those of `qulymph.open_slide`.
        """
        path = self.slide_path
        if not is_zarr_directory(path):
            require_file(path)
        image = open_builder(self.builder, path, self._select_plane())
        mpp = resolve_mpp(mpp_override, image.mpp, default_mpp)
        slide = Slide(path, image.reader, image.frame, mpp, image.equivalent_views)
        slide.declared_mpp = image.mpp
        return slide

    def get_results_directory(self, project_path: Path) -> Path:
        """Return the directory of this entry's results, in the project file `project_path`."""
        return project_path.parent.absolute() / "data" / self.entry_id / "qulymph"

    def get_metadata_value(self, name: str) -> str:
        """Return the stripped value of the case-insensitive key `name`, or "" if it is absent."""
        for key, value in self.metadata.items():
            if key.strip().casefold() == name.casefold():
                return str(value or "").strip()
        return ""


def read_project(project_path: Path) -> dict[str, Any]:
    """Return the parsed JSON of a `.qpproj` file. Raise QulymphError if it is invalid."""
    require_file(project_path)
    try:
        project_json: dict[str, Any] = json.loads(project_path.read_bytes())
        if not isinstance(project_json["images"], list):
            raise TypeError("its images are not a list")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise QulymphError(
            f"{project_path} cannot be read as a QuPath project ({error}); "
            "restore it from project.qpproj.backup."
        ) from error
    return project_json


def resolve_project_directories(project_path: Path, project_json: dict[str, Any]) -> list[Path]:
    """Return `ProjectEntry.project_directories` for the result of `read_project`.

    If the project has moved since QuPath saved it, its previous directory is recorded.
    """
    uri = project_json.get("uri")
    saved_directory = parse_file_uri(uri).parent if uri else project_path.parent.absolute()
    return record_project_directories(project_path, saved_directory)


@contextmanager
def override_entries(project_path: Path, images: list[dict[str, Any]]) -> Iterator[None]:
    """Make `read_entries(project_path)` use `images`, the unsaved state of an open project."""
    with _entry_override.set((project_path, images)):
        yield


def read_entries(project_path: Path) -> list[ProjectEntry]:
    """Return the entries of the project file `project_path`, in their stored order."""
    project_json = read_project(project_path)
    images = project_json["images"]
    if override := _entry_override.get():
        override_path, override_images = override
        if override_path == project_path:
            images = override_images
    project_directories = resolve_project_directories(project_path, project_json)
    return [
        ProjectEntry(
            name=image.get("imageName") or str(image["entryID"]),
            builder=image["serverBuilder"],
            metadata=image.get("metadata") or {},
            entry_id=str(image["entryID"]),
            project_directories=project_directories,
        )
        for image in images
    ]
