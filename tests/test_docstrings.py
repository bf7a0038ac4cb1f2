"""Every public docstring is complete, and its example runs."""

import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints

import reparam
from reparam import flows, plots

PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (reparam, flows, plots)
    for name in module.__all__
    if not inspect.ismodule(value := getattr(module, name))
}
REFUSES_NOTHING = {reparam.registered, reparam.ReparamError, flows.Fit, flows.param}
# The reference states these names.
GIVEN = {
    "jax": jax, "jnp": jnp, "np": np, "numpyro": numpyro, "dist": dist, "constraints": constraints,
    "reparam": reparam, "flows": flows, "plots": plots,
}  # fmt: skip


def sections(value):
    _, *parts = re.split(r"^(\w+):$", inspect.cleandoc(value.__doc__), flags=re.M)
    return dict(zip(parts[::2], parts[1::2]))


@pytest.mark.parametrize("name", PUBLIC)
def test_it_is_complete(name):
    value = PUBLIC[name]
    found, signature = sections(value), inspect.signature(value)
    described = re.findall(r"^    (\w+):", found.get("Args", found.get("Attributes", "")), re.M)
    assert sorted(described) == sorted(signature.parameters)
    assert ("Raises" in found) == (value not in REFUSES_NOTHING)
    assert "Returns" in found or inspect.isclass(value) or signature.return_annotation is None
    assert ">>>" in found["Example"]


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_its_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = GIVEN | {"key": jax.random.key(0), "__name__": "example"}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    report = []
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(
        example, out=report.append
    )
    assert tried and not failed, "".join(report)
