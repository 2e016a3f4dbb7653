"""The `export` command: a workspace's cells, graphs and features as Parquet and AnnData files."""

import json
import logging
import re
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import h5py
from pyarrow import compute

from qulymph.cells.table import CellType
from qulymph.config import DEFAULT_RESULTS_DIRECTORY, EXPORT_TABLES
from qulymph.data.targets import Targets, resolve_targets
from qulymph.errors import QulymphError
from qulymph.features.imported.files import is_feature_file
from qulymph.filesystem import create_temporary_directory
from qulymph.interop.arrow_tables import (
    TableChunks,
    build_embedding_table,
    build_patch_table,
    build_slide_table,
    iterate_cell_tables,
)
from qulymph.interop.cohort_columns import collect_cohort_columns
from qulymph.interop.h5ad import H5adWriter
from qulymph.interop.parquet import ConstantColumns, ParquetDirectoryWriter, add_constant_columns
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.pipeline.pipeline import Pipeline
from qulymph.pipeline.provenance import describe_provenance
from qulymph.pipeline.quality import find_warnings
from qulymph.progress import Progress, ignore_progress
from qulymph.storage.corrections import collect_cell_types
from qulymph.workspace.loading import open_resolved_workspace
from qulymph.workspace.slide import iterate_analyses

_TABLES_WITH_COHORT_COLUMNS = "cells", "patches", "slides"
_CELL_TABLE_INPUTS = {
    "cells": ["cells"],
    "type_probabilities": ["type_probabilities"],
    "edges": ["neighbours"],
    "anndata": ["cells", "neighbours"],
}
"""By output, the tables of `iterate_cell_tables` from which it is written."""
_MAX_STEM_LENGTH = 60
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Exporter:
    """Writes the outputs `names` into `directory`, one slide at a time."""

    directory: Path
    names: Collection[str]
    parquet_writer: ParquetDirectoryWriter
    pipeline: Pipeline
    cell_types: tuple[CellType, ...]
    """The types of all exported slides."""

    def write_slide(
        self, analysis: SlideAnalysis, name: str, number: int, cohort_columns: ConstantColumns
    ) -> None:
        """Append the rows of the slide, and write its AnnData file."""
        if warnings := find_warnings(analysis):
            logger.warning("The cells of %s are unreliable. %s", name, " ".join(warnings))
        id_columns: ConstantColumns = {"slide": name, "slide_number": number}
        own_columns = {**id_columns, "unreliable": bool(warnings)}
        columns: ConstantColumns = {"unreliable": bool(warnings)} | {
            f"cohort_{key}" if key in own_columns else key: value
            for key, value in cohort_columns.items()
        }
        provenance_json = json.dumps(describe_provenance(self.pipeline, analysis))
        with ExitStack() as stack:
            h5ad_writer = None
            if "anndata" in self.names:
                stem = re.sub(r"\W+", "_", Path(name).stem)[:_MAX_STEM_LENGTH]
                file = h5py.File(self.directory / "anndata" / f"{number}_{stem}.h5ad", "w")
                h5ad_writer = H5adWriter(stack.enter_context(file), analysis, f"{number}_")
            for table_name, table in self._iterate_tables(analysis, provenance_json):
                if h5ad_writer:
                    h5ad_writer.append_table(table_name, table)
                if table_name in self.names:
                    trailing = columns if table_name in _TABLES_WITH_COHORT_COLUMNS else {}
                    table = add_constant_columns(table, id_columns, trailing)
                    self.parquet_writer.append_table(table_name, table)
            if h5ad_writer:
                h5ad_writer.finish({**id_columns, **columns}, {"provenance": provenance_json})

    def _iterate_tables(self, analysis: SlideAnalysis, provenance_json: str) -> TableChunks:
        """Yield the rows of `names`, and those that the AnnData file needs."""
        if inputs := {table for name in self.names for table in _CELL_TABLE_INPUTS.get(name, ())}:
            for name, table in iterate_cell_tables(analysis, inputs):
                yield name, table
                if name == "neighbours":
                    yield "edges", table.filter(compute.less(table["cell"], table["neighbour"]))
        if "patches" in self.names:
            yield "patches", build_patch_table(self.pipeline, analysis, self.cell_types)
        if "embeddings" in self.names and (table := build_embedding_table(self.pipeline, analysis)):
            yield "embeddings", table
        if "slides" in self.names:
            yield "slides", build_slide_table(analysis, provenance_json)


def _resolve_output_paths(
    output_directory: Path, tables: str | Sequence[str], embeddings: bool
) -> dict[str, Path]:
    """Return the path of each selected output, none of which may exist."""
    names = [tables] if isinstance(tables, str) else list(tables or EXPORT_TABLES)
    for name in names:
        if name not in EXPORT_TABLES:
            choices = ", ".join(EXPORT_TABLES)
            raise QulymphError(f"There is no table '{name}'; choose from {choices}.")
    if not embeddings and tables and "embeddings" in names:
        raise QulymphError("--table embeddings contradicts --no-embeddings; omit one.")
    paths = {
        name: output_directory / (name if name == "anndata" else f"{name}.parquet")
        for name in EXPORT_TABLES
    }
    # Unselected outputs count too, since tables of two runs could number cells differently.
    for path in paths.values():
        if path.exists():
            raise QulymphError(f"{path} already exists; give a new directory for the tables.")
    return {
        name: path
        for name, path in paths.items()
        if name in names and (embeddings or name != "embeddings")
    }


def export(
    targets: Targets,
    out: str | Path,
    *,
    tables: str | Sequence[str] = (),
    columns: str | Sequence[str] = (),
    embeddings: bool = True,
    results: str | Path = DEFAULT_RESULTS_DIRECTORY,
    model: str | Path | None = None,
    features: str | Path | None = None,
    mpp: float | None = None,
    device: str = "auto",
    progress: Progress = ignore_progress,
) -> list[Path]:
    """Write the tables of a closed project, a cohort table or slides into the directory `out`.

    `tables` selects from `cells` (GeoParquet), `type_probabilities`, `edges`, `patches`,
    `embeddings`, `slides` (one row of features each) and `anndata` (a directory with one file for
    each slide). The default is all, or with `embeddings=False` all but `embeddings`. Returns the
    paths written, in that order. docs/export.md lists the columns.

    Of the cohort's columns or the project's metadata, only case, diagnosis, site and those named in
    `columns` are written; "all" selects every one. `features` is the directory of the slides'
    feature files, for a model of imported features, and defaults to the one of `annotate`.
    """
    paths = _resolve_output_paths(Path(out), tables, embeddings)
    rows, project_paths = resolve_targets(targets, required_columns=("file",))
    if feature_path := next((row.file for row in rows if is_feature_file(row.file)), None):
        raise QulymphError(
            f"{feature_path} is a feature file, without cells; export its slide with --features."
        )
    workspace = open_resolved_workspace(rows, project_paths, results, mpp)
    column_names = [columns] if isinstance(columns, str) else columns
    cohort_columns = collect_cohort_columns(workspace, rows, column_names)
    pipeline = Pipeline.load(
        model, device=device, features=features, workspace_directory=workspace.directory
    )
    classifier = pipeline.cell_models.cell_classifier
    with (
        workspace.lock_and_collect_edits(classifier),
        create_temporary_directory(next(iter(paths.values()))) as staging_directory,
    ):
        corrections = workspace.corrections
        assert corrections is not None
        cell_types = collect_cell_types(corrections.list_active(), classifier.cell_types)
        if "anndata" in paths:
            (staging_directory / "anndata").mkdir()
        with closing(ParquetDirectoryWriter(staging_directory)) as writer:
            exporter = _Exporter(staging_directory, paths, writer, pipeline, cell_types)
            slides = workspace.analysed_slides
            for slide, analysis in iterate_analyses(slides, pipeline, corrections, progress):
                index = workspace.slides.index(slide)
                exporter.write_slide(analysis, slide.name, index + 1, cohort_columns[index])
        staged_paths = {staging_directory / path.name: path for path in paths.values()}
        return [staged.replace(path) for staged, path in staged_paths.items() if staged.exists()]
