import h5py
import numpy as np
import pytest
import torch
from feature_files import build_grid_coords, write_clam_file, write_trident_file

from qulymph import QulymphError
from qulymph.features.imported.files import find_feature_path, read_feature_file
from qulymph.features.imported.spec import FeatureSpec

COORDS = build_grid_coords(3)
FEATURES = np.column_stack([COORDS, np.arange(9)]).astype(np.float32)
"""The first two features of each patch are its coordinates."""


def test_trident_file_is_sorted_by_row_and_states_its_spec(tmp_path):
    file = read_feature_file(write_trident_file(tmp_path / "a.h5", FEATURES, COORDS, (800, 900)))
    assert file.origins_px[:4].tolist() == [[0, 0], [256, 0], [512, 0], [0, 256]]
    assert (file.embeddings[:, :2] == file.origins_px).all()
    assert file.spec == FeatureSpec(3, "uni_v2", 256, 128.0)
    assert file.slide_size_px == (800, 900)


def test_trident_file_without_encoder_name_or_tissue_is_valid(tmp_path):
    path = write_trident_file(tmp_path / "a.h5", [], np.zeros((0, 2)), (9, 9), encoder=None)
    file = read_feature_file(path)
    assert (len(file), file.spec.width, file.spec.encoder_name) == (0, None, None)


def test_clam_patch_size_is_the_step_within_unaligned_contours(tmp_path):
    coords = np.r_[COORDS + 17, COORDS[:2] + 903, [[5000, 5000]]]
    file = read_feature_file(write_clam_file(tmp_path / "a.h5", np.ones((12, 3)), coords))
    assert file.patch_size_level0_px == 256
    assert file.spec == FeatureSpec(3)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(torch.tensor(FEATURES), id="CLAM"),
        pytest.param(FEATURES, id="TRIDENT"),
        pytest.param(torch.tensor(FEATURES, requires_grad=True)[None].bfloat16(), id="batch"),
    ],
)
def test_pt_file_is_read(tmp_path, content):
    torch.save(content, tmp_path / "a.pt")
    file = read_feature_file(tmp_path / "a.pt")
    assert (file.embeddings == FEATURES).all()
    assert not file.spec.has_coordinates


def test_pt_dictionary_has_coordinates(tmp_path):
    torch.save({"features": FEATURES, "coords": torch.tensor(COORDS)}, tmp_path / "a.pt")
    file = read_feature_file(tmp_path / "a.pt")
    assert (file.embeddings[:, :2] == file.origins_px).all()


class DirectoryCreator:
    """Creates a directory when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


@pytest.mark.parametrize("name", ["a.pt", "a.npy"])
def test_pickled_object_is_refused_without_running(tmp_path, name):
    content = np.array([DirectoryCreator(tmp_path / "created")])
    if name == "a.pt":
        torch.save(content, tmp_path / name)
    else:
        np.save(tmp_path / name, content)
    with pytest.raises(QulymphError, match=r"Python objects|Object arrays"):
        read_feature_file(tmp_path / name)
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"coords": COORDS}, "holds 'coords', but no 'features'"),
        ({"features": np.ones(5)}, r"shape \(5,\); give a matrix"),
        ({"features": np.array([[b"a"]])}, "not an array of numbers"),
        ({"features": [[1, 2], [3, np.nan], [np.inf, 4]]}, r"non-finite .* 2 row.* in row 1"),
        ({"features": [[1e6]]}, "range of float16"),
        ({"features": FEATURES, "coords": COORDS[1:]}, r"9 rows of features.*\(8, 2\)"),
        ({"features": FEATURES, "coords": COORDS * np.nan}, "non-finite .* of its coords"),
    ],
)
def test_invalid_content_is_named(tmp_path, arrays, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays)
    with pytest.raises(QulymphError, match=message):
        read_feature_file(tmp_path / "a.h5")


@pytest.mark.parametrize("name", ["a.h5", "a.pt", "a.npy"])
@pytest.mark.parametrize("content", [b"", b"file,diagnosis\n"])
def test_damaged_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(QulymphError, match=name):
        read_feature_file(tmp_path / name)


def test_clam_directory_yields_the_file_with_coordinates(tmp_path):
    (tmp_path / "a.1.pt").touch()
    expected = write_clam_file(tmp_path / "h5_files" / "a.1.h5", FEATURES, COORDS)
    assert find_feature_path(tmp_path, tmp_path / "a.1.svs") == expected
    assert find_feature_path(tmp_path, tmp_path / "a.1.ome.tif") == expected
    assert find_feature_path(tmp_path, tmp_path / "a.svs") is None
