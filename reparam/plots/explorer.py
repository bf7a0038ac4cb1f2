"""An interactive warp of the plane."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.backend_bases import MouseButton
from matplotlib.widgets import Slider

from reparam.densities.geometry import Warp
from reparam.plots.plane import describe_areas, draw_patch, grid_lines
from reparam.plots.style import BLUE


class WarpExplorer:
    """A slider morphs `transform` in from the identity, and dragging moves the probe.

    Keep a reference to it, and call `matplotlib.pyplot.show()`.

    Args:
        transform: A map of the plane.
        point: Where the square starts.
        side: The length of its side.
        limits: The range of the grid, on both axes.

    Attributes:
        figure: The matplotlib figure.

    Raises:
        ReparamError: If the transform does not take vectors of 2.

    Example:
        >>> explorer = plots.WarpExplorer(reparam.Affine(0, [-1.0, 1.0]))
        >>> explorer.slider.set_val(0.5)
        >>> abs(explorer.patch.determinant)
        0.0
    """

    def __init__(
        self,
        transform: Any,
        point: Sequence[float] = (1.0, 0.5),
        side: float = 0.3,
        limits: tuple[float, float] = (-2, 2),
    ) -> None:
        self.point, self.side = np.asarray(point, float), side
        self._warp, self._lines = Warp(transform), grid_lines(limits)
        self._dragging = False
        self.figure = plt.figure(figsize=(9, 5.6))
        self.before = self.figure.add_axes((0.07, 0.27, 0.39, 0.65), title="drag the square")
        self.after = self.figure.add_axes(
            (0.56, 0.27, 0.39, 0.65), sharex=self.before, sharey=self.before
        )
        self.slider = Slider(
            self.figure.add_axes((0.2, 0.03, 0.6, 0.04)), "warp", 0.0, 1.0, valinit=1.0, color=BLUE
        )
        self.readout = self.figure.text(
            0.5, 0.14, "", ha="center", va="center", multialignment="left", family="monospace"
        )
        self.patch = self._warp.patch(point, side)
        _, self._square = draw_patch(self.before, self._lines, self.patch.outline)
        self._grid, self._image = draw_patch(self.after, self._warp(self._lines), self.patch.image)
        self.slider.on_changed(lambda _: self._redraw())
        self.figure.canvas.mpl_connect("button_press_event", self._press)
        self.figure.canvas.mpl_connect("motion_notify_event", self._move)
        self.figure.canvas.mpl_connect("button_release_event", self._release)
        self._redraw()

    def _press(self, event: Any) -> None:
        self._dragging = event.inaxes is self.before and event.button == MouseButton.LEFT
        self._move(event)

    def _move(self, event: Any) -> None:
        if self._dragging and event.inaxes is self.before:
            self.point = np.array([event.xdata, event.ydata])
            self._redraw()

    def _release(self, event: Any) -> None:
        self._dragging = False

    def _redraw(self) -> None:
        amount = float(self.slider.val)
        self.patch = patch = self._warp.patch(list(self.point), self.side, amount)
        self._square.set_xy(patch.outline)
        self._image.set_xy(patch.image)
        self._grid.set_segments(list(self._warp(self._lines, amount)))
        self.after.set_title(describe_areas(patch))
        (a, b), (c, d) = patch.jacobian
        self.readout.set_text(
            f"J = [{a:6.2f} {b:6.2f} ]   at ({self.point[0]:.2f}, {self.point[1]:.2f})\n"
            f"    [{c:6.2f} {d:6.2f} ]   det J = {patch.determinant:.3f}"
        )
        self.figure.canvas.draw_idle()
