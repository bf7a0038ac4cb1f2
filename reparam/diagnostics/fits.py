"""The variational fit that the diagnostics share."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpyro import optim
from numpyro.infer import SVI, Trace_ELBO

from reparam.errors import ReparamError


def make_svi(model: Callable, guide: Callable, num_steps: int) -> SVI:
    """SVI with `guide(model)`, and a step size that decays so that the fit settles."""
    if hasattr(guide, "model"):
        raise ReparamError(
            "guide is already tied to one model. Pass its class, such as AutoNormal, or a "
            "function that takes a model and returns a guide."
        )

    def rate(step: Any) -> Any:
        return 0.03 * 0.02 ** (step / num_steps)

    return SVI(model, guide(model), optim.ClippedAdam(rate, clip_norm=100.0), Trace_ELBO(16))


def element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """A label for each element of a site, such as "theta[2]"."""
    return [f"{name}{list(index)}" if index else name for index in np.ndindex(shape)]
