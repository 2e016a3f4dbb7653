"""Matplotlib plots of a slide's cells, compartments and attention. The axes are in slide µm."""

from collections.abc import Iterable

import numpy as np
import shapely
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from qulymph.cells.colours import Colour
from qulymph.errors import QulymphError
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.reporting.heatmap import FULL_SCALE_SCORE
from qulymph.reporting.images import View
from qulymph.slides.tiling import PATCH_UM
from qulymph.subtyping.prediction import SlidePrediction

_IMAGE_SIZE_PX = 1000
_THICK_OUTLINE_MPP = 0.6
"""At a coarser pixel size, outlines of two pixels would hide the nuclei."""
_COMPARTMENT_OPACITY = 0.4
_ATTENTION_OPACITY = 0.75

type Bounds = tuple[float, float, float, float]


def _read_view(analysis: SlideAnalysis, bounds_um: Bounds | None) -> View:
    if bounds_um is None:
        region_um = analysis.region_um
        return View.read_overview(analysis.slide, analysis.tissue, region_um, _IMAGE_SIZE_PX)
    start_um, end_um = np.reshape(np.array(bounds_um, float), (2, 2))
    is_box = np.isfinite(bounds_um).all() and (start_um < end_um).all()
    if not is_box or not analysis.region_um.intersection(shapely.box(*bounds_um)).area:
        raise QulymphError(
            f"bounds_um is {bounds_um}; give the left, top, right and bottom of a box that "
            f"overlaps the analysed region, whose bounds are {analysis.region_um.bounds}."
        )
    mpp = float((end_um - start_um).max() / _IMAGE_SIZE_PX)
    size_px = ((end_um - start_um) / mpp).round().clip(1).astype(int)
    return View.read(analysis.slide, start_um, size_px, mpp)


def _show_view(view: View, analysis: SlideAnalysis, axes: Axes | None) -> Axes:
    axes = axes or pyplot.subplots(figsize=(8, 6), layout="compressed")[1]
    (left, top), (right, bottom) = view.origin_um, view.end_um
    axes.imshow(view.image, extent=(left, right, bottom, top))
    if analysis.slide.is_photograph:
        axes.set_axis_off()  # Its pixel size is nominal.
    axes.set(xlabel="x (µm)", ylabel="y (µm)", xlim=(left, right), ylim=(bottom, top))
    return axes


def _add_legend(axes: Axes, entries: Iterable[tuple[str, Colour]]) -> None:
    handles = [Patch(color=f"#{bytes(colour).hex()}", label=name) for name, colour in entries]
    legend = axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A user's class name may contain dollar signs.


def plot_cells(
    analysis: SlideAnalysis, *, bounds_um: Bounds | None = None, axes: Axes | None = None
) -> Axes:
    """Plot the slide with each nucleus outlined in the colour of its type, and return the axes.

    `bounds_um` is the left, top, right and bottom of the view; the default is the analysed
    region. Without `axes`, a new pyplot figure is created, which a notebook displays.
    """
    view = _read_view(analysis, bounds_um)
    width_px = 2 if view.mpp < _THICK_OUTLINE_MPP else 1
    tiles = [tile for tile in analysis.tiles if tile.overlaps_box(view.origin_um, view.end_um)]
    for cells, types in analysis.map_tiles("Drawing cells", analysis.load_typed_cells, tiles):
        # Rare types are drawn last, since outlines overlap in an overview.
        order = np.argsort(-np.bincount(types), kind="stable").tolist()
        colours = {index: analysis.cell_types[index].colour for index in order}
        view.draw_cells(cells, types, colours, width_px)
    axes = _show_view(view, analysis, axes)
    _add_legend(axes, analysis.cell_types)
    return axes


def plot_compartments(
    analysis: SlideAnalysis, *, bounds_um: Bounds | None = None, axes: Axes | None = None
) -> Axes:
    """Plot the slide with its compartments tinted. The parameters are those of `plot_cells`."""
    view = _read_view(analysis, bounds_um)
    compartments = analysis.compartments
    for name, colour in compartments.classes:
        polygons_um = [area.polygon_um for area in compartments.areas if area.class_name == name]
        if polygons_um:
            view.tint_polygons(polygons_um, colour, _COMPARTMENT_OPACITY)
    axes = _show_view(view, analysis, axes)
    _add_legend(axes, compartments.classes)
    return axes


def plot_attention(
    analysis: SlideAnalysis,
    prediction: SlidePrediction,
    subtype: str | None = None,
    *,
    bounds_um: Bounds | None = None,
    axes: Axes | None = None,
) -> Axes:
    """Plot each scored patch's evidence for (red) or against (blue) `subtype`.

    `prediction` must be that of `analysis`, and `subtype` defaults to its most probable class. The
    colour is the score of a slide of only such patches, on the report's fixed scale. The other
    parameters are those of `plot_cells`.
    """
    classes = prediction.classes
    if subtype is not None and subtype not in classes:
        raise QulymphError(f"The model has no class '{subtype}'; choose from {', '.join(classes)}.")
    class_index = int(prediction.scores.argmax()) if subtype is None else classes.index(subtype)
    origin = prediction.coordinates.min(0)
    columns, rows = (prediction.coordinates - origin).T
    scores = np.full((rows.max() + 1, columns.max() + 1), np.nan)
    scores[rows, columns] = prediction.attention[:, class_index] * len(rows)
    left, top = origin * PATCH_UM
    right, bottom = (origin + scores.shape[::-1]) * PATCH_UM

    view = _read_view(analysis, bounds_um)
    # In grey, since the stain of unscored tissue would resemble positive evidence.
    view.image = view.image.mean(2, keepdims=True).astype(np.uint8).repeat(3, 2)
    axes = _show_view(view, analysis, axes)
    image = axes.imshow(
        scores,
        "RdBu_r",
        vmin=-FULL_SCALE_SCORE,
        vmax=FULL_SCALE_SCORE,
        alpha=_ATTENTION_OPACITY,
        interpolation="nearest",
        extent=(left, right, bottom, top),
    )
    axes.figure.colorbar(image, ax=axes, label="Score of a slide of only such patches")
    status = "no call" if prediction.no_call else f"p = {prediction.probabilities[class_index]:.2f}"
    axes.set_title(f"{classes[class_index]} ({status})\nFor research only", parse_math=False)
    return axes
