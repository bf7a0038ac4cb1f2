"""Saying why a model has no density at any of the points that were tried."""

import jax
import jax.numpy as jnp
import numpy as np

from reparam.errors import ReparamError
from reparam.families.parameters import parameter_checks
from reparam.pytree import Array
from reparam.target.data import rows
from reparam.target.structure import turned
from reparam.target.target import Target


def _failures(target: Target, u: Array) -> dict[str, dict[str, Array]]:
    """For each sample site: where each parameter is invalid, and under "" where its term is."""
    trace, found = target.trace(target.constrain(u)), {}
    for name in target.names("latent", "discrete", "observed", "factor"):
        fn = trace[name]["fn"]
        found[name] = {"": ~jnp.isfinite(fn.log_prob(trace[name]["value"]))}
        if target.sites[name].kind != "factor":
            checks = parameter_checks(fn, constants=True)
            found[name] |= {parameter: ~jnp.asarray(valid) for parameter, valid in checks}
    return found


def explain_failure(
    target: Target, points: np.ndarray, gradients: np.ndarray, *, chosen: bool
) -> ReparamError:
    """The refusal for `points`, which the user's init strategy gave if `chosen`."""
    where = "the start that init_strategy gives" if chosen else "any starting point"
    start = "pass init_strategy=init_to_value(values=...) with a point where the model is valid."
    failures = jax.device_get(
        jax.jit(lambda u: jax.lax.map(lambda x: _failures(target, x), u))(points)
    )
    # A later site may fail only because an earlier one has, so among equals the first is blamed.
    worst, culprit = 0.0, None
    for name in target.sites:
        for parameter, bad in sorted(failures.get(name, {}).items(), reverse=True):
            share = bad.reshape(len(points), bad[0].size).any(1).mean()
            if share > worst:
                worst, culprit = share, (name, parameter, bad.sum(0) == bad.sum(0).max())
    if culprit is None or worst < 0.5:
        shares = {
            name: np.sum(~np.isfinite(part)) / max(part.size, 1)
            for name, part in target.layout.split(gradients).items()
        }
        return ReparamError(
            f"Site {max(shares, key=shares.__getitem__)!r}: the log density or its gradient is not "
            f"finite at {where}. A NaN in the data, a square root at zero, or a NaN in the unused "
            f"branch of a where or a mask spoils a gradient. Remove the cause, or {start}"
        )
    name, parameter, bad = culprit
    site = target.sites[name]
    bad = turned(bad, site.loop)
    if parameter:
        cause = f"its {parameter}{rows(bad)} is NaN or outside the range that its family allows"
    elif site.kind == "factor" and site.parents:
        name, cause = min(site.parents), f"its factor {name!r}{rows(bad)} is not finite"
    elif site.kind == "observed":
        cause = f"its observation{rows(bad)} is NaN, or has no density"
    else:
        cause = f"its log density{rows(bad)} is not finite"
    return ReparamError(f"Site {name!r}: {cause} at {where}. Check the data there, or {start}")
