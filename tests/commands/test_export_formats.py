"""An export as geopandas, anndata and pandas read it."""

import json
import shutil

import anndata
import geopandas
import numpy as np
import pandas as pd
import pytest
from factories import render_nuclei, run_command, run_expecting_error

import qulymph
from qulymph.data.synthetic.rendering import SYNTHETIC_MPP, save_slide

COHORT_TABLE = """File name,diagnosis,case,Age,type,CD10/BCL6,slide_number
a.tif,FL,P1,61,core,+,7
ü b.tif,fl,p1,,,-,8
"""


@pytest.fixture(scope="module")
def tables(slide, tmp_path_factory):
    """The export of a synthetic node and of an image with one nucleus."""
    directory = tmp_path_factory.mktemp("export")
    shutil.copy(slide, directory / "a.tif")
    save_slide(directory / "ü b.tif", render_nuclei((300, 300), [(100, 100)]))
    (directory / "cohort.csv").write_text(COHORT_TABLE, "utf-8")
    options = "--out", directory / "tables", "--results", directory, "--no-embeddings"
    result = run_command("export", directory / "cohort.csv", *options, "--column", "all")
    assert result.exit_code == 0
    return directory / "tables"


def test_cells_are_geoparquet_with_the_cohort_columns(tables):
    cells = geopandas.read_parquet(tables / "cells.parquet")
    assert cells.crs is None
    np.testing.assert_allclose(cells.area * SYNTHETIC_MPP**2, cells["Area µm^2"], rtol=1e-3)
    columns = "slide_number", "case", "diagnosis", "site", "Age", "cohort_type", "CD10/BCL6"
    assert cells[list(columns)].drop_duplicates().fillna("").to_numpy().tolist() == [
        [1, "P1", "FL", "", "61", "core", "+"],
        [2, "P1", "FL", "", "", "", "-"],
    ]
    assert set(cells["cohort_slide_number"]) == {"7", "8"}
    assert not (tables / "embeddings.parquet").exists()


def test_anndata_files_agree_with_the_tables_and_concatenate(tables):
    parts = [anndata.read_h5ad(tables / "anndata" / name) for name in ("1_a.h5ad", "2_ü_b.h5ad")]
    cohort = anndata.concat(parts, pairwise=True)
    cells = pd.read_parquet(tables / "cells.parquet")
    assert cohort.obs_names.is_unique
    for name in "slide", "slide_number", "cell", "type", "cohort_type", "Age", "unreliable":
        pd.testing.assert_series_equal(
            cohort.obs[name].astype(cells[name].dtype), cells[name], check_index=False
        )
    np.testing.assert_array_equal(cohort.obsm["spatial"], cells[["x_um", "y_um"]])
    np.testing.assert_array_equal(cohort.X, cells[cohort.var_names])

    edges = pd.read_parquet(tables / "edges.parquet")
    connectivities = cohort.obsp["spatial_connectivities"]
    assert connectivities.sum() == 2 * len(edges)
    assert (connectivities[edges["neighbour"], edges["cell"]] == 1).all()

    single_cell = parts[1]
    assert len(single_cell.obs["type"].cat.categories) == len(single_cell.uns["type_colors"]) == 1
    assert json.loads(single_cell.uns["provenance"])["source"]["name"] == "ü b.tif"
    assert single_cell.uns["mpp_x"] == pytest.approx(SYNTHETIC_MPP)
    parts[0].write_h5ad(tables.parent / "saved_again.h5ad")


def test_slides_table_has_features_pixel_size_and_provenance(tables, slide):
    slides = pd.read_parquet(tables / "slides.parquet")
    with qulymph.open_slide(slide) as opened_slide:
        analysis = qulymph.Pipeline.load().analyse_slide(opened_slide)
        features = analysis.measure_features()
        assert list(slides["cell_count"]) == [len(analysis.load_cells()), 1]
    np.testing.assert_array_equal(slides.loc[0, list(features)].astype(float), [*features.values()])
    assert slides.loc[1, list(features)].isna().all()
    assert list(slides["mpp_y"]) == pytest.approx([SYNTHETIC_MPP] * 2)
    assert json.loads(slides["provenance"][0])["settings"]["radius_um"] == 15.6


def test_table_option_selects_the_outputs(slide, tmp_path):
    arguments = "export", slide, "--out", tmp_path / "out", "--results", tmp_path, "--table"
    assert "no table 'cell'" in run_expecting_error(*arguments, "cell")
    assert "contradicts" in run_expecting_error(*arguments, "embeddings", "--no-embeddings")
    assert run_command(*arguments, "edges", "--table", "slides").exit_code == 0
    assert {path.stem for path in (tmp_path / "out").iterdir()} == {"edges", "slides"}
    assert "already exists" in run_expecting_error(*arguments, "cells")


def test_only_requested_cohort_columns_are_exported(slide, tmp_path, caplog):
    cohort_path = tmp_path / "cohort.csv"
    cohort_path.write_text(f"file,diagnosis,case,Surname,Age\n{slide},FL,P1,Example,61\n")
    arguments = "export", cohort_path, "--out", tmp_path / "invalid", "--column", "Sex"
    assert "no column 'Sex'" in run_expecting_error(*arguments)
    options = {"tables": ["slides", "anndata"], "results": tmp_path}
    table_path, anndata_directory = qulymph.export(cohort_path, tmp_path / "default", **options)
    for frame in pd.read_parquet(table_path), anndata.read_h5ad(*anndata_directory.iterdir()).obs:
        assert list(frame)[-4:] == ["unreliable", "case", "diagnosis", "site"]
    assert "omits the cohort's columns 'Surname', 'Age'" in caplog.text
    table_path, _ = qulymph.export(cohort_path, tmp_path / "selected", columns="age", **options)
    assert list(pd.read_parquet(table_path))[-2:] == ["site", "Age"]


@pytest.mark.parametrize("template", ["file,diagnosis\n{},FL", "file;diagnosis;case\n{};FL;"])
def test_training_cohort_without_case_ids_is_exported(slide, tmp_path, template):
    cohort_path = tmp_path / "cohort.csv"
    cohort_path.write_text(template.format(slide))
    (table_path,) = qulymph.export(cohort_path, tmp_path / "out", tables="slides", results=tmp_path)
    slides = pd.read_parquet(table_path)
    assert list(slides["diagnosis"]) == ["FL"]
    assert slides["case"].isna().all()
