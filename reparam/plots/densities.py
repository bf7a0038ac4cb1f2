"""Scalar densities in different coordinates."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpyro.distributions import Distribution, Uniform

from reparam.densities.geometry import trace_density
from reparam.plots.style import BLUE, GREEN, GREY, ORANGE, as_text, legend_below, panels
from reparam.transforms import Affine, Stack


def _image_label(transform: Any) -> str:
    return as_text(f"y = {Stack(transform).label} of x")


def equal_areas(
    distribution: Distribution, transform: Any, between: tuple[float, float] = (0.6, 0.8)
) -> Any:
    """The same probability, `between` two quantiles, shaded before and after a monotone map."""
    curve = trace_density(distribution, transform)
    ends = np.interp(between, curve.probability, curve.x)
    x = np.linspace(ends[0], ends[1], 200)
    y, before, after = (
        np.interp(x, curve.x, values) for values in (curve.y, curve.density_x, curve.density_y)
    )
    figure, (left, middle, right) = panels(3)
    for axis, grid, density, part, height in (
        (left, curve.x, curve.density_x, x, before),
        (right, curve.y, curve.density_y, y, after),
    ):
        axis.plot(grid, density, color=BLUE)
        axis.fill_between(part, height, color=ORANGE, alpha=0.6, linewidth=0)
        axis.set(
            ylabel="density",
            ylim=(0, None),
            title=f"shaded area {abs(np.trapezoid(height, part)):.3f}",
        )
    middle.plot(curve.x, curve.y, color=BLUE)
    middle.axvspan(*ends, color=ORANGE, alpha=0.25, linewidth=0)
    middle.axhspan(y[0], y[-1], color=ORANGE, alpha=0.25, linewidth=0)
    middle.set(
        xlabel="x",
        ylabel="y",
        title=f"the band is stretched by {abs(y[-1] - y[0]) / np.ptp(x):.2f}",
    )
    left.set_xlabel("x")
    right.set_xlabel(_image_label(transform))
    return figure


def coordinates(distribution: Distribution, transforms: Mapping[str, Any]) -> Any:
    """One distribution in each named coordinate, beside the curve that leaves out the Jacobian.

    A transform of None stands for the distribution's own coordinate.
    """
    figure, axes = panels(len(transforms))
    for axis, (name, transform) in zip(axes, transforms.items()):
        curve = trace_density(distribution, Affine() if transform is None else transform)
        axis.plot(curve.y, curve.density_y, color=BLUE, label="the density")
        axis.plot(curve.y, curve.density_x, "--", color=ORANGE, label="without the Jacobian")
        axis.set(xlabel=as_text(name), ylabel="density", ylim=(0, None))
    legend_below(figure, axes[0])
    return figure


def flat_priors(transforms: Mapping[str, Any], limits: tuple[float, float]) -> Any:
    """What a flat prior in each named coordinate, for x within `limits`, says in the others."""
    stacks = {
        name: Stack(Affine() if transform is None else transform)
        for name, transform in transforms.items()
    }
    figure, axes = panels(len(stacks))
    for i, (name, own) in enumerate(stacks.items()):
        flat = Uniform(*sorted(float(own(end)) for end in limits))
        style = {
            "color": (BLUE, ORANGE, GREEN, GREY)[i % 4],
            "linestyle": ("-", "--", "-.", ":")[i % 4],
        }
        for axis, (other, stack) in zip(axes, stacks.items()):
            curve = trace_density(flat, [[layer.inv for layer in own.layers[::-1]], stack])
            axis.plot(curve.y, curve.density_y, label=as_text(f"flat in {name}"), **style)
            axis.set(xlabel=as_text(other), ylabel="density", yscale="log")
    legend_below(figure, axes[0])
    return figure


def mode_and_median(distribution: Distribution, transform: Any) -> Any:
    """Where the mode of each coordinate, and the median, lie in both."""
    curve = trace_density(distribution, transform)
    marks = (
        ("mode of x", np.argmax(curve.density_x), ORANGE, "--"),
        ("median of both", np.argmin(np.abs(curve.probability - 0.5)), GREY, "-"),
        ("mode of y", np.argmax(curve.density_y), GREEN, ":"),
    )
    figure, axes = panels(2, width=4.6)
    sides = ((curve.x, curve.density_x, "x"), (curve.y, curve.density_y, _image_label(transform)))
    for axis, (grid, density, name) in zip(axes, sides):
        axis.plot(grid, density, color=BLUE)
        for label, i, color, style in marks:
            axis.vlines(
                grid[i], 0, density[i], color=color, linestyle=style, linewidth=2, label=label
            )
        axis.set(xlabel=name, ylabel="density", ylim=(0, None))
    legend_below(figure, axes[0])
    return figure
