"""Determinants and warps in the plane."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.patches import Polygon

from reparam.densities.geometry import Patch, Warp, ledger_on_grid, time_determinants
from reparam.errors import require_counts
from reparam.plots.style import BLUE, ORANGE, as_text, panels


def grid_lines(limits: tuple[float, float]) -> np.ndarray:
    """The lines of a square grid, each as many points."""
    lines = np.stack(np.meshgrid(np.linspace(*limits, 120), np.linspace(*limits, 13)), -1)
    return np.concatenate([lines, lines[..., ::-1]])


def draw_patch(axis: Any, lines: np.ndarray, outline: np.ndarray) -> tuple[LineCollection, Polygon]:
    """A grid with one patch shaded."""
    grid = axis.add_collection(LineCollection(list(lines), colors=BLUE, linewidths=0.6, alpha=0.6))
    patch = axis.add_patch(Polygon(outline, facecolor=ORANGE, edgecolor="black", zorder=3))
    axis.autoscale_view()
    axis.set_aspect("equal")
    return grid, patch


def describe_areas(patch: Patch) -> str:
    """The measured growth of a patch beside the determinant."""
    return f"area ratio {patch.area_ratio:.3f}, |det J| = {abs(patch.determinant):.3f}"


def area(
    transform: Any,
    point: Sequence[float] = (1.0, 0.5),
    side: float = 0.3,
    limits: tuple[float, float] = (-2, 2),
) -> Any:
    """Draw a small square and its image, with the measured area beside the determinant.

    Args:
        transform: A map of the plane.
        point: The centre of the square.
        side: The length of its side.
        limits: The range of the grid, on both axes.

    Returns:
        A matplotlib figure.

    Raises:
        ReparamError: If the transform does not take vectors of 2.

    Example:
        >>> plots.area(reparam.Affine(0, [2.0, 3.0])).axes[1].get_title()
        'area ratio 6.000, |det J| = 6.000'
    """
    warp, lines = Warp(transform), grid_lines(limits)
    patch = warp.patch(point, side)
    figure, (before, after) = panels(2, width=4.2, height=5.0, sharex=True, sharey=True)
    draw_patch(before, lines, patch.outline)
    draw_patch(after, warp(lines), patch.image)
    before.set(title=f"a square of side {side:g}", xlabel="$x_1$", ylabel="$x_2$")
    after.set(title=describe_areas(patch), xlabel="$y_1$", ylabel="$y_2$")
    return figure


def log_det_map(transform: Any, limits: tuple[float, float] = (-2, 2)) -> Any:
    """Colour the input plane by each layer's log-determinant, and by their sum.

    Args:
        transform: A map of the plane, usually a stack.
        limits: The range of both axes.

    Returns:
        A matplotlib figure, whose panels share one colour scale.

    Raises:
        ReparamError: If the transform does not take vectors of 2.

    Example:
        >>> plots.log_det_map([reparam.Affine(0, 2.0), "exp"]).axes[2].get_title()
        'sum'
    """
    maps = [
        (f"{i}. {e.layer}", np.asarray(e.log_det))
        for i, e in enumerate(ledger_on_grid(transform, limits), 1)
    ]
    maps.append(("sum", np.sum([values for _, values in maps], 0)))
    reach = max(np.abs(values[np.isfinite(values)]).max(initial=1e-3) for _, values in maps)
    figure, axes = panels(len(maps), width=2.7, height=2.9, columns=5, sharex=True, sharey=True)
    for axis, (name, values) in zip(axes, maps):
        image = axis.imshow(
            values, "RdBu_r", vmin=-reach, vmax=reach, origin="lower", extent=(*limits, *limits)
        )
        axis.set_title(as_text(name), fontsize="medium")
        axis.set_xlabel("$x_1$")
        if np.ptp(values) < 1e-5:
            text = (
                f"{values.flat[0]:+.3f}\neverywhere"
                if abs(values.flat[0]) > 1e-5
                else "0\nkeeps volume"
            )
            box = {"facecolor": "white", "edgecolor": "none"}
            axis.text(0.5, 0.5, text, ha="center", va="center", transform=axis.transAxes, bbox=box)
    axes[0].set_ylabel("$x_2$")
    figure.colorbar(image, ax=axes, label="log|det J|", shrink=0.8)
    return figure


def determinant_cost(sizes: Sequence[int] = (8, 32, 128, 512, 2048)) -> Any:
    """Time a dense log-determinant and a triangular one, and draw both.

    Args:
        sizes: The dimensions to time.

    Returns:
        A matplotlib figure.

    Raises:
        ReparamError: If a size is not a positive whole number.

    Example:
        >>> [line.get_label() for line in plots.determinant_cost((4, 16)).axes[0].lines]
        ['dense', 'triangular']
    """
    for size in sizes:
        require_counts(size=size)
    figure, (axis,) = panels(1, width=6, height=3.8)
    for (name, seconds), color, style in zip(
        time_determinants(sizes).items(), (ORANGE, BLUE), ("o--", "s-")
    ):
        axis.loglog(sizes, seconds, style, color=color, label=name)
    axis.set(xlabel="dimension", ylabel="seconds per log-determinant")
    axis.legend(frameon=False)
    return figure
