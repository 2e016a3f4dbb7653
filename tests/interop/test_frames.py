"""Cells in memory, from a slide file or an array."""

import numpy as np
import pytest
import shapely
from factories import render_nuclei
from PIL import Image
from sklearn.neighbors import radius_neighbors_graph

import qulymph


def analyse_array(rgb, mpp=0.5, selection_px=None):
    return qulymph.Pipeline.load().analyse_slide(qulymph.open_array(rgb, mpp), selection_px)


def test_geodataframe_and_anndata_describe_the_same_cells(analysis):
    cells = analysis.load_cells()
    frame = qulymph.build_geodataframe(analysis)
    adata = qulymph.build_anndata(analysis)
    assert list(frame["type"]) == list(adata.obs["type"]) == list(cells.type_names)
    assert list(frame["compartment"].fillna("")) == list(
        adata.obs["compartment"].astype(object).fillna("")
    )
    np.testing.assert_allclose(frame.area, adata[:, "Area µm^2"].X[:, 0], rtol=1e-3)
    np.testing.assert_allclose(frame["outline_px"].area * frame.attrs["mpp_x"] ** 2, frame.area)
    np.testing.assert_array_equal(adata.obsm["features"], cells.features)

    expected = radius_neighbors_graph(cells.centres_um, 15.6, mode="distance")
    assert abs(adata.obsp["spatial_distances"] - expected).max() < 1e-5
    assert (adata.obsp["spatial_connectivities"] != (expected > 0)).nnz == 0


def test_array_gives_the_cells_of_the_same_pixels_in_a_file(tmp_path):
    rgb = render_nuclei((300, 200), [(50, 60), (70, 60), (200, 150)])
    Image.fromarray(rgb).save(tmp_path / "a.png")
    with qulymph.open_slide(tmp_path / "a.png", mpp_override=0.5) as slide:
        expected = qulymph.Pipeline.load().analyse_slide(slide).load_cells().centres_um
    analysis = analyse_array(rgb)
    rgb[:] = render_nuclei((300, 200), [(100, 100)])
    assert len(expected) == 3
    np.testing.assert_array_equal(analysis.load_cells().centres_um, expected)
    assert len(analyse_array(rgb).load_cells()) == 1


def test_region_without_cells_gives_empty_tables():
    rgb = render_nuclei((300, 200), [(100, 100)])
    analysis = analyse_array(rgb, selection_px=shapely.box(150, 0, 300, 200))
    assert qulymph.build_geodataframe(analysis).empty
    assert qulymph.build_anndata(analysis).shape == (0, 9)
    assert len(qulymph.PatchGraphs(analysis)) == 0
    assert np.isnan(list(analysis.measure_features().values())).all()


@pytest.mark.parametrize(
    ("rgb", "mpp", "message"),
    [
        (np.zeros((3, 8, 8), np.uint8), 0.5, r"shape \(3, 8, 8\)"),
        (np.zeros((0, 8, 3), np.uint8), 0.5, r"shape \(0, 8, 3\)"),
        (np.zeros((8, 8, 3)), 0.5, "data type float64"),
        (np.zeros((8, 8, 3), np.uint8), 20, "mpp is 20"),
        (np.zeros((8, 8, 3), np.uint8), np.nan, "mpp is nan"),
    ],
)
def test_invalid_array_is_rejected(rgb, mpp, message):
    with pytest.raises(qulymph.QulymphError, match=message):
        qulymph.open_array(rgb, mpp)
