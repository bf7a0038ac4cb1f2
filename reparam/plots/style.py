"""The look that the figures share."""

from typing import Any

import matplotlib.pyplot as plt

from reparam.errors import ReparamError

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, GREY = "#0072B2", "#D55E00", "#009E73", "#666666"


def as_text(label: str) -> str:
    """`label`, safe from being read as mathematics by matplotlib."""
    return label.replace("$", r"\$")


def panels(
    count: int, width: float = 4.0, height: float = 3.3, columns: int = 4, **options: Any
) -> tuple[Any, Any]:
    """A figure with `count` panels, in rows of up to `columns`."""
    if not count:
        raise ReparamError("there is nothing to draw. Pass at least one entry.")
    columns = min(count, columns)
    rows = -(-count // columns)
    figure, axes = plt.subplots(
        rows,
        columns,
        figsize=(width * columns, height * rows),
        layout="constrained",
        squeeze=False,
        **options,
    )
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
    for axis in axes.flat[count:]:
        axis.remove()
    return figure, list(axes.flat[:count])


def legend_below(figure: Any, axis: Any) -> None:
    """The legend of `axis`, under all the panels, where it covers nothing."""
    handles, labels = axis.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
