"""Checking a model's observations and its fixed parameters, and saying which row is at fault."""

from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
from numpyro.infer import init_to_feasible

from reparam.errors import ReparamError
from reparam.families.parameters import parameter_checks
from reparam.families.table import has_atoms
from reparam.model.call import Call
from reparam.model.internals import Message, skips_validation
from reparam.pytree import Array, is_traced, namespace
from reparam.transforms import supports
from reparam.transforms.wrappers import unwrap


class Flaws(NamedTuple):
    """Where an observed site's value is missing, and where it is outside the support."""

    missing: Array = None
    outside: Array = None


def on_host(tree: Any) -> Any:
    """`tree` in NumPy where it is known, so that checking it compiles nothing."""
    return jax.tree.map(lambda x: x if is_traced(x) else np.asarray(x), tree)


def rows(bad: np.ndarray) -> str:
    """Words for the places where `bad` holds, to follow a noun."""
    if not np.ndim(bad):
        return ""
    index = tuple(np.argwhere(bad)[0].tolist())
    more = f" (and in {bad.sum() - 1:,} more)" if bad.sum() > 1 else ""
    return f" in row {index[0] if len(index) == 1 else index}{more}"


def find_flaws(site: Message) -> Flaws:
    """The flaws that no mask hides. A family that may have a use for such values has none."""
    core, _, mask = unwrap(site["fn"])
    if mask is False or has_atoms(core) or not type(core).__module__.startswith("numpyro."):
        return Flaws()
    value, mask = on_host((site["value"], True if mask is None else mask))
    event = tuple(range(-min(core.event_dim, value.ndim), 0))
    missing = (value != value).any(event) & mask
    if skips_validation(core) or core.support is None or supports.is_real(core.support):
        return Flaws(missing, (abs(value) == np.inf).any(event) & mask)
    support = on_host(core.support)
    with np.errstate(all="ignore"):
        inside = support(namespace(value, support).asarray(value))
    extra = tuple(range(support.event_dim - core.event_dim, 0))
    return Flaws(missing, ~namespace(inside).all(inside, extra) & mask)


def require_no_flaws(name: str, family: type, flaws: Flaws) -> None:
    """Refuse an observed site for those of its flaws that are known."""
    missing, outside = (np.asarray(False if x is None or is_traced(x) else x) for x in flaws)
    if missing.any():
        raise ReparamError(
            f"Site {name!r}: its observation{rows(missing)} is NaN. Remove such rows, or leave "
            "them out of the likelihood with numpyro.handlers.mask(mask=~np.isnan(data))."
        )
    if outside.any():
        raise ReparamError(
            f"Site {name!r}: its observation{rows(outside)} is outside the support of its "
            f"{family.__name__} distribution. Correct the data, or choose a family that allows it."
        )


def require_valid_constants(call: Call) -> None:
    """Name the site for NumPyro's own refusal of a parameter, which comes before the site does."""

    def look() -> None:
        for name, site in call.initial_trace(init_to_feasible).items():
            checks = (
                parameter_checks(site["fn"], constants=True) if site["type"] == "sample" else ()
            )
            for parameter, valid in checks:
                if not is_traced(valid) and not np.all(valid):
                    raise ReparamError(
                        f"Site {name!r}: its {parameter}{rows(~np.asarray(valid))} is NaN or "
                        "outside the range that its distribution allows. Correct the data."
                    )

    with numpyro.validation_enabled(False), jax.ensure_compile_time_eval():
        jax.eval_shape(look)
