"""The example notebook runs, and the committed copy has its outputs."""

import shutil
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK_PATH = Path(__file__).parents[1] / "examples" / "tour.ipynb"


def list_output_formats(notebook):
    """Return, for each code cell, the MIME types of its displayed values."""
    return [
        [sorted(output.data) for output in cell.outputs if "data" in output]
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


def test_notebook_runs_and_gives_the_kinds_of_output_that_it_stores(model, tmp_path):
    shutil.copytree(model.parent, tmp_path / "demo", ignore=shutil.ignore_patterns("results"))
    notebook = nbformat.read(NOTEBOOK_PATH, 4)
    stored_formats = list_output_formats(notebook)

    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    assert list_output_formats(notebook) == stored_formats
    assert stored_formats.count([["image/jpeg", "text/plain"]]) == 3
