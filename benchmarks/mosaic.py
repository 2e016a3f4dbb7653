"""A slide tiled from copies of a smaller one, to check time and memory on large input.

    python benchmarks/mosaic.py SLIDE OUT.tif --across 5 --down 2 [--mpp 0.25] [--part X Y SIDE]

`--part` takes only a square of the slide, in its pixels.
"""

from functools import cache, partial
from pathlib import Path

import click
import imagecodecs
import tifffile

from qulymph.slides.slide import open_slide

TILE_PX = 256


@click.command()
@click.argument("source", type=Path)
@click.argument("out", type=Path)
@click.option("--across", default=5)
@click.option("--down", default=2)
@click.option("--mpp", type=float, help="Of the mosaic. [default: the slide's]")
@click.option("--part", nargs=3, type=int)
def main(source, out, across, down, mpp, part):
    with open_slide(source) as slide, tifffile.TiffWriter(out, bigtiff=True) as tiff:
        base_mpp = mpp or slide.mpp[0]
        origin_um = slide.mpp * (part[:2] if part else 0)
        size_um = slide.mpp * part[2] if part else slide.size_um
        columns, rows = (size_um / base_mpp + 1) // (4 * TILE_PX) * 4

        @cache
        def encode_tile(mpp, column, row):
            x, y = origin_um / mpp + (column * TILE_PX, row * TILE_PX)
            return imagecodecs.jpeg8_encode(
                slide.read_region(x, y, TILE_PX, TILE_PX, mpp), level=85
            )

        for downsample in (1, 4):
            column_count, row_count = int(columns // downsample), int(rows // downsample)
            encode_level_tile = partial(encode_tile, base_mpp * downsample)
            tiff.write(
                (
                    encode_level_tile(x % column_count, y % row_count)
                    for y in range(row_count * down)
                    for x in range(column_count * across)
                ),
                shape=(row_count * down * TILE_PX, column_count * across * TILE_PX, 3),
                dtype="uint8",
                tile=(TILE_PX, TILE_PX),
                compression="jpeg",
                resolution=(1e4 / base_mpp / downsample,) * 2,
                resolutionunit="CENTIMETER",
                subfiletype=int(downsample > 1),
                metadata=None,
            )


if __name__ == "__main__":
    main()
