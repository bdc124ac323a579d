"""Pictures of layouts. matplotlib is optional, so it is imported only to draw."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from colorsys import hls_to_rgb
from math import prod
from pathlib import Path
from textwrap import wrap
from typing import TYPE_CHECKING

import numpy as np

from tilewright.errors import FileError, InvalidTypeError, InvalidValueError, MissingPackageError
from tilewright.layouts.grids import Grid, as_grid, grid_shape
from tilewright.layouts.kinds import Layout, require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUFFIXES = (".png", ".svg", ".pdf")
MOST_SIDE = 256
MOST_ELEMENTS = MOST_SIDE**2
MOST_PIXELS = 120_000_000

# Lengths are in points. Cells have a fixed size and the figure grows, so that labels are always legible.
_DPI = 110
_FONT = "DejaVu Sans Mono"  # comes with matplotlib
_ADVANCE = 0.602  # that font's character width, as a part of its size
_LABEL_SIZE, _CAPTION_SIZE, _TITLE_SIZE = 8, 8, 11
_LEADING = 1.25
_GAP = 18
_NARROWEST_PANEL, _NARROWEST_PAGE = 250, 1100

_HUES = (0.58, 0.08, 0.33, 0.78, 0.15, 0.98, 0.48, 0.68)  # neighbours are far apart on the colour wheel
_PALETTE = np.array([[hls_to_rgb(hue, light, 0.7) for light in (0.7, 0.77, 0.84, 0.91)] for hue in _HUES])


class _Panel:
    """A grid under its title and caption, measured from the panel's top left corner."""

    def __init__(self, title: str, grid: Grid) -> None:
        self.grid, self.rows = grid, len(grid.row_names)
        longest = max(len(line) for cell in grid.cells for line in cell)
        self.cell_width = max(longest, 3) * _ADVANCE * _LABEL_SIZE + 5
        self.cell_height = len(grid.cells[0]) * _LABEL_SIZE + 6
        self.grid_left = max(map(len, grid.row_names)) * _ADVANCE * _LABEL_SIZE + 5
        self.width = max(self.grid_left + grid.columns * self.cell_width, _NARROWEST_PANEL)
        self.title = self._wrapped(title, _TITLE_SIZE)
        self.caption = self._wrapped(f"{grid.caption} {grid.colour_key}", _CAPTION_SIZE)
        self.caption_top = len(self.title) * _TITLE_SIZE * _LEADING + 2
        self.grid_top = self.caption_top + len(self.caption) * _CAPTION_SIZE * _LEADING + 2 * _LABEL_SIZE
        self.height = self.grid_top + self.rows * self.cell_height

    def _wrapped(self, text: str, size: int) -> list[str]:
        return [line for part in text.splitlines() for line in wrap(part, int(self.width / (_ADVANCE * size)))]


def _arranged(panels: list[_Panel]) -> tuple[list[tuple[float, float]], float, float]:
    """Each panel's corner when they are set like words on a page, and that page's width and height."""
    room = max(_NARROWEST_PAGE, *(panel.width for panel in panels)) + _GAP
    corners: list[tuple[float, float]] = []
    left = top = width = height = float(_GAP)
    for panel in panels:
        if left + panel.width > room:
            left, top = _GAP, height
        corners.append((left, top))
        left += panel.width + _GAP
        width, height = max(width, left), max(height, top + panel.height + _GAP)
    return corners, width, height


def _draw_labels(axes: Axes, labels: list[tuple[str, float, float]]) -> None:
    """Centres each label on its point. One collection a character is far faster than one text a cell."""
    from matplotlib.collections import PathCollection
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import TextPath
    from matplotlib.transforms import Affine2D

    places, advance = defaultdict(list), _ADVANCE * _LABEL_SIZE
    for label, x, y in labels:
        for i, character in enumerate(label):
            places[character].append((x + (i - len(label) / 2) * advance, y + 0.36 * _LABEL_SIZE))
    in_points = Affine2D().scale(1 / 72) + axes.figure.dpi_scale_trans
    for character, offsets in places.items():
        glyph = TextPath((0, 0), character, _LABEL_SIZE, FontProperties(family=_FONT))
        glyphs = PathCollection([glyph], offsets=offsets, offset_transform=axes.transData, transform=in_points)
        glyphs.set(facecolor="black", linewidth=0, snap=False)
        axes.add_collection(glyphs, autolim=False)


def _draw_panel(axes: Axes, panel: _Panel, left: float, top: float) -> None:
    for lines, start, size, weight in (
        (panel.title, top, _TITLE_SIZE, "bold"),
        (panel.caption, top + panel.caption_top, _CAPTION_SIZE, "normal"),
    ):
        for i, line in enumerate(lines):
            baseline = start + size * (1 + i * _LEADING)
            axes.text(left, baseline, line, size=size, family=_FONT, weight=weight, parse_math=False)

    grid = panel.grid
    xs = left + panel.grid_left + panel.cell_width * np.arange(grid.columns + 1)
    ys = top + panel.grid_top + panel.cell_height * np.arange(panel.rows + 1)
    colours = np.ones((panel.rows * grid.columns, 3))
    colours[: len(grid.cells)] = _PALETTE[grid.hues % len(_HUES), grid.shades]
    axes.pcolormesh(xs, ys, colours.reshape(panel.rows, grid.columns, 3))
    axes.vlines(xs, ys[0], ys[-1], colors="white", linewidth=0.6)
    axes.hlines(ys, xs[0], xs[-1], colors="white", linewidth=0.6)

    across, down = (xs[:-1] + panel.cell_width / 2).tolist(), (ys[:-1] + panel.cell_height / 2).tolist()
    labels = [(str(column), x, ys[0] - 0.8 * _LABEL_SIZE) for column, x in enumerate(across)]
    labels += [(name, left + panel.grid_left / 2, y) for name, y in zip(grid.row_names, down, strict=True)]
    for number, cell in enumerate(grid.cells):
        row, column = divmod(number, grid.columns)
        for i, line in enumerate(cell):
            labels.append((line, across[column], down[row] + (i - (len(cell) - 1) / 2) * _LABEL_SIZE))
    _draw_labels(axes, labels)


def _figure(panels: list[_Panel]) -> Figure:
    from matplotlib.figure import Figure

    corners, width, height = _arranged(panels)
    pixels = round(width * _DPI / 72), round(height * _DPI / 72)
    if prod(pixels) > MOST_PIXELS or max(pixels) >= 2**16:
        raise InvalidValueError(
            f"These panels need {pixels[0]:,} by {pixels[1]:,} pixels; a picture has at most {MOST_PIXELS:,}, "
            f"and {2**16 - 1:,} on a side.",
            "Draw them in several pictures.",
        )
    figure = Figure((width / 72, height / 72), _DPI)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
    axes.set_axis_off()
    for panel, corner in zip(panels, corners, strict=True):
        _draw_panel(axes, panel, *corner)
    return figure


def _check_panels(panels: Sequence[tuple[str, Layout]]) -> None:
    if not isinstance(panels, Sequence) or not all(
        isinstance(panel, tuple | list) and len(panel) == 2 and isinstance(panel[0], str) for panel in panels
    ):
        raise InvalidTypeError(f"panels is a list of (title, layout) pairs, not {panels!r}.")
    if not panels:
        raise InvalidValueError("A picture needs at least one panel.")
    shapes = [require(Layout, layout, f"What panel {title!r} shows").shape for title, layout in panels]
    for shape in shapes:
        rows, columns = grid_shape(shape)
        if max(rows, columns) > MOST_SIDE:
            raise InvalidValueError(
                f"A panel has at most {MOST_SIDE} rows and {MOST_SIDE} columns; {shape} needs {rows} by {columns}.",
                "Draw a smaller tile, or use text().",
            )
    if (elements := sum(map(prod, shapes))) > MOST_ELEMENTS:
        raise InvalidValueError(
            f"A picture shows at most {MOST_ELEMENTS:,} elements; these panels have {elements:,}.",
            "Draw them in several pictures.",
        )


def save_picture(panels: Sequence[tuple[str, Layout]], path: str | os.PathLike[str]) -> None:
    """Draws `(title, layout)` panels in one .png, .svg or .pdf file. Needs matplotlib.

    A panel has at most 256 rows and 256 columns, and a picture at most 65,536 elements.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"A picture's path is a string or a Path, not {path!r}.")
    file = Path(path)
    if file.suffix.lower() not in SUFFIXES:
        raise InvalidValueError(f"A picture's name must end in one of {', '.join(SUFFIXES)}; {file.name!r} does not.")
    _check_panels(panels)
    try:
        from matplotlib import style
    except ImportError as error:
        raise MissingPackageError(
            "Pictures need matplotlib, which is not installed.", "pip install matplotlib, or use text()."
        ) from error
    # The caller's own settings (TeX, a dark theme, a tight bounding box) would undo the measurements.
    with style.context("default"):
        figure = _figure([_Panel(title, as_grid(layout)) for title, layout in panels])
        try:
            figure.savefig(file, format=file.suffix[1:].lower())
        except OSError as error:
            raise FileError(f"Cannot write {file}: {error.strerror or error}.") from error
