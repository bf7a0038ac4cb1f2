"""The figures of the reports. They draw only what a report holds."""

from typing import Any

import numpy as np
lazy from arviz_base import from_dict
lazy from arviz_plots import PlotCollection, plot_dist
lazy from matplotlib.lines import Line2D

from reparam.errors import ReparamError
from reparam.plots.style import BLUE, GREY, ORANGE, as_text, legend_below, panels


def _tree(group: str, arrays: dict[str, np.ndarray]) -> Any:
    """ArviZ sees neutral names. The panels get the users' own as titles."""
    return from_dict(
        {group: {f"q{i}": np.atleast_2d(array) for i, array in enumerate(arrays.values())}}
    )


def _layout(count: int) -> dict[str, Any]:
    size = (max(4.2 * min(count, 2), 6), 3.2 * -(-count // 2) + 0.4)
    return {
        "backend": "matplotlib",
        "col_wrap": 2,
        "figure_kwargs": {"figsize": size, "layout": "constrained"},
    }


def _finish(collection: Any, names: Any, title: str) -> tuple[Any, list[Any]]:
    figure = collection.get_viz("figure")
    axes = [collection.get_target(f"q{i}", {}) for i in range(len(names))]
    for axis, name in zip(axes, names):
        axis.set_title(as_text(name))
    if title:
        figure.suptitle(title)
    return figure, axes


def overlay(runs: dict[str, dict[str, np.ndarray]], title: str) -> Any:
    """The densities of the same quantities in one or two runs."""
    names = next(iter(runs.values()))
    styles: dict[str, Any] = {
        "color": [BLUE, ORANGE][: len(runs)],
        "linestyle": ["-", "--"][: len(runs)],
    }
    collection = plot_dist(
        {run: _tree("posterior", arrays) for run, arrays in runs.items()},
        kind="kde",
        aes={"color": ["model"], "linestyle": ["model"]},
        visuals=dict.fromkeys(
            ("credible_interval", "point_estimate", "point_estimate_text"), False
        ),
        **styles,
        **_layout(len(names)),
    )
    figure = _finish(collection, names, title)[0]
    lines = [Line2D([], [], color=color, linestyle=style) for color, style in zip(*styles.values())]
    figure.legend(lines, list(runs), loc="outside lower center", ncols=2, frameon=False)
    return figure


def rank_ecdf(
    gaps: dict[str, np.ndarray],
    at: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    label: str,
    title: str,
) -> Any:
    """Each quantity's rank ECDF minus the uniform CDF, over a band from `low` to `high`."""
    figure, axes = panels(len(gaps), width=max(6.5 / len(gaps), 4.2), height=3.7, columns=2)
    for axis, (name, gap) in zip(axes, gaps.items()):
        axis.fill_between(at, low, high, color=GREY, alpha=0.25, linewidth=0, label=label)
        axis.plot(at, gap, color=BLUE, label="this model")
        axis.set(
            title=as_text(name),
            xlabel="rank of the true value, as a share of the draws",
            ylabel="ECDF minus uniform",
        )
    figure.suptitle(title)
    legend_below(figure, axes[0])
    return figure


def supplied_against_needed(terms: dict[str, tuple[np.ndarray, np.ndarray]]) -> Any:
    """A right model's points lie on the diagonal."""
    if not terms:
        raise ReparamError(
            "this audit met no Jacobian that varies, so it has no figure. Print it instead."
        )
    data = _tree("terms", {name: needed for name, (needed, _) in terms.items()})[
        "terms"
    ].to_dataset()
    collection = PlotCollection.wrap(data, cols=["__variable__"], **_layout(len(terms)))
    figure, axes = _finish(collection, terms, "")
    for axis, (needed, supplied) in zip(axes, terms.values()):
        x = needed - needed.mean()
        axis.axline((0, 0), slope=1, color=GREY, linestyle="--", label="a right model")
        axis.scatter(x, supplied - supplied.mean(), color=ORANGE, label="this model")
        limit = 1.1 * max(np.abs(x).max(), np.abs(supplied - supplied.mean()).max())
        axis.set(
            xlabel="needed log|det|, centred", ylabel="supplied term, centred", ylim=(-limit, limit)
        )
    legend_below(figure, axes[0])
    return figure


def worst_pair(views: dict[str, dict[str, np.ndarray]], diverging: np.ndarray) -> Any:
    """For each view, its first element against its second, or else in the order of the draws."""
    figure, axes = panels(len(views), width=4.6, height=3.9)
    for axis, (title, elements) in zip(axes, views.items()):
        order = ("thinned draws, chain after chain", np.arange(len(diverging)))
        (y_label, y), (x_label, x), *_ = [*elements.items(), order]
        axis.scatter(x[~diverging], y[~diverging], 9, BLUE, alpha=0.45, lw=0, label="draws")
        if diverging.any():
            axis.scatter(
                x[diverging], y[diverging], 22, ORANGE, marker="x", lw=1.2, label="divergent"
            )
        axis.set(title=title, xlabel=as_text(x_label), ylabel=as_text(y_label))
        axis.locator_params(nbins=5)
    legend_below(figure, axes[0])
    return figure
