"""Checking a hand-written model's Jacobians, without sampling it."""

from collections.abc import Callable
from typing import Any

from reparam.diagnostics.derived import without_reference
from reparam.diagnostics.findings import Audit
from reparam.diagnostics.reference import against_reference
from reparam.diagnostics.terms import Probe
from reparam.errors import ReparamError
from reparam.model.handler import Plain
from reparam.model.survey import Call, survey
from reparam.pytree import Array


def audit(
    rng_key: Array,
    model: Callable,
    *,
    reference: Callable | None = None,
    to_reference: Callable[[dict[str, Array]], dict[str, Array]] | None = None,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
) -> Audit:
    """Test whether `model` has the Jacobian terms that its changes of variables need.

    `reference` is the natural model, and takes the same arguments. Its latents are the model's
    sites of the same names, or come from `to_reference(values)`, a function from one dict to
    another. With no reference, each `sample(..., obs=g(latents))` is tested against the factors.
    """
    if to_reference is not None and reference is None:
        raise ReparamError("to_reference= has no model to map to. Pass reference= as well.")
    call = Call.of(model, model_args, model_kwargs)
    probe = Probe(rng_key, call, survey(call))
    if reference is not None:
        return against_reference(
            probe, Call.of(reference, model_args, model_kwargs).under(Plain), to_reference
        )
    report = without_reference(probe)
    report.unchecked += [
        f"the new site {name} carries its own term. Pass the plain model as reference= to check it."
        for name, site in probe.found.sites.items()
        if site.role == "new" and site.kind == "latent"
    ]
    return report
