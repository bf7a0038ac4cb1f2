"""`audit`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from reparam.devices import full_precision
from reparam.diagnostics.audit.alone.judge import audit_alone
from reparam.diagnostics.audit.builder import UNCLEAR
from reparam.diagnostics.audit.findings import Audit
from reparam.diagnostics.audit.pair import Pair
from reparam.diagnostics.audit.reference import SAME_DENSITY, audit_against
from reparam.errors import ReparamError
from reparam.keys import generator
from reparam.pytree import Array
from reparam.target import Target


def _run(check: Callable[..., Audit], *args: Any) -> Audit:
    """A fault can drive the bulk to where slopes underflow. It then shows around zero instead."""
    report = check(*args, in_bulk=True)
    if any(UNCLEAR in text for text in report.unchecked):
        return max(report, check(*args, in_bulk=False), key=lambda own: len(own.findings))
    return report


@full_precision()
def audit(
    rng_key: Array,
    model: Callable,
    *,
    reference: Callable | None = None,
    to_reference: Callable[[dict[str, Array]], dict[str, Array]] | None = None,
    response: Any = None,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
) -> Audit:
    """Test whether `model` has the Jacobian terms that its changes of variables need.

    Args:
        rng_key: A JAX key, for the test points.
        model: The hand-written model.
        reference: The natural model, which takes the same arguments. With none, each density that
            the model states of a function of its latents is tested against the rest.
        to_reference: A function from a dict of the model's values to the reference's latents. By
            default those are the model's sites of the same names.
        response: The data that a transformed observation is of, where several arrays could be: an
            array, its name in the model's code, or a list of these.
        model_args: The models' positional arguments.
        model_kwargs: Their keyword arguments.

    Returns:
        An `Audit`, whose `status` is "sound", "faulty" or "undecided".

    Raises:
        ReparamError: If the model cannot be run on these arguments, `to_reference` comes with no
            reference, or `response` comes with one.

    Example:
        >>> def model():
        ...     u = numpyro.sample("u", dist.ImproperUniform(constraints.real, (), ()))
        ...     numpyro.sample("tau", dist.Gamma(3, 2), obs=jnp.exp(u))
        >>> report = reparam.audit(key, model)
        >>> print(report.status, report.findings[0].fix)
        faulty numpyro.factor("tau_jacobian", u)  # exp
    """
    if to_reference is not None and reference is None:
        raise ReparamError("to_reference= has no model to map to. Pass reference= as well.")
    if response is not None and reference is not None:
        raise ReparamError("reference= says already what the data are. Leave response= out.")
    rng, target = generator(rng_key), Target.of(model, model_args, model_kwargs)
    target.require_latents()
    # Far from the bulk, values overflow. Those points are set aside.
    with np.errstate(all="ignore"):
        if reference is not None:
            natural = Target.of(reference, model_args, model_kwargs).plain
            report = _run(audit_against, rng, Pair(target, natural, to_reference))
            # The latents' map says nothing of a term in the data, which the model itself shows.
            if [finding.fix for finding in report.findings] == [SAME_DENSITY]:
                report.findings = (
                    _run(audit_alone, rng, target.plain, None).findings or report.findings
                )
            return report
        report = _run(audit_alone, rng, target.plain, response)
        if target.plain is target:
            return report
        # Registered transforms carry their own terms, which `jacobian=False` drops.
        registered = _run(audit_against, rng, Pair(target, target.plain, None))
    return Audit(
        (report if report.findings else registered).corrected,
        report.findings + registered.findings,
        report.checked + registered.checked,
        report.unchecked + registered.unchecked,
        report.terms | registered.terms,
    )
