"""Determinants, warps and draws in the plane."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.patches import Polygon

from reparam.densities.geometry import Patch, Warp, ledger_on_grid, time_determinants
from reparam.plots.style import BLUE, ORANGE, as_text, legend_below, panels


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
    """A small square at `point` and its image, with the measured area beside |det J|."""
    warp, lines = Warp(transform), grid_lines(limits)
    patch = warp.patch(point, side)
    figure, (before, after) = panels(2, width=4.2, height=5.0, sharex=True, sharey=True)
    draw_patch(before, lines, patch.outline)
    draw_patch(after, warp(lines), patch.image)
    before.set(title=f"a square of side {side:g}", xlabel="$x_1$", ylabel="$x_2$")
    after.set(title=describe_areas(patch), xlabel="$y_1$", ylabel="$y_2$")
    return figure


def log_det_map(transform: Any, limits: tuple[float, float] = (-2, 2)) -> Any:
    """log|det J| of each layer and of their sum, over the input plane, on one colour scale."""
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
    """The time, measured now, of a dense log-determinant and of a triangular one."""
    figure, (axis,) = panels(1, width=6, height=3.8)
    for (name, seconds), color, style in zip(
        time_determinants(sizes).items(), (ORANGE, BLUE), ("o--", "s-")
    ):
        axis.loglog(sizes, seconds, style, color=color, label=name)
    axis.set(xlabel="dimension", ylabel="seconds per log-determinant")
    axis.legend(frameon=False)
    return figure


def draws(trees: Mapping[str, Any], x: str, y: str) -> Any:
    """The first element of two sites in each named `DataTree`, with divergent draws marked."""
    figure, axes = panels(len(trees), height=3.8, sharex=True, sharey=True)
    for axis, (name, tree) in zip(axes, trees.items()):
        diverging = tree["sample_stats"]["diverging"].values.ravel()
        a, b = (tree["posterior"][site].values.reshape(len(diverging), -1)[:, 0] for site in (x, y))
        axis.scatter(a, b, s=4, color=BLUE, alpha=0.4, linewidths=0, label="draw")
        axis.scatter(a[diverging], b[diverging], s=18, color=ORANGE, marker="x", label="divergent")
        axis.set(title=as_text(f"{name}: {diverging.sum()} divergent"), xlabel=as_text(x))
    reach = np.quantile(a, [0.01, 0.99])
    axes[0].set(ylabel=as_text(y), xlim=reach)
    legend_below(figure, axes[0])
    return figure
