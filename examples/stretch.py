"""Why a density is divided by the stretch of a map."""

import numpy as np
import numpyro.distributions as dist

import reparam
from reparam import plots

line = reparam.pushforward(dist.Uniform(0, 1), reparam.Affine(1, 2))
print(f"Uniform(0, 1) through 2z + 1 has density {np.exp(line.log_prob(2.0)):.3f} on (1, 3).")

y = np.geomspace(1e-4, 1e4, 20_001)
density = np.exp(reparam.pushforward(dist.Normal(), "exp").log_prob(y))
forgotten = np.exp(dist.Normal().log_prob(np.log(y)))
area = np.trapezoid(forgotten, y)
gap = np.abs(forgotten / area - np.exp(dist.LogNormal(1, 1).log_prob(y))).max()
print(f"Normal(0, 1) through exp has area {np.trapezoid(density, y):.4f}.")
print(f"Without 1/y the area is {area:.4f}. Rescaled, it is LogNormal(1, 1) to within {gap:.0e}.")

scale = reparam.pushforward(dist.Gamma(3, 2), "precision_to_scale")
print(f"A decreasing map, at 0.8: log density {scale.log_prob(0.8):.4f}, CDF {scale.cdf(0.8):.4f}.")

plots.equal_areas(dist.Normal(0, 0.6), "exp", (0.7, 0.9)).savefig("stretch_increasing.png")
plots.equal_areas(dist.Gamma(3, 2), "precision_to_scale", (0.1, 0.3)).savefig(
    "stretch_decreasing.png"
)
print("Saved stretch_increasing.png and stretch_decreasing.png")
