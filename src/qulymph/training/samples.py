"""Reading of training samples from a cohort table, a directory or a QuPath project."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import shapely

from qulymph.config import validate_bag_type
from qulymph.data.annotations import Annotation
from qulymph.data.case_ids import require_unambiguous_ids
from qulymph.data.cohort_table import CohortRow, normalise_labels, read_cohort_table
from qulymph.errors import QulymphError
from qulymph.qupath.entries import read_entries
from qulymph.qupath.project import ClosedProject
from qulymph.slides.readers.registry import find_slides
from qulymph.slides.slide import Slide, open_slide
from qulymph.storage.area_ids import compute_area_id
from qulymph.storage.area_labels import is_standard_area_class
from qulymph.storage.corrections import collect_cell_types
from qulymph.storage.settings import load_corrections

_COHORT_FILE_PATTERNS = ("[!.]*.qpproj", "cohort.csv", "cohort.xlsx")


@dataclass(frozen=True)
class Sample:
    """A slide, or an area of a slide, with a known diagnosis. It yields one bag."""

    name: str
    open_slide: Callable[[], Slide]
    """Must be picklable, because workers call it."""
    diagnosis: str
    case: str
    """The patient's identifier; empty if unknown."""
    site: str = ""
    area_px: shapely.Geometry | None = None
    """The area in full-resolution pixels, or None for the entire slide."""
    is_core: bool = False
    """Whether the area is a core of a tissue microarray."""
    path: Path | None = None
    """The slide's file; None for an image in a project."""
    entry_id: str = ""
    """The ID of the image in its project; empty for a slide file."""


def resolve_cohort_path(cohort: str | Path) -> Path:
    """Return the project or cohort table in the directory `cohort`, or else `cohort` itself."""
    cohort = Path(cohort)
    for pattern in _COHORT_FILE_PATTERNS:
        if path := next(cohort.glob(pattern), None):
            return path
    return cohort


def is_project(path: Path) -> bool:
    """Return whether `path` names a QuPath project file."""
    return path.suffix.lower() == ".qpproj"


def _read_directory_rows(directory: Path) -> list[CohortRow]:
    """Return the rows of a directory with the layout CLASS/image or CLASS/CASE/image."""
    rows = []
    for path in find_slides(directory):
        parts = path.relative_to(directory).parts
        if len(parts) == 1:
            raise QulymphError(f"{path} has no class; move it into a subdirectory named for one.")
        rows.append(CohortRow(path, parts[0], parts[1] if len(parts) > 2 else ""))
    diagnosed_cases = {(row.diagnosis, row.case) for row in rows if row.case}
    class_counts = Counter(case for _, case in diagnosed_cases)
    if ambiguous_names := [case for case, count in class_counts.items() if count > 1]:
        raise QulymphError(
            f"{directory} has a directory {ambiguous_names[0]} under several classes, which may "
            "be a case, a class or neither; give the directory that contains the classes, or a "
            "cohort table."
        )
    return rows


def _read_file_samples(cohort_path: Path, default_mpp: float | None) -> list[Sample]:
    """Return the samples of a directory or a cohort table, named by their relative paths."""
    if cohort_path.is_dir():
        base_directory = cohort_path
        rows = _read_directory_rows(cohort_path)
    else:
        base_directory = cohort_path.parent
        rows = read_cohort_table(cohort_path)
    samples = []
    for row in rows:
        name = row.file
        if name.is_relative_to(base_directory):
            name = name.relative_to(base_directory)
        opener = partial(
            open_slide, row.file.absolute(), mpp_override=row.mpp, default_mpp=default_mpp
        )
        samples.append(
            Sample(name.as_posix(), opener, row.diagnosis, row.case, row.site, path=row.file)
        )
    return samples


def read_project_samples(
    project_path: Path,
    default_mpp: float | None,
    bag_type: str,
    annotations_by_entry: dict[str, list[Annotation]] | None,
) -> list[Sample]:
    """Return the project's images, annotations or cores that have a diagnosis."""
    image_samples = {
        entry.entry_id: Sample(
            entry.name,
            partial(entry.open_slide, default_mpp=default_mpp),
            entry.get_metadata_value("diagnosis"),
            entry.get_metadata_value("case"),
            entry.get_metadata_value("site"),
            entry_id=entry.entry_id,
        )
        for entry in read_entries(project_path)
    }
    if bag_type == "slides":
        return [sample for sample in image_samples.values() if sample.diagnosis]
    if annotations_by_entry is None:
        with ClosedProject(project_path) as project:
            annotations_by_entry = project.read_all_annotations()
    store = load_corrections(project_path.parent)
    cell_type_names = {cell_type.name for cell_type in collect_cell_types(store.list_active())}
    correction_ids = {
        compute_area_id(area.label, area.area_px) for area in store.list_active_areas()
    }
    use_cores = bag_type == "cores"
    samples = []
    for entry_id, image_sample in image_samples.items():
        areas = [
            area for area in annotations_by_entry.get(entry_id, []) if area.is_core == use_cores
        ]
        for ordinal, area in enumerate(areas, 1):
            # An annotation whose class is a cell type labels its cells, and is not a diagnosis.
            if not area.class_name or area.class_name in cell_type_names:
                continue
            # Nor is a correction of the compartments.
            if not area.is_core and (
                is_standard_area_class(area.class_name)
                or compute_area_id(area.class_name, area.area_px) in correction_ids
            ):
                continue
            sample = replace(
                image_sample,
                name=f"{image_sample.name}: {area.name or ordinal}",
                diagnosis=area.class_name,
                # The cores of one tissue microarray come from different patients.
                case=area.case if area.is_core else image_sample.case,
                area_px=area.area_px,
                is_core=area.is_core,
            )
            samples.append(sample)
    return samples


def read_samples(
    cohort: str | Path,
    default_mpp: float | None = None,
    bag_type: str = "slides",
    annotations_by_entry: dict[str, list[Annotation]] | None = None,
) -> list[Sample]:
    """Return the samples of a cohort table, a directory or a project, without opening any slide.

    `default_mpp` is the pixel size, in µm, of slides that declare none. `bag_type` is one of
    BAG_TYPES. `annotations_by_entry` gives an open project's annotations by entry ID; those of a
    closed project are read from it.
    """
    cohort_path = resolve_cohort_path(cohort)
    validate_bag_type(bag_type)
    if is_project(cohort_path):
        samples = read_project_samples(cohort_path, default_mpp, bag_type, annotations_by_entry)
    elif bag_type == "slides":
        samples = _read_file_samples(cohort_path, default_mpp)
    else:
        raise QulymphError(
            f"{cohort_path} is no QuPath project, and so has no {bag_type}; give a project."
        )
    return normalise_sample_labels(samples)


def normalise_sample_labels(samples: Sequence[Sample]) -> list[Sample]:
    """Return copies of `samples` in which each diagnosis, case and site has a single spelling."""
    diagnoses = normalise_labels([sample.diagnosis for sample in samples])
    cases = require_unambiguous_ids([sample.case for sample in samples])
    sites = normalise_labels([sample.site for sample in samples])
    return [
        replace(sample, diagnosis=diagnosis, case=case, site=site)
        for sample, diagnosis, case, site in zip(samples, diagnoses, cases, sites, strict=True)
    ]


def list_classes(
    samples: Sequence[Sample], source: Path | str, bag_type: str = "slides"
) -> list[str]:
    """Return the sorted diagnoses. Raise an error naming `source` if there are fewer than two."""
    classes = sorted({sample.diagnosis for sample in samples})
    if len(classes) >= 2:
        return classes
    if classes:
        content = f"only the diagnosis {classes[0]}"
    else:
        content = f"no {bag_type.removesuffix('s')} with a diagnosis"
    raise QulymphError(f"{source} has {content}; give {bag_type} of at least two diagnoses.")
