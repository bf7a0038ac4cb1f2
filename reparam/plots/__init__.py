"""Figures for teaching. Each returns a matplotlib figure."""

from reparam.plots.densities import coordinates, equal_areas, flat_priors, mode_and_median
from reparam.plots.explorer import WarpExplorer
from reparam.plots.plane import area, determinant_cost, log_det_map
from reparam.plots.scatter import draws

__all__ = [
    "WarpExplorer", "area", "coordinates", "determinant_cost", "draws", "equal_areas",
    "flat_priors", "log_det_map", "mode_and_median",
]  # fmt: skip
