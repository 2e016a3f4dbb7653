"""OME-Zarr directories and Z-stacks."""

import shutil
from contextlib import closing
from functools import partial

import cv2
import numpy as np
import pytest
import slide_files
import tifffile

import qulymph
from qulymph.errors import QulymphError
from qulymph.slides.readers.registry import find_slides, list_slide_files, open_reader
from qulymph.slides.slide import open_slide


@pytest.fixture
def planes(pixels):
    """Four focal planes, of which the third is in focus."""
    rgb = pixels[400:656, 300:812]
    return np.array([cv2.GaussianBlur(rgb, (0, 0), sigma) for sigma in (3, 1, 0.01, 1.5)])


def write_ome_stack(path, planes, **options):
    metadata = {"axes": "ZYXS", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(planes, subifds=1, metadata=metadata, **options)
        tiff.write(
            np.array(list(map(slide_files.downsample_by_two, planes))), subfiletype=1, **options
        )


def write_imagej_stack(path, planes, **options):
    metadata = {"axes": "ZYXS", "unit": "micron"}
    tifffile.imwrite(path, planes, imagej=True, resolution=(2, 2), metadata=metadata, **options)


STACK_WRITERS = {
    "0.4.ome.zarr": slide_files.write_ome_zarr,
    "0.5.ome.zarr": partial(slide_files.write_ome_zarr, zarr_format=3),
    "bioformats2raw.zarr": partial(slide_files.write_ome_zarr, group_path="0"),
    "tiles.ome.tif": partial(write_ome_stack, tile=(128, 128), compression="zlib"),
    "strips.ome.tif": write_ome_stack,
    "imagej.tif": write_imagej_stack,
}


@pytest.mark.parametrize("name", STACK_WRITERS)
def test_z_stack_is_read_at_the_sharpest_or_the_selected_plane(name, planes, tmp_path):
    STACK_WRITERS[name](path := tmp_path / name, planes)
    assert find_slides(tmp_path) == [path]
    with open_slide(path) as slide, closing(open_reader(path, z_index=1)) as other_plane:
        assert (slide.reader.z_index, slide.reader.z_count, slide.reader.mpp) == (2, 4, (0.5, 0.5))
        assert np.array_equal(slide.read_region(0, 0, 512, 256, 0.5), planes[2])
        coarse = slide.read_region(0, 0, 256, 128, 1.0).astype(int)
        assert np.abs(coarse - slide_files.downsample_by_two(planes[2])).max() <= 1
        assert np.array_equal(
            other_plane.read_region(0, 30, 20, 200, 150), planes[1, 20:170, 30:230]
        )
        assert other_plane.version != slide.reader.version
    with pytest.raises(QulymphError, match="planes 0 to 3"):
        open_reader(path, z_index=4)


def test_zarr_file_list_excludes_file_manager_metadata(planes, tmp_path):
    slide_files.write_ome_zarr(path := tmp_path / "a.zarr", planes[:1])
    expected = {file for file in path.rglob("*") if file.is_file()}
    for name in ".DS_Store", "Thumbs.db":
        (path / "0" / name).write_text("x")
    assert set(list_slide_files(path)) == set(list_slide_files(path / ".zattrs")) == expected


def test_missing_zarr_chunks_are_rendered_or_reported(planes, tmp_path):
    slide_files.write_ome_zarr(path := tmp_path / "a.zarr", planes[2:3])
    shutil.rmtree(path / "1" / "0")
    for channel in range(3):
        (path / f"0/0/{channel}/0/0/0").unlink()
    expected = planes[2].copy()
    expected[:128, :128] = 255
    with open_slide(path) as slide:
        assert np.array_equal(slide.read_region(0, 0, 512, 256, 0.5), expected)
        coarse = slide.read_region(0, 0, 256, 128, 1.0).astype(int)
        assert np.abs(coarse - slide_files.downsample_by_two(expected)).max() <= 1
    (path / "0/0/2/0/1/1").unlink()
    with pytest.raises(QulymphError, match="lacks chunk files of level 0"):
        open_slide(path)


def test_zarr_directory_is_annotated_like_the_same_pixels_in_a_tiff(planes, tmp_path):
    slide_files.write_ome_zarr(tmp_path / "a.ome.zarr", planes)
    slide_files.write_ome_tiff(tmp_path / "b.ome.tif", planes[2])
    targets = [tmp_path / "a.ome.zarr", tmp_path / "b.ome.tif"]
    (tmp_path / "slides.csv").write_text(
        "file,case\n" + "".join(f"{path.name},P\n" for path in targets)
    )
    actual, expected = qulymph.annotate(tmp_path / "slides.csv", out=tmp_path / "results")
    assert actual.summary["cells"] == expected.summary["cells"] > 100
