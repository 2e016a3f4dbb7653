"""Project entries with and without stored metadata. These tests need no QuPath."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import slide_files
import tifffile
from factories import render_nuclei
from PIL import Image
from project_files import create_builder, create_metadata, write_project

import qulymph
from qulymph.filesystem import compute_digest, compute_file_digest
from qulymph.qupath.entries import ProjectEntry, read_entries
from qulymph.storage.cache import compute_slide_identity
from qulymph.storage.corrections import Correction, CorrectionStore
from qulymph.storage.identity import resolve_slide_identity

WRAPPERS = [
    ({}, (320, 256)),
    ({"builderType": "pyramidize"}, (320, 256)),
    ({"builderType": "rotated", "rotation": "ROTATE_90"}, (256, 320)),
    ({"builderType": "flipped", "flip": "VERTICAL"}, (320, 256)),
    ({"builderType": "cropped", "region": {"x": 9, "y": 7, "width": 90, "height": 70}}, (90, 70)),
]


@pytest.fixture
def rgb():
    return render_nuclei((320, 256), [(40, 60), (250, 100)])


@pytest.fixture
def svs_path(tmp_path, rgb):
    slide_files.write_svs(tmp_path / "a é+1%.svs", rgb)
    return tmp_path / "a é+1%.svs"


def wrap_builder(builder, wrapper):
    return wrapper | {"builder": builder} if wrapper else builder


@pytest.mark.parametrize(("wrapper", "size"), WRAPPERS)
def test_first_save_preserves_identity_and_calibration(svs_path, wrapper, size):
    unsaved = create_builder(svs_path.as_uri())
    saved = wrap_builder(unsaved | create_metadata(320, 256), wrapper) | create_metadata(*size)
    with (
        ProjectEntry("a", wrap_builder(unsaved, wrapper), {}).open_slide() as before,
        ProjectEntry("a", saved, {}).open_slide() as after,
    ):
        assert (before.frame.width, before.frame.height) == size
        assert before.mpp.tolist() == after.mpp.tolist() == [0.5, 0.5]
        assert compute_slide_identity(before) == compute_slide_identity(after)


@pytest.mark.parametrize(("wrapper", "size"), WRAPPERS)
def test_corrections_from_0_4_0_apply_to_an_entry_without_metadata(
    tmp_path, svs_path, wrapper, size
):
    """0.4.0 read such an entry through QuPath's server, and this was its identity."""
    builder_without_uri = {key: value for key, value in create_builder("").items() if key != "uri"}
    variant = json.dumps(wrap_builder(builder_without_uri, wrapper), sort_keys=True)
    legacy_identity = compute_digest(
        [compute_file_digest(svs_path)], (*size, np.eye(3).tolist()), variant
    )
    store = CorrectionStore(tmp_path / "corrections")
    store.add([Correction(legacy_identity, "a", 40.0, 60.0, "LBC", "point")])
    with ProjectEntry(
        "a", wrap_builder(create_builder(svs_path.as_uri()), wrapper), {}
    ).open_slide() as slide:
        (correction,) = store.list_active(resolve_slide_identity(store, slide))
    assert (correction.x, correction.y, correction.label) == (40, 60, "LBC")


def test_rotation_transposes_the_pixel_size(tmp_path, rgb):
    resolution = {"resolution": (2e4, 4e4), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite(tmp_path / "a.tif", rgb, tile=(64, 64), **resolution)
    builder = wrap_builder(create_builder((tmp_path / "a.tif").as_uri()), WRAPPERS[2][0])
    with ProjectEntry("a", builder, {}).open_slide() as slide:
        assert slide.mpp == pytest.approx([0.25, 0.5])


@pytest.mark.parametrize(
    ("project_root", "slide_root"),
    [
        ("file:////nas/share/lab", "file:////nas/share/lab"),
        ("file://nas/share/lab", "file:////NAS/Share/Lab"),
        ("file:/C:/Users/Lab%20PC", "file:/c:/Users/Lab%20PC"),
        ("file:/home/old/lab", "file:///home/old/lab"),
    ],
)
def test_slide_moved_with_its_project_is_found(tmp_path, svs_path, project_root, slide_root):
    builder = create_builder(f"{slide_root}/a%20é+1%25.svs")
    project = write_project(tmp_path / "project", [builder], f"{project_root}/project/p.qpproj")
    with read_entries(project)[0].open_slide() as slide:
        assert slide.path == svs_path


def test_slide_on_an_unreachable_network_path_is_named_in_the_error(tmp_path):
    builder = create_builder("file:////nas/slides/a.svs")
    project = write_project(tmp_path, [builder], "file:/C:/lab/project.qpproj")
    with pytest.raises(qulymph.QulymphError, match=r"a\.svs does not exist"):
        read_entries(project)[0].open_slide()


@pytest.mark.parametrize("uri_suffix", ["/", "/.zattrs"])
def test_ome_zarr_entry_is_read_in_its_sharpest_plane(tmp_path, rgb, uri_suffix):
    blurred = np.asarray(Image.fromarray(rgb).reduce(8).resize((320, 256)))
    slide_files.write_ome_zarr(tmp_path / "a.ome.zarr", [blurred, rgb, blurred])
    uri = (tmp_path / "a.ome.zarr").as_uri() + uri_suffix
    builder = create_builder(uri, "bioformats.BioFormatsServerBuilder", ["--series", "0"])
    with ProjectEntry("a", builder, {}).open_slide() as slide:
        assert np.array_equal(slide.read_region(0, 0, 320, 256, 0.5), rgb)


def test_train_lists_every_entry_without_a_pixel_size(tmp_path, svs_path, rgb):
    Image.fromarray(rgb).save(tmp_path / "b.png")
    shutil.copy(tmp_path / "b.png", tmp_path / "c.png")
    builders = [create_builder(svs_path.as_uri())] + [
        create_builder((tmp_path / name).as_uri(), "ImageJServerBuilder")
        for name in ("b.png", "c.png")
    ]
    metadata = [{"diagnosis": diagnosis} for diagnosis in ("FL", "FL", "DLBCL")]
    project = write_project(tmp_path, builders, metadata=metadata)
    with pytest.raises(qulymph.QulymphError, match="no pixel size: image 2, image 3;"):
        qulymph.train(project, tmp_path / "model")


def create_saved_builder(path, width, height, *arguments):
    """Return an OpenSlide server builder with stored metadata."""
    pixel_size = {"value": 0.5, "unit": "µm"}
    return {
        "builderType": "uri",
        "providerClassName": "qupath.lib.images.servers.openslide.OpenslideServerBuilder",
        "uri": Path(path).absolute().as_uri(),
        "args": list(arguments),
        "metadata": {
            "width": width,
            "height": height,
            "pixelCalibration": {"pixelWidth": pixel_size, "pixelHeight": pixel_size},
        },
    }


@pytest.mark.parametrize(
    ("size", "arguments", "expected_origin"),
    [((768, 512), [], (200, 100)), ((4000, 3000), ["--no-crop"], (1200, 700))],
)
def test_entry_with_bounds_has_the_origin_that_qupath_displays(
    data, size, arguments, expected_origin
):
    builder = create_saved_builder(data / "qupath_golden" / "offset.scn", *size, *arguments)
    with ProjectEntry("offset", builder, {}).open_slide() as opened_slide:
        rgb = opened_slide.read_region(0, 0, *size, 0.5).astype(int)
    is_red = (rgb[..., 0] - rgb[..., 1] > 150).astype(np.uint8)
    assert cv2.boundingRect(is_red)[:2] == pytest.approx(expected_origin, abs=1)


@pytest.mark.parametrize(
    ("wrapper", "transform"),
    [
        ({"builderType": "rotated", "rotation": "ROTATE_90"}, lambda rgb: np.rot90(rgb, -1)),
        ({"builderType": "rotated", "rotation": "ROTATE_180"}, lambda rgb: np.rot90(rgb, 2)),
        ({"builderType": "rotated", "rotation": "ROTATE_270"}, np.rot90),
        ({"builderType": "flipped", "flip": "HORIZONTAL"}, np.fliplr),
        ({"builderType": "flipped", "flip": "VERTICAL"}, np.flipud),
        (
            {"builderType": "cropped", "region": {"x": 30, "y": 10, "width": 50, "height": 70}},
            lambda rgb: rgb[10:80, 30:80],
        ),
    ],
)
def test_entry_with_wrapper_is_read_in_the_transformed_frame(tmp_path, pixels, wrapper, transform):
    tifffile.imwrite(tmp_path / "a.tif", pixels[400:500, 400:560], tile=(64, 64))
    expected = transform(pixels[400:500, 400:560])
    size = expected.shape[1::-1]
    outer = {"metadata": create_saved_builder("", *size)["metadata"], **wrapper}
    builder = outer | {"builder": create_saved_builder(tmp_path / "a.tif", 160, 100)}
    with ProjectEntry("a", builder, {}).open_slide() as opened_slide:
        assert np.array_equal(opened_slide.read_region(0, 0, *size, 0.5), expected)
