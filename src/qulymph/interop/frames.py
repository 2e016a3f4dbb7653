"""The cells of a slide as a GeoDataFrame or AnnData. Both need the extra `notebook`."""

from io import BytesIO
from typing import TYPE_CHECKING, cast

import h5py
import pyarrow as pa

from qulymph.interop.arrow_tables import (
    build_empty_cell_table,
    get_pixel_size,
    iterate_cell_tables,
)
from qulymph.interop.h5ad import H5adWriter
from qulymph.pipeline.analysis import SlideAnalysis

if TYPE_CHECKING:
    from anndata import AnnData
    from geopandas import GeoDataFrame


def build_geodataframe(analysis: SlideAnalysis) -> GeoDataFrame:
    """Return one row for each cell, with the columns of the exported table `cells`.

    The active geometry is `outline_um`, in the frame of the plots; `outline_px` is in QuPath's.
    `attrs` has `mpp_x` and `mpp_y`. Needs geopandas, from the extra `notebook`.
    """
    from geopandas import GeoDataFrame, GeoSeries

    tables = [table for _, table in iterate_cell_tables(analysis, ["cells"])]
    frame = pa.concat_tables(tables or [build_empty_cell_table(analysis)]).to_pandas()
    outlines_px = GeoSeries.from_wkb(frame["outline_px"])
    outlines_um = outlines_px.transform(lambda points_px: points_px * analysis.slide.mpp)
    frame = frame.assign(outline_px=outlines_px, outline_um=outlines_um)
    cells = GeoDataFrame(frame, geometry="outline_um")
    cells.attrs = get_pixel_size(analysis)
    return cells


def build_anndata(analysis: SlideAnalysis) -> AnnData:
    """Return the cells with their whole-slide neighbour graph, in the layout that `export` writes.

    `X` has the measurements, and `obs` has `type` and `compartment`. `obsm` has `spatial`, in µm,
    and the segmenter's `features`. `obsp` has `spatial_connectivities` and `spatial_distances`
    for all pairs within 15.6 µm. Needs anndata, from the extra `notebook`.
    """
    from anndata.io import read_elem

    with h5py.File(BytesIO(), "w") as file:
        writer = H5adWriter(file, analysis)
        for name, table in iterate_cell_tables(analysis, ["cells", "neighbours"]):
            writer.append_table(name, table)
        writer.finish({}, {})
        return cast("AnnData", read_elem(file))
