"""The figures of a slide's report."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from qulymph.cells.colours import Colour
from qulymph.compartments.follicles import Follicle
from qulymph.pipeline.analysis import SlideAnalysis
from qulymph.reporting.architecture import Architecture
from qulymph.reporting.classes import FIELD_CLASS, list_region_classes
from qulymph.reporting.explanation import Explanation
from qulymph.reporting.heatmap import (
    FULL_SCALE_SCORE,
    GATE_LAYER,
    NUCLEAR_SIZE_LAYER,
    Heatmap,
    format_attention_layer,
    format_share_layer,
)
from qulymph.reporting.images import BLACK, WHITE, View
from qulymph.reporting.legends import (
    ColourScale,
    Figure,
    Label,
    Palette,
    compose_figure,
    interpolate_palette,
)
from qulymph.reporting.profiles import iterate_cell_chunks
from qulymph.reporting.proposed_region import ProposedRegion
from qulymph.slides.tiling import PATCH_UM

DIVERGING_PALETTE: Palette = ((33, 102, 172), (247, 247, 247), (178, 24, 43))
SEQUENTIAL_PALETTE: Palette = ((255, 255, 217), (65, 182, 196), (8, 29, 88))
UNSCORED_COLOUR: Colour = 120, 120, 120
MAX_NUMBERED_FOLLICLES = 40
_HATCH_COLOUR: Colour = 0, 220, 120
_SELECTION_COLOUR: Colour = 255, 255, 0
_COUNTED_CELL_COLOUR: Colour = 0, 255, 0
_COMPARTMENT_OPACITY = 0.35
_HEATMAP_OPACITY = 0.85
_OVERVIEW_PX = 1000
_HEATMAP_PX = 480
_CLOSE_UP_PX = 560
_CLOSE_UP_UM = 1.5 * PATCH_UM
_FIELD_MARGIN_UM = 15
_COUNTED_CELL_RADIUS_UM = 5
_LARGE_FONT_PX = 24
_FONT_PX = 21
_GALLERY_COLUMN_COUNT = 6
_GALLERY_CELL_PX = 180
_GALLERY_GAP_PX = 4
_MIN_GALLERY_CROP_UM = 30
_CROSSHAIR_GAP_UM = 2


@dataclass(frozen=True)
class SlideFigures:
    """Renders the figures of one analysed slide, which must be open."""

    analysis: SlideAnalysis
    explanation: Explanation
    notice: str
    """The limits that every figure states."""

    @cached_property
    def _overview(self) -> View:
        analysis = self.analysis
        return View.read_overview(analysis.slide, analysis.tissue, analysis.region_um, _OVERVIEW_PX)

    @cached_property
    def _heatmap_background(self) -> View:
        view = self._overview.resize(_HEATMAP_PX / _OVERVIEW_PX)
        pale_grey = cv2.cvtColor(view.image, cv2.COLOR_RGB2GRAY) // 2 + 128
        view.image = np.asarray(cv2.cvtColor(pale_grey, cv2.COLOR_GRAY2RGB), np.uint8)
        return view

    @cached_property
    def _region_colours(self) -> dict[str, Colour]:
        return dict(list_region_classes(self.explanation))

    def _compose(self, view: View, title: str, font_px: int = _FONT_PX, **parts: Any) -> Figure:
        mpp = None if self.analysis.slide.is_photograph else view.mpp
        return compose_figure(
            view.image, title, font_px=font_px, mpp=mpp, notice=self.notice, **parts
        )

    def _read_square(self, centre_um: NDArray[np.float64], size_um: float, size_px: int) -> View:
        return View.read(self.analysis.slide, centre_um - size_um / 2, size_px, size_um / size_px)

    def render_region_map(self) -> Figure:
        """Render the slide with its proposed regions numbered, and excluded tissue hatched."""
        view = self._overview.resize()
        regions = self.explanation.regions
        legend = {region.class_name: self._region_colours[region.class_name] for region in regions}
        region_um = self.analysis.region_um
        if not region_um.equals(region_um.envelope):
            view.draw_outlines(region_um, _SELECTION_COLOUR, 2)
            legend["Analysed selection"] = _SELECTION_COLOUR
        for excluded in self.explanation.excluded_regions:
            view.hatch_polygons(excluded.polygon_um, _HATCH_COLOUR)
            legend["Left out (hatched)"] = _HATCH_COLOUR
        labels = []
        for number, region in reversed(list(enumerate(regions, 1))):
            view.draw_outlines(region.polygon_um, WHITE, 6)
            view.draw_outlines(region.polygon_um, legend[region.class_name], 3)
            position_px = _find_label_position(view, region.polygon_um)
            labels.append(Label(position_px, str(number), legend[region.class_name]))
        title = "Proposed regions" if regions else "The slide"
        return self._compose(view, title, _LARGE_FONT_PX, legend=[*legend.items()], labels=labels)

    def render_compartment_map(self, architecture: Architecture) -> Figure:
        """Render the slide with its compartments tinted and its follicles numbered."""
        view = self._overview.resize()
        compartments = architecture.compartments
        legend = []
        for name, colour in compartments.classes:
            polygons_um = [
                area.polygon_um for area in compartments.areas if area.class_name == name
            ]
            if polygons_um:
                view.tint_polygons(polygons_um, colour, _COMPARTMENT_OPACITY)
                view.draw_outlines(polygons_um, colour, 1)
                legend.append((name, colour))
        follicles = architecture.follicle_summary.follicles
        labels = [
            Label(_find_label_position(view, follicle.polygon_um), f"F{follicle.number}", WHITE)
            for follicle in reversed(follicles[:MAX_NUMBERED_FOLLICLES])
        ]
        return self._compose(view, "Compartments", _LARGE_FONT_PX, legend=legend, labels=labels)

    def render_close_up(self, number: int, region: ProposedRegion) -> Figure:
        """Render the focus of a proposed region, with its boundary and its cells outlined."""
        analysis = self.analysis
        view = self._read_square(region.focus_um, _CLOSE_UP_UM, _CLOSE_UP_PX)
        outlined_types = {index: analysis.cell_types[index] for index in region.outlined_types}
        colours = {index: cell_type.colour for index, cell_type in outlined_types.items()}
        for tile in analysis.tiles:
            if tile.overlaps_box(view.origin_um, view.end_um):
                view.draw_cells(*analysis.load_typed_cells(tile), colours, 1)
        colour = self._region_colours[region.class_name]
        view.draw_outlines(region.polygon_um, WHITE, 4)
        view.draw_outlines(region.polygon_um, colour, 2)
        type_counts = self.explanation.slide_profile.type_counts
        return self._compose(
            view,
            f"{number}. {region.class_name}",
            legend=[cell_type for index, cell_type in outlined_types.items() if type_counts[index]],
            labels=[Label(np.zeros(2), str(number), colour)],
        )

    def render_field(self, follicle: Follicle, counted_type_names: tuple[str, ...]) -> Figure:
        """Render a follicle's field, with a ring around each counted cell."""
        field = follicle.field
        start_um, end_um = np.reshape(field.polygon_um.bounds, (2, 2))
        size_um = max((end_um - start_um).max() + 2 * _FIELD_MARGIN_UM, PATCH_UM)
        view = self._read_square((start_um + end_um) / 2, size_um, _CLOSE_UP_PX)
        is_counted = np.array([name in counted_type_names for name, _ in self.analysis.cell_types])
        for centres_um, types in iterate_cell_chunks(self.analysis.patches, field.polygon_um):
            counted_um = centres_um[is_counted[types]]
            view.draw_circles(counted_um, _COUNTED_CELL_RADIUS_UM, _COUNTED_CELL_COLOUR, 2)
        view.draw_outlines(field.polygon_um, BLACK, 4)
        view.draw_outlines(field.polygon_um, FIELD_CLASS.colour, 2)
        return self._compose(
            view,
            f"F{follicle.number}: {field.cell_count:,} counted in {field.area_mm2:.3f} mm²",
            legend=[FIELD_CLASS, ("Counted cell", _COUNTED_CELL_COLOUR)],
        )

    def render_gallery(self) -> Figure:
        """Render the gallery's cells in rows at one scale, each marked and numbered by type."""
        gallery = self.explanation.gallery
        size_um = max(_MIN_GALLERY_CROP_UM, 2.2 * max(cell.diameter_um for cell in gallery))
        step_px = _GALLERY_CELL_PX + _GALLERY_GAP_PX
        row_count = -(-len(gallery) // _GALLERY_COLUMN_COUNT)
        height_px = row_count * step_px + 2 * _FONT_PX  # The scale bar must cover no cell.
        image = np.full((height_px, _GALLERY_COLUMN_COUNT * step_px, 3), 255, np.uint8)
        labels = []
        for index, cell in enumerate(gallery):
            view = self._read_square(cell.centre_um, size_um, _GALLERY_CELL_PX)
            colour = self.explanation.cell_types[cell.type_index].colour
            view.draw_crosshair(cell.centre_um, cell.radius_um + _CROSSHAIR_GAP_UM)
            top, left = np.multiply(divmod(index, _GALLERY_COLUMN_COUNT), step_px)
            image[top : top + _GALLERY_CELL_PX, left : left + _GALLERY_CELL_PX] = view.image
            labels.append(Label(np.array([left + _FONT_PX, top + 14.0]), str(index + 1), colour))
        type_indices = sorted({cell.type_index for cell in gallery})
        return self._compose(
            View(image, np.zeros(2), size_um / _GALLERY_CELL_PX),
            "The largest and most unusual cells",
            legend=[self.explanation.cell_types[index] for index in type_indices],
            labels=labels,
        )

    def _paint_squares(self, heatmap: Heatmap, colours: NDArray[np.uint8]) -> View:
        """Return the pale overview with the (P, 3) `colours` over the squares of `heatmap`."""
        view = self._heatmap_background.resize()
        height, width = view.image.shape[:2]
        start = (view.origin_um // heatmap.square_um).astype(int)
        columns, rows = (
            ((origin_um + (np.arange(length) + 0.5) * view.mpp) // heatmap.square_um).astype(int)
            for origin_um, length in zip(view.origin_um, (width, height), strict=True)
        )
        end = np.maximum((columns[-1], rows[-1]), heatmap.coordinates.max(0, initial=0)) + 1
        squares = np.zeros((*(end - start)[::-1], 4), np.uint8)
        x, y = (heatmap.coordinates - start).T
        squares[y, x] = np.c_[colours, np.ones(len(colours), np.uint8)]
        overlay = squares.take(rows - start[1], 0).take(columns - start[0], 1)
        blended = cv2.addWeighted(
            overlay[..., :3], _HEATMAP_OPACITY, view.image, 1 - _HEATMAP_OPACITY, 0
        )
        cv2.copyTo(blended, overlay[..., 3], view.image)
        return view

    def _render_cell_layer(
        self, heatmap: Heatmap, values: NDArray[np.float64], title: str, low: float, high: float
    ) -> Figure:
        colours = interpolate_palette(SEQUENTIAL_PALETTE, (values - low) / (high - low))
        scale = ColourScale(SEQUENTIAL_PALETTE, f"{low:,.0f}", f"{high:,.0f}")
        return self._compose(self._paint_squares(heatmap, colours), title, colour_scale=scale)

    def render_cell_heatmaps(self) -> list[Figure]:
        """Render the cell count, the nuclear size, and the share of each type that occurs."""
        explanation = self.explanation
        heatmap = explanation.heatmap
        counts = heatmap.total_counts
        title = f"Cells in each patch of {PATCH_UM:.0f} µm"
        figures = [self._render_cell_layer(heatmap, counts, title, 0, counts.max(initial=1))]
        titles = {NUCLEAR_SIZE_LAYER: "Mean nuclear area, µm²"}
        type_counts = explanation.slide_profile.type_counts
        for (name, _), count in zip(explanation.cell_types, type_counts, strict=True):
            if count:
                titles[format_share_layer(name)] = f"{name}, % of cells"
        heatmap = explanation.fine_heatmap
        if len(heatmap.coordinates):
            figures += [
                self._render_cell_layer(heatmap, heatmap.layers[name], title, *heatmap.ranges[name])
                for name, title in titles.items()
            ]
        return figures

    def _render_model_layer(self, layer: str, title: str, scale: ColourScale) -> Figure:
        heatmap = self.explanation.heatmap
        assert heatmap.is_scored is not None
        low, high = heatmap.ranges[layer]
        fractions = (np.nan_to_num(heatmap.layers[layer]) - low) / (high - low)
        colours = interpolate_palette(scale.palette, fractions)
        colours[~heatmap.is_scored] = UNSCORED_COLOUR
        legend = [] if heatmap.is_scored.all() else [("Not scored", UNSCORED_COLOUR)]
        view = self._paint_squares(heatmap, colours)
        return self._compose(view, title, colour_scale=scale, legend=legend)

    def render_attention_heatmaps(self) -> list[Figure]:
        """Render the attention for each subtype, and the gate weights."""
        explanation = self.explanation
        suffix = "" if explanation.subtype else " (no call)"
        scale = ColourScale(
            DIVERGING_PALETTE, f"−{FULL_SCALE_SCORE:g} against", f"for +{FULL_SCALE_SCORE:g}"
        )
        figures = [
            self._render_model_layer(layer, layer + suffix, scale)
            for layer in map(format_attention_layer, explanation.class_profiles)
        ]
        if GATE_LAYER in explanation.heatmap.layers:
            scale = ColourScale(SEQUENTIAL_PALETTE, "its image", "its cells")
            figures.append(self._render_model_layer(GATE_LAYER, "A patch was judged by", scale))
        return figures


def _find_label_position(view: View, polygon_um: shapely.Geometry) -> NDArray[np.float64]:
    """Return the pixel position just above the top of `polygon_um`, which it leaves visible."""
    vertices_px = view.to_pixels(shapely.get_coordinates(polygon_um))
    return np.asarray(vertices_px[vertices_px[:, 1].argmin()] - (0, 0.7 * _LARGE_FONT_PX))
