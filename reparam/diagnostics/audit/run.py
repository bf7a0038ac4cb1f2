"""`audit`."""

from collections.abc import Callable
from typing import Any

from reparam.diagnostics.audit.derived import without_reference
from reparam.diagnostics.audit.findings import Audit
from reparam.diagnostics.audit.reference import against_reference
from reparam.diagnostics.audit.terms import Probe
from reparam.errors import ReparamError
from reparam.keys import generator
from reparam.pytree import Array
from reparam.target import Target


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

    Args:
        rng_key: A JAX key, for the test points.
        model: The hand-written model.
        reference: The natural model, which takes the same arguments. With none, each
            `sample(..., obs=g(latents))` is tested against the factors.
        to_reference: A function from a dict of the model's values to the reference's latents. By
            default those are the model's sites of the same names.
        model_args: The models' positional arguments.
        model_kwargs: Their keyword arguments.
    """
    if to_reference is not None and reference is None:
        raise ReparamError("to_reference= has no model to map to. Pass reference= as well.")
    probe = Probe(generator(rng_key), Target.of(model, model_args, model_kwargs))
    if reference is not None:
        natural = Target.of(reference, model_args, model_kwargs).plain
        return against_reference(probe, natural, to_reference)
    report = without_reference(probe)
    report.unchecked += [
        f"the new site {name} carries its own term. Pass the plain model as reference= to check it."
        for name, site in probe.target.sites.items()
        if site.role == "new" and site.kind == "latent"
    ]
    return report
