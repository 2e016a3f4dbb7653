"""Titles, scale bars, legends and labels that are drawn into a figure, so that a copy has them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from qulymph.cells.colours import Colour
from qulymph.reporting.images import BLACK, WHITE

type Palette = tuple[Colour, ...]
"""Evenly spaced colour stops."""

_NOTICE_COLOUR = 100, 100, 100
_MIN_WIDTH_LINES = 20
"""The least width of a figure, in line heights."""


class Label(NamedTuple):
    """A short text on a coloured badge."""

    centre_px: NDArray[np.float64]
    text: str
    colour: Colour


class ColourScale(NamedTuple):
    """A colour bar, with the texts at its ends."""

    palette: Palette
    low_text: str
    high_text: str


@dataclass(frozen=True)
class Figure:
    """A finished RGB image."""

    title: str
    image: NDArray[np.uint8]


@cache
def _load_font(size_px: int) -> ImageFont.FreeTypeFont:
    """Return matplotlib's DejaVu Sans, which unlike Pillow's font has µ, Greek and Cyrillic."""
    spec = find_spec("matplotlib")  # Importing it would take longer than drawing every figure.
    assert spec and spec.origin
    path = Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(path, size_px, layout_engine=ImageFont.Layout.BASIC)


def interpolate_palette(palette: Palette, fractions: NDArray[np.float64]) -> NDArray[np.uint8]:
    """Return the (N, 3) colours at (N,) `fractions`, which are clipped to the range 0 to 1."""
    stops = np.linspace(0, 1, len(palette))
    channels = [np.interp(fractions, stops, channel) for channel in np.transpose(palette)]
    return np.asarray(np.stack(channels, 1).round(), np.uint8)


def _choose_scale_bar(max_length_um: float) -> tuple[float, str]:
    """Return the longest length of 1, 2 or 5 times a power of ten that fits, and its text."""
    power = 10.0 ** math.floor(math.log10(max_length_um))
    length_um = power * max(step for step in (1, 2, 5) if step <= max_length_um / power + 1e-9)
    return length_um, f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"


def _wrap_text(text: str, font: ImageFont.FreeTypeFont, width_px: float) -> list[str]:
    """Break `text` into lines, at spaces where possible."""
    lines = []
    text = " ".join(text.split())
    while len(text) > 1 and (text_width_px := font.getlength(text)) > width_px:
        length = max(int(len(text) * width_px / text_width_px), 1)
        while length > 1 and font.getlength(text[:length]) > width_px:
            length -= 1
        line = text[: length + 1].rpartition(" ")[0] or text[:length]
        lines.append(line)
        text = text[len(line) :].lstrip()
    return [*lines, text]


class _Footer:
    """The lines below an image, laid out from top to bottom."""

    def __init__(self, width_px: int, font_px: int) -> None:
        self._width_px = width_px
        self._font_px = font_px
        self._margin_px = font_px // 2
        self._line_px = round(1.45 * font_px)
        self._left_px: float = self._margin_px
        self.lines: list[Image.Image] = []

    def _add_line(self) -> ImageDraw.ImageDraw:
        self.lines.append(Image.new("RGB", (self._width_px, self._line_px), WHITE))
        self._left_px = self._margin_px
        return ImageDraw.Draw(self.lines[-1])

    def add_text(self, text: str, colour: Colour = BLACK, scale: float = 1) -> None:
        font = _load_font(round(scale * self._font_px))
        for line in _wrap_text(text, font, self._width_px - 2 * self._margin_px):
            self._add_line().text((self._margin_px, self._line_px / 2), line, colour, font, "lm")

    def add_colour_scale(self, scale: ColourScale) -> None:
        draw = self._add_line()
        font = _load_font(self._font_px)
        middle = self._line_px / 2
        right = self._width_px - self._margin_px
        draw.text((self._margin_px, middle), scale.low_text, BLACK, font, "lm")
        draw.text((right, middle), scale.high_text, BLACK, font, "rm")
        left = round(2 * self._margin_px + font.getlength(scale.low_text))
        width = round(right - self._margin_px - font.getlength(scale.high_text)) - left
        colours = interpolate_palette(scale.palette, np.linspace(0, 1, width))
        bar = Image.fromarray(np.tile(colours, (self._font_px, 1, 1)))
        self.lines[-1].paste(bar, (left, (self._line_px - self._font_px) // 2))

    def add_legend(self, entries: Sequence[tuple[str, Colour]]) -> None:
        font = _load_font(self._font_px)
        middle = self._line_px / 2
        indent_px = 1.3 * self._font_px
        right_px = self._width_px - self._margin_px
        self._left_px = right_px
        for name, colour in entries:
            first_line, *other_lines = _wrap_text(name, font, right_px - 2 * indent_px)
            if other_lines or self._left_px + indent_px + font.getlength(first_line) > right_px:
                self._add_line()
            draw = ImageDraw.Draw(self.lines[-1])
            radius = 0.45 * self._font_px
            draw.circle((self._left_px + radius, middle), radius, colour, _NOTICE_COLOUR)
            for index, line in enumerate([first_line, *other_lines]):
                draw = self._add_line() if index else draw
                draw.text((self._left_px + indent_px, middle), line, BLACK, font, "lm")
                self._left_px += 2 * indent_px + font.getlength(line)


def _draw_label(canvas: Image.Image, label: Label, font_px: int) -> None:
    font = _load_font(font_px)
    half_size = np.array([max(font.getlength(label.text) / 2, 0.3 * font_px), 0.3 * font_px])
    half_size += 0.35 * font_px
    centre = np.clip(label.centre_px, half_size, canvas.size - half_size)
    draw = ImageDraw.Draw(canvas)
    box = [*(centre - half_size), *(centre + half_size)]
    draw.rounded_rectangle(box, 0.6 * font_px, label.colour, BLACK)
    is_dark = np.dot(label.colour, (0.3, 0.59, 0.11)) < 130
    draw.text(tuple(centre), label.text, WHITE if is_dark else BLACK, font, "mm")


def _draw_scale_bar(canvas: Image.Image, mpp: float, font_px: int) -> None:
    """Draw a bar with its length on a white box in the bottom left corner."""
    length_um, text = _choose_scale_bar(canvas.width * mpp / 4)
    font = _load_font(font_px)
    margin = font_px / 2
    middle = canvas.height - 0.7 * font_px
    bar_right = margin + length_um / mpp
    draw = ImageDraw.Draw(canvas)
    box_right = bar_right + 2 * margin + font.getlength(text)
    draw.rectangle((0, middle - 0.7 * font_px, box_right, canvas.height), WHITE)
    draw.rectangle((margin, middle - font_px / 8, bar_right - 1, middle + font_px / 8), BLACK)
    draw.text((bar_right + margin, middle), text, BLACK, font, "lm")


def compose_figure(
    image: NDArray[np.uint8],
    title: str,
    *,
    font_px: int,
    mpp: float | None,
    notice: str,
    legend: Sequence[tuple[str, Colour]] = (),
    colour_scale: ColourScale | None = None,
    labels: Sequence[Label] = (),
) -> Figure:
    """Return `image` with `labels`, a scale bar unless `mpp` is None, and its legend below it."""
    height, width = image.shape[:2]
    canvas_size = max(width, _MIN_WIDTH_LINES * font_px), max(height, 3 * font_px)
    canvas = Image.new("RGB", canvas_size, WHITE)
    canvas.paste(Image.fromarray(image))
    for label in labels:
        _draw_label(canvas, label, font_px)
    if mpp:
        _draw_scale_bar(canvas, mpp, font_px)
    footer = _Footer(canvas.width, font_px)
    footer.add_text(title)
    if colour_scale:
        footer.add_colour_scale(colour_scale)
    footer.add_legend(legend)
    footer.add_text(notice, _NOTICE_COLOUR, 0.75)
    return Figure(title, np.vstack([np.asarray(part) for part in (canvas, *footer.lines)]))
