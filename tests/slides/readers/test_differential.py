"""Differential tests of the readers against OpenSlide and the source pixels, on seeded files."""

import io
import zlib
from contextlib import closing
from functools import partial

import cv2
import numpy as np
import openslide
import pytest
import slide_files
import tifffile
from PIL import Image, ImageCms
from pydicom import uid
from slide_files import downsample_by_two, encode_jpeg, encode_jpeg2000, write_encoded_pyramid

from qulymph.errors import OutOfMemoryError, QulymphError
from qulymph.slides.readers.base import composite_on_white
from qulymph.slides.readers.registry import open_reader
from qulymph.slides.slide import Frame, open_slide
from qulymph.storage.cache import compute_identity
from qulymph.storage.corrections import Correction
from qulymph.storage.identity import resolve_slide_identity
from qulymph.storage.settings import load_corrections

JFIF_SEGMENT = b"\xff\xe0\x00\x10JFIF\0\x01\x01\0\0\x01\0\x01\0\0"
encode_rgb_jpeg = partial(encode_jpeg, subsampling="444", colour_space="RGB")
# Each codec is a tile encoder, a TIFF compression and a photometric interpretation.
JPEG = encode_jpeg, "jpeg", "ycbcr"
DEFLATE = (lambda tile: zlib.compress(tile.tobytes(), 1)), "zlib", "rgb"
JPEG_CODECS = {
    **{
        f"jpeg-{subsampling}": (partial(encode_jpeg, subsampling=subsampling), "jpeg", "ycbcr")
        for subsampling in ("444", "422", "420", "411", "440")
    },
    "jpeg-ycbcr-unmarked": (partial(encode_jpeg, marker=b""), "jpeg", "ycbcr"),
    "jpeg-rgb-adobe": (encode_rgb_jpeg, "jpeg", "rgb"),
    "jpeg-rgb-unmarked": (partial(encode_rgb_jpeg, marker=b""), "jpeg", "rgb"),
    "jpeg-rgb-jfif": (partial(encode_rgb_jpeg, marker=JFIF_SEGMENT), "jpeg", "rgb"),
}
JPEG2000_CODECS = {
    "33003": (partial(encode_jpeg2000, colour_space="YCbCr"), 33003, "rgb"),
    "33005": (encode_jpeg2000, 33005, "rgb"),
    "33005-mct": (partial(encode_jpeg2000, mct=True), 33005, "rgb"),
}


def generate_image(seed, width=512, height=256):
    """Return purple and pink blobs."""
    noise = np.random.default_rng(seed).normal(size=(height, width)).astype(np.float32)
    density = (0.4 + 3 * cv2.GaussianBlur(noise, (0, 0), 4)).clip(0, 1)[..., None]
    return (density * (80, 40, 130) + (1 - density) * (240, 190, 215)).astype(np.uint8)


def bind_codec(codec, **options):
    return lambda path, rgb: write_encoded_pyramid(path, rgb, *codec, **options)


def write_colour_space(path, rgb, mode, photometric):
    pixels = np.asarray(Image.fromarray(rgb).convert(mode))
    tags = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER", "photometric": photometric}
    tifffile.imwrite(path, pixels, **slide_files.TILED_RGB_OPTIONS | tags)


def write_trestle(path, rgb):
    tags = {"software": "MedScan", "description": "OverlapsXY=0 0;Objective Power=20"}
    tifffile.imwrite(
        path, rgb, resolution=(0.5, 0.5), resolutionunit=1, **slide_files.TILED_RGB_OPTIONS | tags
    )


def write_ventana(path, rgb):
    xmp = b'<iScan Magnification="20" ScanRes="0.5"/>'
    with tifffile.TiffWriter(path) as tiff:
        thumbnail_tags = {"description": "Thumbnail", "extratags": [(700, 1, len(xmp), xmp)]}
        tiff.write(rgb[::8, ::8], metadata=None, **thumbnail_tags)
        for level, pixels in enumerate([rgb, downsample_by_two(rgb)]):
            tags = {"description": f"level={level} mag={20 >> level} quality=90"}
            tiff.write(pixels, **slide_files.TILED_RGB_OPTIONS | tags)


def bind_dicom(encode_tile, transfer_syntax, photometric):
    return lambda path, rgb: slide_files.write_dicom(
        path, rgb, encode_tile, transfer_syntax, photometric
    )


SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# With the red and blue primaries exchanged, applying it would change every colour.
SWAPPED_PROFILE = (
    SRGB_PROFILE.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
)
DESCRIPTIONS = {
    "comma": b"MPP = 0,5000|Left = 25,69",
    "shift-jis": "MPP = 0.5|Title = リンパ節、標本".encode("shift_jis"),
    "cp1252": "MPP = 0,5|Title = Hôpital".encode("cp1252"),
}
# These need a size that is a multiple of the tile size.
ALIGNED_WRITERS = {
    "a.mrxs": slide_files.write_mrxs,
    "philips.tiff": slide_files.write_philips_tiff,
    "raw.dcm": slide_files.write_dicom,
    "jpeg.dcm": bind_dicom(encode_jpeg, uid.JPEGBaseline8Bit, "YBR_FULL_422"),
    "jpeg-rgb.dcm": bind_dicom(encode_rgb_jpeg, uid.JPEGBaseline8Bit, "RGB"),
    "jpeg2000.dcm": bind_dicom(JPEG2000_CODECS["33005-mct"][0], uid.JPEG2000Lossless, "YBR_RCT"),
}
WRITERS = {
    **{f"{name}.svs": bind_codec(codec) for name, codec in (JPEG_CODECS | JPEG2000_CODECS).items()},
    **{f"{name}.tif": bind_codec(codec) for name, codec in JPEG_CODECS.items()},
    **{
        f"{name}.{suffix}": bind_codec(JPEG, description=description)
        for name, description in DESCRIPTIONS.items()
        for suffix in ("svs", "tif")
    },
    **{
        f"{name}.tif": partial(slide_files.write_generic_tiff, compression=name)
        for name in ("none", "lzw", "zlib", "zstd", "packbits")
    },
    "icc.tif": partial(slide_files.write_generic_tiff, iccprofile=SWAPPED_PROFILE),
    "cmyk.tif": partial(write_colour_space, mode="CMYK", photometric="separated"),
    "ycbcr.tif": partial(write_colour_space, mode="YCbCr", photometric="ycbcr"),
    "rgba.tif": partial(write_colour_space, mode="RGBA", photometric="rgb"),
    "trestle.tif": write_trestle,
    "ventana.tif": write_ventana,
    "a.ndpi": slide_files.write_ndpi,
    "a.scn": lambda path, rgb: slide_files.write_scn(path, {(600, 200): rgb}),
    **ALIGNED_WRITERS,
}


def read_level(path, level=0):
    with closing(open_reader(path)) as reader:
        return reader.read_region(level, 0, 0, *reader.level_sizes[level]).astype(int)


def assert_matches_openslide(path, seed=0, levels=None):
    """Compare sizes, pixel size, bounds, and each level in full and in a random region."""
    rng = np.random.default_rng(seed)
    with closing(open_reader(path)) as reader, openslide.OpenSlide(path) as reference:
        properties = reference.properties
        assert tuple(reader.level_sizes) == reference.level_dimensions
        assert reader.mpp == pytest.approx(
            [float(properties[f"openslide.mpp-{axis}"]) for axis in "xy"]
        )
        bounds = [
            properties.get(f"openslide.bounds-{key}") for key in ("x", "y", "width", "height")
        ]
        assert reader.bounds == (None if None in bounds else tuple(map(int, bounds)))
        for level in levels or range(reference.level_count):
            size = reference.level_dimensions[level]
            expected = composite_on_white(reference.read_region((0, 0), level, size)).astype(int)
            assert np.abs(reader.read_region(level, 0, 0, *size) - expected).max() <= 1
            x, y = rng.integers(0, np.subtract(size, 64)).tolist()
            region = reader.read_region(level, x, y, 64, 64)
            assert np.abs(region - expected[y : y + 64, x : x + 64]).max() <= 1


@pytest.mark.parametrize("name", WRITERS)
def test_reader_matches_openslide_and_the_source(name, tmp_path):
    seed = zlib.crc32(name.encode())
    size = (2 * np.random.default_rng(seed).integers(130, 220, 2)).tolist()
    rgb = generate_image(seed) if name in ALIGNED_WRITERS else generate_image(seed, *size)
    WRITERS[name](path := tmp_path / name, rgb)
    assert_matches_openslide(path, seed)
    with open_slide(path) as slide:
        assert (slide.frame.height, slide.frame.width) == rgb.shape[:2] and slide.reader.version
        actual = slide.read_region(0, 0, slide.frame.width, slide.frame.height, 0.5)
    assert np.abs(actual - rgb.astype(int)).mean() < 3


@pytest.mark.parametrize(
    "codec",
    [
        (partial(encode_jpeg2000, colour_space="YCbCr"), 34712, "ycbcr"),
        (partial(encode_jpeg2000, mct=True), 34712, "ycbcr"),
        JPEG2000_CODECS["33003"],
        (encode_jpeg2000, 33004, "rgb"),
        (encode_jpeg, "jpeg", "rgb"),
    ],
)
@pytest.mark.parametrize("name", ["a.tif", "a.svs"])
def test_codec_unsupported_by_openslide_matches_the_source(name, codec, tmp_path):
    write_encoded_pyramid(tmp_path / name, rgb := generate_image(0), *codec)
    assert np.abs(read_level(tmp_path / name) - rgb).mean() < 3


def test_ybr_full_dicom_is_rejected_with_the_reason(tmp_path):
    encode_tile = partial(encode_jpeg, subsampling="444")
    path = tmp_path / "a.dcm"
    slide_files.write_dicom(path, generate_image(0), encode_tile, uid.JPEGBaseline8Bit, "YBR_FULL")
    with pytest.raises(QulymphError, match=r"does not read.*YBR_FULL"):
        open_reader(path)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.svs", JPEG),
        ("a.svs", JPEG2000_CODECS["33003"]),
        ("a.tif", JPEG),
        ("a.tif", DEFLATE),
        ("a.tif", JPEG_CODECS["jpeg-rgb-jfif"]),
    ],
)
def test_missing_tiles_are_white_at_level_0_and_rendered_at_reduced_levels(name, codec, tmp_path):
    rgb = generate_image(0, 640, 512)
    write_encoded_pyramid(path := tmp_path / name, rgb, *codec, missing=[{0, 5, 10, 15, 7}, {1, 3}])
    assert_matches_openslide(path, levels=[0])
    assert read_level(path)[128:256, 256:384].min() == 255
    rgb[:, :128] = rgb[128:256, 256:384] = 255
    error = np.abs(read_level(path, 1) - downsample_by_two(rgb))
    assert error[:128, 128:256].mean() < 3 and error[128:, :128].mean() < 3


def test_missing_ome_tiff_tiles_are_white_and_do_not_crop(tmp_path):
    rgb = generate_image(0)
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif", ome=True) as tiff:
        write_page = partial(slide_files.write_encoded_page, tiff)
        write_page(rgb, *DEFLATE, missing={0, 4}, subifds=1, metadata={})
        write_page(downsample_by_two(rgb), *DEFLATE, missing={0, 1}, subfiletype=1)
    rgb[:, :128] = 255
    with open_slide(path, 0.5) as slide:
        assert np.array_equal(slide.read_region(0, 0, 512, 256, 0.5), rgb)
    assert np.abs(read_level(path, 1) - downsample_by_two(rgb)).max() <= 1


def test_corrections_on_an_uncropped_sparse_tiff_are_offset_by_its_bounds(tmp_path):
    missing = [{0, 1, 2, 3, 4}, ()]
    write_encoded_pyramid(tmp_path / "a.tif", generate_image(0), *JPEG, missing=missing)
    store = load_corrections(tmp_path)
    with open_slide(tmp_path / "a.tif") as slide:
        assert slide.frame == Frame(384, 128, (1, 0, 128, 0, 1, 128))
        legacy_identity = compute_identity(slide, Frame(512, 256), "")
        store.add([Correction(legacy_identity, "a.tif", 300, 200, None, "deleted")])
        (correction,) = store.list_active(resolve_slide_identity(store, slide))
    assert (correction.x, correction.y) == (172, 72)


def write_jpeg_ome(path, rgb, **options):
    tifffile.imwrite(path, rgb, compression="jpeg", **options)


def save_plain_image(path, rgb, mode="RGB", **options):
    Image.fromarray(rgb).convert(mode).save(path, **options)


JPEG_WRITERS = {
    **{name: WRITERS[name] for name in ("a.ndpi", "jpeg.dcm", "comma.svs", "jpeg-420.svs")},
    **{f"{name}.tif": WRITERS[f"{name}.tif"] for name in JPEG_CODECS},
    "tiles.ome.tif": partial(write_jpeg_ome, tile=(128, 128)),
    "strips.ome.tif": partial(write_jpeg_ome, rowsperstrip=64),
    "planar.tif": lambda path, rgb: write_jpeg_ome(
        path, rgb.transpose(2, 0, 1), planarconfig="separate", **slide_files.TILED_RGB_OPTIONS
    ),
    "shared-tables.tif": partial(save_plain_image, compression="jpeg"),
    "baseline.jpg": save_plain_image,
    "progressive.jpg": partial(save_plain_image, progressive=True),
    "restart-markers.jpg": partial(save_plain_image, restart_marker_rows=1),
    "cmyk.jpg": partial(save_plain_image, mode="CMYK", quality=90),
    "rgb.jpg": partial(save_plain_image, keep_rgb=True),
    "411.jpg": lambda path, rgb: path.write_bytes(encode_jpeg(rgb, "411")),
}


@pytest.mark.parametrize("name", JPEG_WRITERS)
def test_truncated_jpeg_data_is_an_error(name, tmp_path):
    JPEG_WRITERS[name](path := tmp_path / name, rgb := generate_image(0))
    assert np.abs(read_level(path) - rgb).mean() < 4
    content = bytearray(path.read_bytes())
    offset = content.index(b"\xff\xda\x00") + 300  # Inside the first scan.
    content[offset : offset + 2] = b"\xff\xd9"
    path.write_bytes(content)
    with pytest.raises(QulymphError, match=r"damaged.*JPEG"), open_slide(path, 0.5) as slide:
        slide.read_region(0, 0, 512, 256, 0.5)


@pytest.mark.parametrize("name", ["a.svs", "a.tif"])
def test_truncated_jpeg2000_data_is_an_error(name, tmp_path):
    codec = (lambda tile: encode_jpeg2000(tile)[:3000]), 33005, "rgb"
    write_encoded_pyramid(tmp_path / name, generate_image(0), *codec)
    with pytest.raises(QulymphError, match="damaged"), open_slide(tmp_path / name) as slide:
        slide.read_region(0, 0, 512, 256, 0.5)


def test_truncated_png_data_is_an_error_but_black_rows_are_not(tmp_path):
    rgb = generate_image(0)
    rgb[200:] = 0
    save_plain_image(path := tmp_path / "a.png", rgb)
    assert np.array_equal(read_level(path), rgb)
    content = bytearray(path.read_bytes())
    content[20:24] = (300).to_bytes(4)  # The header's height, and then its checksum.
    content[29:33] = zlib.crc32(content[12:29]).to_bytes(4)
    path.write_bytes(content)
    with pytest.raises(QulymphError, match="ends before the last row"):
        open_reader(path)


def test_plain_jpeg_ignores_orientation_profile_and_extraneous_bytes(tmp_path):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6  # Orientation: rotated by 90 degrees.
    rgb = generate_image(0)
    save_plain_image(buffer, rgb, format="JPEG", exif=exif, icc_profile=SWAPPED_PROFILE)
    (tmp_path / "a.jpg").write_bytes(buffer.getvalue()[:-2] + bytes(20) + b"\xff\xd9")
    assert np.abs(read_level(tmp_path / "a.jpg") - rgb).mean() < 3


def test_scn_file_with_two_scans_is_read_completely(tmp_path):
    first, second = generate_image(0), generate_image(1, 300, 200)
    slide_files.write_scn(path := tmp_path / "a.scn", {(100, 60): first, (900, 500): second})
    assert_matches_openslide(path)
    with open_slide(path) as slide:
        actual = slide.read_region(0, 0, 1100, 640, 0.5).astype(int)
    assert np.abs(actual[:256, :512] - first).mean() < 3
    assert np.abs(actual[440:, 800:] - second).mean() < 3 and actual[256:440].min() == 255


@pytest.mark.parametrize("second_size", [(512, 256), (256, 128), (300, 300), (600, 400)])
@pytest.mark.parametrize("tile", [None, (128, 128)])
@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
def test_second_scan_in_a_tiff_is_an_error(name, tile, second_size, tmp_path):
    tags = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER", "tile": tile}
    with tifffile.TiffWriter(tmp_path / name) as tiff:
        for rgb in generate_image(0), generate_image(1, *second_size):
            tiff.write(rgb, metadata={} if "ome" in name else None, **tags)
    with pytest.raises(QulymphError, match="several images"):
        open_reader(tmp_path / name)


def test_untagged_levels_and_a_label_are_not_a_second_scan(tmp_path):
    rgb = generate_image(0, 601, 403)
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for pixels in rgb, downsample_by_two(rgb), rgb[::4, ::4]:
            tiff.write(pixels, **slide_files.TILED_RGB_OPTIONS)
        tiff.write(generate_image(1, 400, 400), description="Label", metadata=None)
    assert np.array_equal(read_level(tmp_path / "a.tif"), rgb)
    assert np.array_equal(read_level(tmp_path / "a.tif", 1), downsample_by_two(rgb))


def test_scanner_z_stack_is_an_error(tmp_path):
    rgb = generate_image(0)
    slide_files.write_ndpi(tmp_path / "a.ndpi", rgb, z_count=3)
    slide_files.write_scn(tmp_path / "a.scn", {(100, 60): rgb}, z_count=3)
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        for _ in range(2):
            tiff.write(
                rgb, description="Aperio Image Library\n|MPP = 0.5", **slide_files.TILED_RGB_OPTIONS
            )
    for name in "a.ndpi", "a.scn", "a.svs":
        with pytest.raises(QulymphError, match="focal planes"):
            open_reader(tmp_path / name)


def test_failed_allocation_is_reported_as_out_of_memory(tmp_path, monkeypatch):
    def fail_allocation(*_):
        raise MemoryError

    save_plain_image(path := tmp_path / "a.png", generate_image(0))
    with open_slide(path, 0.5) as slide, pytest.raises(OutOfMemoryError):
        monkeypatch.setattr(slide.reader, "read_region", fail_allocation)
        slide.read_region(0, 0, 64, 64, 0.5)
    monkeypatch.setattr(Image.Image, "convert", fail_allocation)
    with pytest.raises(OutOfMemoryError):
        open_reader(path)
