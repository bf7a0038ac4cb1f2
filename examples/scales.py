"""One prior as a precision, a scale and a log-scale, and what dropping the Jacobian does."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import reparam
from reparam import plots

coordinates = {
    "precision": None,
    "scale": "precision_to_scale",
    "log scale": ["precision_to_scale", "log"],
}
plots.coordinates(dist.Gamma(3, 2), coordinates).savefig("scales_prior.png")
plots.flat_priors(coordinates, limits=(0.1, 10)).savefig("scales_flat.png")


def model():
    tau = numpyro.sample("tau", dist.Gamma(3, 2))
    numpyro.sample("y", dist.Normal(0, tau**-0.5), obs=np.array([0.6, -1.1, 0.3]))


report = reparam.compare(jax.random.key(0), model, {"tau": "precision_to_scale"}, num_samples=2000)
print(report)
print("The exact means are 1.590 and 1.060.")
report.plot().savefig("scales_dropped.png")

wrong = reparam.apply(model, {"tau": "precision_to_scale"}, jacobian=False)
calibration = reparam.calibrate(jax.random.key(0), wrong)
print(calibration)
calibration.plot().savefig("scales_calibration.png")
print("Saved scales_prior.png, scales_flat.png, scales_dropped.png and scales_calibration.png")
