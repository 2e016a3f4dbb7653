import numpy as np
import pytest
from feature_files import build_grid_coords, write_clam_file, write_trident_file
from scipy.spatial import KDTree

from qulymph import QulymphError, open_slide
from qulymph.features.graphs import RADIUS_UM, build_radius_graph
from qulymph.features.imported.pairing import load_paired_features, regroup_cells
from qulymph.features.patches import group_into_patches
from qulymph.slides.slide import Slide


@pytest.mark.parametrize("size_um", [56, 128, 256, 512])
def test_each_box_has_exactly_its_cells_and_their_graph(size_um):
    rng = np.random.default_rng(size_um)
    centres_um = rng.uniform(0, 700, (3000, 2))
    types = rng.integers(0, 3, 3000).astype(np.uint8)
    cell_ids = np.column_stack(np.divmod(np.arange(3000), 100)).astype(np.float16)
    origins_um = rng.uniform(-30, 650, (12, 2))
    grid_patches = group_into_patches([(centres_um, types, cell_ids)], 3)
    patches = regroup_cells(grid_patches, origins_um, np.full(2, size_um))
    for index, origin_um in enumerate(origins_um):
        patch = patches.take(np.array([index]))
        indices = patch.node_features.astype(int) @ (100, 1)
        is_inside = ((centres_um >= origin_um) & (centres_um < origin_um + size_um)).all(1)
        assert sorted(indices) == np.flatnonzero(is_inside).tolist()
        assert np.allclose(patch.positions_um + origin_um, centres_um[indices], atol=1e-3)
        assert (patch.types == types[indices]).all()
        assert (patch.type_counts[0] == np.bincount(types[indices], minlength=3)).all()
        _, neighbours = build_radius_graph(patch)
        assert len(neighbours) == 2 * len(KDTree(centres_um[indices]).query_pairs(RADIUS_UM))


@pytest.mark.parametrize(
    "transform", [(1, 0, 100, 0, 1, 40), (0, 1, 0, -1, 0, 1120)], ids=["cropped", "rotated"]
)
def test_boxes_show_the_same_pixels_in_any_frame(slide, tmp_path, transform):
    write_trident_file(tmp_path / "node.h5", [[1]], [[300, 500]], (1120, 1120))
    with open_slide(slide) as original:
        expected = original.read_region(300, 500, 256, 256, 0.5)
        frame = original.frame.create_view(1000, 1000, transform)
        view = Slide(slide, original.reader, frame, (0.5, 0.5))
        features = load_paired_features(tmp_path, view)
        pixels = view.read_region(*features.origins_um[0] / 0.5, 256, 256, 0.5)
    assert features.size_um.tolist() == [128, 128]
    assert any((np.rot90(pixels, turn_count) == expected).all() for turn_count in range(4))


def test_only_a_rounded_copy_of_the_grid_is_snapped_to_it(slide, tmp_path):
    origins_um = build_grid_coords(3, 133.0)[:, ::-1]
    coords = (origins_um / 0.46).round()
    with open_slide(slide, mpp_override=0.46) as opened_slide:
        write_clam_file(tmp_path / "node.h5", np.ones((9, 3)), coords)
        features = load_paired_features(tmp_path, opened_slide)
        assert (features.origins_um == origins_um).all() and (features.size_um == 133).all()
        write_clam_file(tmp_path / "node.h5", np.ones((9, 3)), coords + 2)
        features = load_paired_features(tmp_path, opened_slide)
        assert np.allclose(features.origins_um, (coords + 2) * 0.46)


@pytest.mark.parametrize(
    ("coords", "message"),
    [
        (build_grid_coords(2, 2048), "has coords outside the slide"),
        (build_grid_coords(2, 1), "has patches of 1 px"),
    ],
)
def test_coordinates_in_another_unit_are_refused(slide, tmp_path, coords, message):
    write_clam_file(tmp_path / "node.h5", np.ones((4, 3)), coords)
    with open_slide(slide) as opened_slide, pytest.raises(QulymphError, match=message):
        load_paired_features(tmp_path, opened_slide)
