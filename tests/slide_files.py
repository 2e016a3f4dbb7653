"""Test images at 0.5 µm/px, and writers of each slide format with its vendor's layout."""

import io
import struct

import imagecodecs
import numpy as np
import tifffile
import zarr
from PIL import Image
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

from qulymph.slides.slide import open_slide

TILED_RGB_OPTIONS = {"tile": (128, 128), "photometric": "rgb", "metadata": None}
LABEL_IMAGE = np.full((160, 160, 3), (0, 255, 0), np.uint8)
"""Pure green, which does not occur in tissue."""


def downsample_by_two(rgb):
    """Return the means of the 2 x 2 blocks of `rgb`."""
    return np.asarray(Image.fromarray(rgb).reduce(2))


def write_generic_tiff(path, rgb, **options):
    """Write a tiled TIFF with two levels. `options` go to `TiffWriter.write`."""
    with tifffile.TiffWriter(path) as tiff:
        for level, pixels in enumerate([rgb, downsample_by_two(rgb)]):
            resolution_tags = {"resolution": (2e4 / 2**level,) * 2, "resolutionunit": "CENTIMETER"}
            tiff.write(pixels, subfiletype=level, **resolution_tags, **TILED_RGB_OPTIONS | options)


def write_svs(path, rgb, compression="jpeg"):
    """Write an Aperio file with one level, a thumbnail and a label."""
    header = "Aperio Image Library v12\n"
    with tifffile.TiffWriter(path) as tiff:
        description = f"{header}{rgb.shape[1]}x{rgb.shape[0]}|AppMag = 20|MPP = 0.5"
        tiff.write(rgb, description=description, compression=compression, **TILED_RGB_OPTIONS)
        tiff.write(rgb[::8, ::8], description=header, metadata=None)
        tiff.write(LABEL_IMAGE, description=f"{header}label 160x160", subfiletype=1, metadata=None)


def write_ome_tiff(path, rgb, planar=False):
    """Write the label first, as converters do, and the pixel size only in the description."""
    sizes = {f"PhysicalSize{axis}": 500 for axis in "XY"}
    sizes |= {f"{key}Unit": "nm" for key in sizes}
    layout = TILED_RGB_OPTIONS | {
        "planarconfig": "separate" if planar else "contig",
        "compression": "zlib",
    }
    levels = [rgb, downsample_by_two(rgb)]
    if planar:
        levels = [pixels.transpose(2, 0, 1) for pixels in levels]
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(LABEL_IMAGE, metadata={"Name": "label"})
        tiff.write(levels[0], subifds=1, **layout | {"metadata": sizes})
        tiff.write(levels[1], subfiletype=1, **layout)


def write_imagej_tiff(path, rgb):
    """Write an untiled TIFF whose unit is in an ImageJ description."""
    tifffile.imwrite(path, rgb, imagej=True, resolution=(2, 2), metadata={"unit": "micron"})


def write_philips_tiff(path, rgb):
    """Write a Philips TIFF with two levels."""

    def format_attribute(name, content):
        return f'<Attribute Name="{name}">{content}</Attribute>'

    def format_array(name, object_type, *contents):
        objects = "".join(
            f'<DataObject ObjectType="{object_type}">{item}</DataObject>' for item in contents
        )
        return format_attribute(name, f"<Array>{objects}</Array>")

    spacings = [format_attribute("DICOM_PIXEL_SPACING", f'"{mm}" "{mm}"') for mm in (0.0005, 0.001)]
    levels = format_array(
        "PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", "PixelDataRepresentation", *spacings
    )
    image = format_attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacings[0] + levels
    images = format_array("PIM_DP_SCANNED_IMAGES", "DPScannedImage", image)
    description = f'<DataObject ObjectType="DPUfsImport">{images}</DataObject>'
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(rgb, description=description, software="Philips DP v1.0", **TILED_RGB_OPTIONS)
        tiff.write(downsample_by_two(rgb), subfiletype=1, **TILED_RGB_OPTIONS)


def split_tiles(rgb):
    """Return the 128 px tiles of `rgb` in row-major order."""
    return [
        rgb[y : y + 128, x : x + 128]
        for y in range(0, len(rgb), 128)
        for x in range(0, rgb.shape[1], 128)
    ]


def write_mrxs(path, rgb):
    """Write a MIRAX preview file and its data directory, with one level."""
    Image.fromarray(LABEL_IMAGE).save(path, "JPEG")
    data_directory = path.with_suffix("")
    data_directory.mkdir()
    (data_directory / "Slidedat.ini").write_text(
        f"""[GENERAL]
SLIDE_ID={"0" * 32}
IMAGENUMBER_X={rgb.shape[1] // 128}
IMAGENUMBER_Y={len(rgb) // 128}
OBJECTIVE_MAGNIFICATION=20
[HIERARCHICAL]
INDEXFILE=Index.dat
HIER_COUNT=1
HIER_0_NAME=Slide zoom level
HIER_0_COUNT=1
HIER_0_VAL_0_SECTION=LEVEL
NONHIER_COUNT=1
NONHIER_0_NAME=Scan data layer
NONHIER_0_COUNT=1
NONHIER_0_VAL_0=Nothing
[DATAFILE]
FILE_COUNT=1
FILE_0=Data0000.dat
[LEVEL]
IMAGE_CONCAT_FACTOR=0
OVERLAP_X=0
OVERLAP_Y=0
MICROMETER_PER_PIXEL_X=0.5
MICROMETER_PER_PIXEL_Y=0.5
IMAGE_FILL_COLOR_BGR=16777215
DIGITIZER_WIDTH=128
DIGITIZER_HEIGHT=128
IMAGE_FORMAT=PNG
"""
    )
    data = io.BytesIO()
    records = []
    for tile_index, tile in enumerate(split_tiles(rgb)):
        start = data.tell()
        Image.fromarray(tile).save(data, "PNG")
        records += [tile_index, start, data.tell() - start, 0]
    (data_directory / "Data0000.dat").write_bytes(data.getvalue())
    # Two roots, the level's pointer, an empty first page, and the page of tiles.
    index_values = [45, 45, 49, 0, 57, len(records) // 4, 0, *records]
    index = b"01.02" + b"0" * 32 + struct.pack(f"<{len(index_values)}i", *index_values)
    (data_directory / "Index.dat").write_bytes(index)


def write_dicom(
    path, rgb, encode_tile=None, transfer_syntax=uid.ExplicitVRLittleEndian, photometric="RGB"
):
    """Write two levels, the second in a file beside `path`."""
    series = uid.generate_uid(entropy_srcs=[path.name])
    for level, pixels in enumerate([rgb, downsample_by_two(rgb)]):
        measures = Dataset()
        measures.PixelSpacing = [0.0005 * 2**level] * 2
        functional_groups = Dataset()
        functional_groups.PixelMeasuresSequence = [measures]
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = transfer_syntax
        attributes = {
            "SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage,
            "SOPInstanceUID": f"{series[:40]}1.{level}",
            "SeriesInstanceUID": series,
            "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
            "DimensionOrganizationType": "TILED_FULL",
            "PhotometricInterpretation": photometric,
            "TotalPixelMatrixRows": len(pixels),
            "TotalPixelMatrixColumns": pixels.shape[1],
            "NumberOfFrames": len(split_tiles(pixels)),
            "SharedFunctionalGroupsSequence": [functional_groups],
            "PixelData": np.array(split_tiles(pixels)).tobytes(),
        }
        if encode_tile:
            attributes["PixelData"] = encapsulate(
                [encode_tile(tile) for tile in split_tiles(pixels)]
            )
        dataset.update(
            attributes | {"Rows": 128, "Columns": 128, "SamplesPerPixel": 3, "HighBit": 7}
        )
        dataset.update({"BitsAllocated": 8, "BitsStored": 8})
        dataset.update({"PixelRepresentation": 0, "PlanarConfiguration": 0})
        level_path = path.with_stem(f"{path.stem}-small") if level else path
        dataset.save_as(level_path, enforce_file_format=True)


def write_ome_zarr(path, planes, zarr_format=2, group_path=""):
    """Write RGB `planes` as t, c, z, y, x in two levels: OME-NGFF 0.4, or 0.5 with format 3."""
    zarr.open_group(path, mode="a", zarr_format=zarr_format)
    group = zarr.open_group(path, path=group_path, mode="a", zarr_format=zarr_format)
    datasets = []
    for level, stack in enumerate([planes, [*map(downsample_by_two, planes)]]):
        data = np.transpose(stack, (3, 0, 1, 2))[None]
        separator = {"name": "v2" if zarr_format == 2 else "default", "separator": "/"}
        group.create_array(
            str(level), data=data, chunks=(1, 1, 1, 128, 128), chunk_key_encoding=separator
        )
        scale = {"type": "scale", "scale": [1, 1, 1, 0.5 * 2**level, 0.5 * 2**level]}
        datasets.append({"path": str(level), "coordinateTransformations": [scale]})
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    metadata = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    group.attrs.update(metadata if zarr_format == 2 else {"ome": metadata | {"version": "0.5"}})


def encode_jpeg(tile, subsampling="420", colour_space="YCbCr", marker=None):
    """Return `tile` as JPEG data.

    `marker` replaces the JFIF or Adobe segment that names the colour space; b"" removes it.
    """
    jpeg = imagecodecs.jpeg8_encode(
        np.ascontiguousarray(tile), 90, outcolorspace=colour_space, subsampling=subsampling
    )
    return jpeg if marker is None else jpeg[:2] + marker + jpeg[4 + int.from_bytes(jpeg[4:6]) :]


def encode_jpeg2000(tile, colour_space="RGB", mct=False):
    """Return `tile` as a JPEG 2000 codestream. `mct` enables the component transform."""
    components = np.asarray(Image.fromarray(tile).convert(colour_space))
    return imagecodecs.jpeg2k_encode(components, codecformat="j2k", mct=mct)


def write_encoded_page(tiff, rgb, encode_tile, compression, photometric, missing=(), **options):
    """Write a page of 128 px tiles, omitting those whose index is in `missing`."""
    padded = np.pad(rgb, [(0, -len(rgb) % 128), (0, -rgb.shape[1] % 128), (0, 0)], "edge")
    tiles = [
        b"" if i in missing else encode_tile(tile) for i, tile in enumerate(split_tiles(padded))
    ]
    layout = TILED_RGB_OPTIONS | {"shape": rgb.shape, "dtype": np.uint8, "photometric": photometric}
    if compression == "jpeg":  # Otherwise tifffile always declares YCbCr 4:2:0.
        layout |= {"compressionargs": {"outcolorspace": photometric}, "subsampling": (1, 1)}
    tiff.write(iter(tiles), compression=compression, **layout | options)


def write_encoded_pyramid(path, rgb, *codec, missing=((), ()), description=None):
    """Write two levels: an SVS file if `path` ends in .svs, or else a generic TIFF."""
    with tifffile.TiffWriter(path) as tiff:
        for level, pixels in enumerate([rgb, downsample_by_two(rgb)]):
            if path.suffix == ".svs":
                header = b"Aperio Image Library v12\n%dx%d" % pixels.shape[1::-1]
                tags = {"description": header + b"|AppMag = 20|" + (description or b"MPP = 0.5")}
            else:
                tags = {"resolution": (2e4 / 2**level,) * 2, "resolutionunit": "CENTIMETER"}
                tags |= {"subfiletype": level, "description": description}
            write_encoded_page(tiff, pixels, *codec, missing=missing[level], **tags)
            if path.suffix == ".svs" and level == 0:
                tiff.write(rgb[::8, ::8], description=header, metadata=None)


def write_scn(path, scans_by_origin, z_count=1):
    """Write a macro image and two levels of each scan, on a canvas of 2048 x 1024 pixels."""
    pages = []
    images = []
    macro = (np.full((128, 256, 3), 240, np.uint8), (0, 0), 4000)
    scans = [(rgb, origin, 500) for origin, rgb in scans_by_origin.items()]
    for rgb, (x, y), nm_per_px in [macro, *scans]:
        dimensions = ""
        height, width = rgb.shape[:2]
        for z_index in range(z_count if images else 1):
            for level, pixels in enumerate([rgb, downsample_by_two(rgb)]):
                size = f'sizeX="{pixels.shape[1]}" sizeY="{len(pixels)}"'
                plane = f'z="{z_index}"' if z_count > 1 else ""
                dimensions += f'<dimension {size} r="{level}" {plane} ifd="{len(pages)}"/>'
                pages.append((pixels, 1e7 / nm_per_px / 2**level))
        images.append(
            '<image name="a"><creationDate>2020</creationDate><device model="SCN400" version="1"/>'
            f'<pixels sizeX="{width}" sizeY="{height}">{dimensions}</pixels>'
            f'<view sizeX="{width * nm_per_px}" sizeY="{height * nm_per_px}" '
            f'offsetX="{x * 500}" offsetY="{y * 500}"/><scanSettings><objectiveSettings>'
            "<objective>20</objective></objectiveSettings><illuminationSettings>"
            "<numericalAperture>0.4</numericalAperture>"
            "<illuminationSource>brightfield</illuminationSource>"
            "</illuminationSettings></scanSettings></image>"
        )
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="1024000" sizeY="512000">{"".join(images)}</collection></scn>'
    )
    with tifffile.TiffWriter(path) as tiff:
        for index, (pixels, pixels_per_cm) in enumerate(pages):
            tags = {"resolution": (pixels_per_cm, pixels_per_cm), "resolutionunit": "CENTIMETER"}
            tags["description"] = None if index else description
            tiff.write(pixels, compression="jpeg", **TILED_RGB_OPTIONS | tags)


def write_ndpi(path, rgb, z_count=1):
    """Write each level as one JPEG strip, in a TIFF with 64-bit directory offsets."""
    content = bytearray(b"II*\0" + bytes(8))
    pointer_offset = 4
    for level, pixels in enumerate([rgb, downsample_by_two(rgb)]):
        for z_index in range(z_count):
            buffer = io.BytesIO()
            Image.fromarray(pixels).save(buffer, "JPEG", quality=90, subsampling=0)
            data_offset = len(content)
            content += struct.pack("<3H2I", 8, 8, 8, 20_000 >> level, 1) + b"Hamamatsu\0"
            content += (jpeg := buffer.getvalue()) + bytes(len(jpeg) % 2)
            (magnification,) = struct.unpack("<I", struct.pack("<f", 20 / 2**level))
            # Each is a tag code, a data type, a count, and a value or its offset.
            entries = [(256, 4, 1, pixels.shape[1]), (257, 4, 1, len(pixels))]
            entries += [(258, 3, 3, data_offset), (259, 3, 1, 7), (262, 3, 1, 6)]
            entries += [(271, 2, 10, data_offset + 14), (273, 4, 1, data_offset + 24)]
            entries += [(277, 3, 1, 3), (278, 4, 1, len(pixels)), (279, 4, 1, len(jpeg))]
            entries += [(282, 5, 1, data_offset + 6), (283, 5, 1, data_offset + 6), (296, 3, 1, 3)]
            entries += [
                (65420, 4, 1, 1),
                (65421, 11, 1, magnification),
                (65424, 9, 1, 1000 * z_index),
            ]
            struct.pack_into("<Q", content, pointer_offset, len(content))
            content += struct.pack("<H", len(entries))
            content += b"".join(struct.pack("<HHII", *entry) for entry in entries)
            pointer_offset = len(content)
            content += bytes(8 + 4 * len(entries))
    path.write_bytes(content)


def scale_density(rgb, factor):
    """Return `rgb` with its optical density multiplied by `factor`."""
    return (255 * ((rgb + 1.0) / 256) ** factor).astype(np.uint8)


def write_lossless_tiff(path, rgb, mpp=(0.5, 0.5)):
    """Write a lossless single-level tiled TIFF with x and y pixel size `mpp`; return `path`."""
    resolution = 1e4 / mpp[0], 1e4 / mpp[1]
    tifffile.imwrite(path, rgb, tile=(256, 256), resolution=resolution, resolutionunit="CENTIMETER")
    return path


def read_real_node(data, x, y, size):
    """Return a square of `size` pixels from the real lymph node in the test data directory."""
    with open_slide(data / "slides/node_with_follicles_20x.tif") as slide:
        return slide.read_region(x, y, size, size, 0.5)
