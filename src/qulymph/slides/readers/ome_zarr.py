"""OME-Zarr directories (OME-NGFF 0.4 and 0.5), as QuPath and bioformats2raw write them."""

from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qulymph.errors import QulymphError
from qulymph.slides.readers.base import NotRgbError, SlideReader, get_decoder_version
from qulymph.slides.readers.focus import select_plane
from qulymph.slides.readers.missing_tiles import TileGrid, read_filled_region
from qulymph.slides.readers.scan_selection import StoredImage, select_scan

_MICRONS_PER_UNIT = {"nanometer": 1e-3, "micrometer": 1.0, "millimeter": 1e3, "meter": 1e6}
_CHANNEL_COLOURS = ["FF0000", "00FF00", "0000FF"]


def find_zarr_root(path: Path) -> Path | None:
    """Return the `.zarr` directory that `path` is, or whose metadata file `path` is."""
    is_metadata = path.name in (".zattrs", ".zgroup", "zarr.json", "METADATA.ome.xml")
    candidates = list(path.parents)[:2] if is_metadata else [path]
    return next((root for root in candidates if root.suffix.lower() == ".zarr"), None)


class _Multiscale:
    """One image of an OME-Zarr directory."""

    def __init__(self, group: Any) -> None:
        attributes = group.attrs.get("ome", group.attrs)
        metadata = attributes["multiscales"][0]
        # Before 0.4 an axis is only a name, and before 0.3 there are always five.
        axes = [
            axis if isinstance(axis, dict) else {"name": axis}
            for axis in metadata.get("axes", "tczyx")
        ]
        self.axes = [axis["name"].lower() for axis in axes]
        self.arrays = [group[dataset["path"]] for dataset in metadata["datasets"]]
        self.sizes = dict(zip(self.axes, self.arrays[0].shape, strict=True))
        self.level_sizes = [self.get_xy(array.shape) for array in self.arrays]
        channels = attributes.get("omero", {}).get("channels", [])
        self.colours = [channel.get("color", "").upper() for channel in channels]
        scale = np.array([_MICRONS_PER_UNIT.get(axis.get("unit", ""), 0.0) for axis in axes])
        transforms = [
            transform
            for section in (metadata["datasets"][0], metadata)
            for transform in section.get("coordinateTransformations", [])
            if transform["type"] == "scale"
        ]
        for transform in transforms:
            scale *= np.array(transform["scale"], float)
        mpp = self.get_xy(scale.tolist())
        self.mpp = mpp if transforms and min(mpp) > 0 else None

    def get_xy(self, values: Any) -> tuple[Any, Any]:
        """Return the x and y elements of `values`, which has one element for each axis."""
        return values[self.axes.index("x")], values[self.axes.index("y")]

    def read_plane(
        self, z_index: int, level: int, x: int, y: int, width: int, height: int
    ) -> NDArray[np.uint8]:
        """Return (height, width, channels), with the channels in their stored order."""
        ranges = {"y": slice(y, y + height), "x": slice(x, x + width), "c": slice(None)}
        selection = tuple(ranges.get(axis, z_index if axis == "z" else 0) for axis in self.axes)
        remaining_axes = [axis for axis in self.axes if axis in ranges]
        order = [remaining_axes.index(axis) for axis in ranges if axis in remaining_axes]
        pixels: NDArray[np.uint8] = self.arrays[level][selection]
        return np.atleast_3d(pixels.transpose(order))

    def to_stored_image(self) -> StoredImage:
        """Return the first plane of level 0, as a candidate for `select_scan`."""
        mpp_x = self.mpp[0] if self.mpp else None
        return StoredImage(self.level_sizes[0], mpp_x, partial(self.read_plane, 0, 0))


def _open_image(path: Path, series_index: int | None) -> _Multiscale:
    import zarr

    root: Any = zarr.open_group(zarr.storage.LocalStore(path, read_only=True), mode="r")
    if "multiscales" in root.attrs.get("ome", root.attrs):
        return _Multiscale(root)
    names = sorted((name for name in root.group_keys() if name.isdecimal()), key=int)
    if not names:
        raise NotImplementedError("it has no OME-NGFF multiscales metadata")
    images = [_Multiscale(root[name]) for name in names]
    if series_index is None:
        series_index = select_scan([image.to_stored_image() for image in images])
    return images[series_index]


class OmeZarrReader(SlideReader):
    """Reads an OME-Zarr directory.

    `series_index` selects an image of a bioformats2raw layout; None selects the scan.
    """

    def __init__(
        self, path: Path, z_index: int | None = None, series_index: int | None = None
    ) -> None:
        self._path = path
        image = _open_image(path, series_index)
        self._image = image
        if image.arrays[0].dtype != np.uint8 or image.sizes.get("c") != 3:
            raise NotRgbError(path)
        for axis, size in image.sizes.items():
            if axis not in ("c", "z", "y", "x") and size > 1:
                raise NotImplementedError(f"its axis {axis} has {size} values")
        has_rgb_colours = set(image.colours) == set(_CHANNEL_COLOURS)
        self._channel_order = [
            image.colours.index(colour) if has_rgb_colours else index
            for index, colour in enumerate(_CHANNEL_COLOURS)
        ]
        self.mpp = image.mpp
        self.z_count = image.sizes.get("z", 1)
        # A level that is also downsampled along z has no counterpart of each plane.
        self.level_sizes = [
            size
            for size, array in zip(image.level_sizes, image.arrays, strict=True)
            if "z" not in image.axes or array.shape[image.axes.index("z")] == self.z_count
        ]
        self.z_index = select_plane(self._read_plane, self.z_count, self.level_sizes, z_index)
        self._grids = [self._find_missing_chunks(level) for level in range(len(self.level_sizes))]
        self.variant = f"series {series_index}" if series_index else ""
        self.version = (*get_decoder_version("zarr", "numcodecs"), self.z_index)

    def _find_missing_chunks(self, level: int) -> TileGrid:
        """Return the chunk grid of `level`.

        Raises if a chunk is stored for only some channels, as after an interrupted copy.
        """
        axes = self._image.axes
        array = self._image.arrays[level]
        file_shape = array.shards or array.chunks
        chunk_sizes = dict(zip(axes, file_shape, strict=True))
        chunk_counts = {
            axis: -(-size // chunk_sizes[axis])
            for axis, size in zip(axes, array.shape, strict=True)
        }
        is_missing = np.zeros((chunk_counts["c"], chunk_counts["y"], chunk_counts["x"]), bool)
        # With another fill value, such as white, an omitted chunk is that colour by design.
        if not array.fill_value:
            for channel, row, column in product(*map(range, is_missing.shape)):
                position = {"c": channel, "y": row, "x": column}
                position["z"] = self.z_index // chunk_sizes.get("z", 1)
                key = array.metadata.encode_chunk_key(tuple(position.get(axis, 0) for axis in axes))
                is_missing[channel, row, column] = not (self._path / array.path / key).is_file()
        if (is_missing.any(0) != is_missing.all(0)).any() or (level == 0 and is_missing.all()):
            raise QulymphError(
                f"{self._path} lacks chunk files of level {level}; copy it again from its source."
            )
        return TileGrid(self.level_sizes[level], self._image.get_xy(file_shape), is_missing[0])

    def _read_plane(
        self, z_index: int, level: int, x: int, y: int, width: int, height: int
    ) -> NDArray[np.uint8]:
        pixels = self._image.read_plane(z_index, level, x, y, width, height)
        return np.ascontiguousarray(pixels[..., self._channel_order])

    def read_region(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        """Return (height, width, 3) RGB pixels of plane `z_index`, with missing chunks filled."""
        read_level = partial(self._read_plane, self.z_index)
        return read_filled_region(read_level, self._grids, level, x, y, width, height)

    def close(self) -> None:
        """Do nothing, since a Zarr store keeps no file open."""
