"""The draws of two sites against each other."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from reparam.errors import ReparamError, suggest
from reparam.indices import spaced
from reparam.inference.causes import draws_of
from reparam.plots.style import BLUE, ORANGE, as_text, legend_below, panels

# More would only darken the panel, and slow it down.
_MOST_POINTS = 40_000


def _values(tree: Any, name: str) -> np.ndarray:
    """Those of a site, or of a part such as "x[2]", with one row for each draw."""
    site, values = name, draws_of(tree, name)
    index: list[Any] = []
    if values is None and (part := re.fullmatch(r"(.+)\[(-?\d+(?:, *-?\d+)*)\]", name)):
        site, index = part[1], [int(i) for i in part[2].split(",")]
        values = draws_of(tree, site)
    if values is None:
        known = suggest(site, tree["posterior"].data_vars)
        raise ReparamError(f"Site {site!r}: the tree has no draws of it. {known}")
    try:
        return values.reshape(-1, *values.shape[2:])[:, *index]
    except IndexError:
        raise ReparamError(
            f"Site {site!r}: it has the shape {values.shape[2:]}. Give an index within that."
        ) from None


def _pairs(tree: Any, x: str, y: str) -> list[np.ndarray]:
    """The values of both, broadcast as in a model, and whether each one's draw diverged."""
    a, b = _values(tree, x), _values(tree, y)
    stats = tree["sample_stats"] if "sample_stats" in tree.children else {}
    diverging = stats["diverging"].values.ravel() if "diverging" in stats else np.zeros(1, bool)
    try:
        return list(np.broadcast_arrays(np.moveaxis(a, 0, -1), np.moveaxis(b, 0, -1), diverging))
    except ValueError:
        raise ReparamError(
            f"Site {x!r}: its shape {a.shape[1:]} does not broadcast with {b.shape[1:]}, that of "
            f"{y!r}. Name one element, as in '{x}[0]'."
        ) from None


def draws(trees: Mapping[str, Any], x: str, y: str) -> Any:
    """Draw two sites against each other, with the divergent draws marked.

    Every element of an array is shown, against the matching element of the other site.

    Args:
        trees: A `DataTree` for each panel's title.
        x: The site along the horizontal axis, or a part of it such as "theta[2]". It may be one
            of the new sites.
        y: Likewise, the site along the vertical axis.

    Returns:
        A matplotlib figure. It leaves out the outer 1% of `x` on each side, and thins the points
        above 40,000.

    Raises:
        ReparamError: If a tree lacks a site, or the two shapes do not broadcast.

    Example:
        >>> def model():
        ...     scale = numpyro.sample("scale", dist.HalfNormal())
        ...     numpyro.sample("x", dist.Normal(0, scale).expand([3]))
        >>> prior = numpyro.infer.Predictive(model, num_samples=100, batch_ndims=2)(key)
        >>> from arviz_base import from_dict
        >>> figure = plots.draws({"prior": from_dict({"posterior": prior})}, "x", "scale")
        >>> figure.axes[0].get_xlabel()
        'x (3 elements)'
    """
    if not (isinstance(trees, Mapping) and trees) or hasattr(trees, "children"):
        raise ReparamError("plots.draws takes trees by title. Pass {'a title': tree}.")
    runs = {title: _pairs(tree, x, y) for title, tree in trees.items()}
    figure, axes = panels(len(runs), height=3.8, sharex=True, sharey=True)
    ends = []
    for axis, (title, (a, b, diverging)) in zip(axes, runs.items()):
        shown = np.unravel_index(spaced(a.size, _MOST_POINTS), a.shape)
        axis.scatter(a[shown], b[shown], s=4, color=BLUE, alpha=0.3, linewidths=0, label="draw")
        marked = np.column_stack([a[diverging], b[diverging]])
        marked = marked[:: len(marked) // _MOST_POINTS + 1]
        axis.scatter(*marked.T, s=14, color=ORANGE, marker="x", linewidths=0.8, label="divergent")
        count = diverging[(0,) * (a.ndim - 1)].sum()
        axis.set(title=as_text(f"{title}: {count} divergent"), xlabel=_label(trees[title], x))
        # Long numbers would run into each other.
        axis.locator_params(axis="x", nbins=4)
        ends.append(np.nanquantile(a[shown], [0.01, 0.99]))
    axes[0].set_ylabel(_label(next(iter(trees.values())), y))
    if np.ptp(ends) > 0:
        axes[0].set_xlim(np.min(ends), np.max(ends))
    legend_below(figure, axes[0])
    return figure


def _label(tree: Any, name: str) -> str:
    size = _values(tree, name)[0].size
    return as_text(f"{name} ({size:,} elements)" if size > 1 else name)
