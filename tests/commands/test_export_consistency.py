"""Agreement between the Parquet tables and the summary."""

import shutil

import numpy as np
import pytest
from correction_helpers import LARGE, sample_positions_px
from factories import add_corrections, render_nuclei, run_command, run_expecting_error
from pyarrow import parquet
from scipy.spatial import KDTree

import qulymph
from qulymph.data.synthetic.rendering import save_slide


def test_exported_tables_agree_with_each_other_and_the_summary(slide, node, model, tmp_path):
    slide_paths = [shutil.copy(slide, tmp_path / "a.tif"), tmp_path / "b.tif"]
    save_slide(slide_paths[1], render_nuclei((300, 300), [(100, 100)]))
    results_directory = tmp_path / "results"
    add_corrections(results_directory, slide_paths[0], sample_positions_px(node, LARGE, 3), "LBC")
    options = "--out", tmp_path, "--model", model, "--results", results_directory
    assert run_command("export", *slide_paths, *options).exit_code == 0
    summary = qulymph.annotate(slide_paths[0], model=model, out=results_directory)[0].summary

    def read_table(name):
        return parquet.read_table(tmp_path / f"{name}.parquet", filters=[("slide", "=", "a.tif")])

    cells = read_table("cells")
    patches = read_table("patches")
    assert len(cells) == len(read_table("type_probabilities")) == summary["cells"]
    assert np.sum(cells["corrected"]) == np.sum(patches["Count: LBC"]) == 3
    subtype = "Synthetic diffuse"
    assert np.sum(patches[f"Attention: {subtype}"]) == pytest.approx(summary["scores"][subtype])

    positions_um = np.c_[cells["x_um"], cells["y_um"]]
    patch_coordinates = np.c_[cells["column"], cells["row"]]
    edges = read_table("edges")
    pairs = np.c_[edges["cell"], edges["neighbour"]]
    assert sorted(map(tuple, pairs.tolist())) == sorted(KDTree(positions_um).query_pairs(15.6))
    is_same_patch = np.equal(*patch_coordinates[pairs.T]).all(1)
    assert edges["same_patch"].to_pylist() == is_same_patch.tolist()
    assert 0 < is_same_patch.sum() < len(pairs)
    embedding_width = qulymph.Pipeline.load(model).model_config.input_widths["image"]
    assert len(read_table("embeddings")["embedding"][0]) == embedding_width
    assert "already exists" in run_expecting_error("export", *slide_paths, *options)
