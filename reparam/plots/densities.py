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
    """Shade the same probability before and after a monotone map.

    Args:
        distribution: A scalar distribution with a CDF.
        transform: A name, a transform or a list of them.
        between: The two quantiles of x that bound the shaded band.

    Returns:
        A matplotlib figure.

    Raises:
        ReparamError: If the distribution is not scalar, or the map is not one-to-one on its
            support.

    Example:
        >>> plots.equal_areas(dist.Normal(), "exp", (0.5, 0.8)).axes[2].get_title()
        'shaded area 0.300'
    """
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
    """Draw one distribution in several coordinates, beside the curves with no Jacobian.

    Args:
        distribution: A scalar distribution with a CDF.
        transforms: A transform for each panel's label. None stands for the distribution's own
            coordinate.

    Returns:
        A matplotlib figure.

    Raises:
        ReparamError: If the distribution is not scalar, or a map is not one-to-one on its support.

    Example:
        >>> len(plots.coordinates(dist.Gamma(3, 2), {"x": None, "log x": "log"}).axes)
        2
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
    """Draw what a flat prior in each coordinate says in the others.

    Args:
        transforms: A transform of x for each label. None stands for x itself.
        limits: The range of x on which each prior is flat.

    Returns:
        A matplotlib figure.

    Raises:
        ReparamError: If a map is not one-to-one within the limits.

    Example:
        >>> len(plots.flat_priors({"scale": None, "log scale": "log"}, (0.1, 10)).axes)
        2
    """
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
    """Mark the mode of each coordinate, and the median, in both.

    Args:
        distribution: A scalar distribution with a CDF.
        transform: A name, a transform or a list of them.

    Returns:
        A matplotlib figure.

    Raises:
        ReparamError: If the distribution is not scalar, or the map is not one-to-one on its
            support.

    Example:
        >>> len(plots.mode_and_median(dist.Gamma(3, 2), "log").axes)
        2
    """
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
