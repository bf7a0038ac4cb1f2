"""Random compositions: the applied density is the plain one plus the autodiff log-determinant."""

from contextlib import ExitStack

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers

import reparam
from tests.helpers import close, logp, perturbed, trace

PRIORS = {
    "gamma": (
        lambda: dist.Gamma(3.0, 2.0),
        [["log"], ["precision_to_scale", "log"], ["softplus"], ["non_centered", "log"]],
    ),
    "uniform": (
        lambda: dist.Uniform(2.0, 5.0),
        [["logit"], ["log", "unconstrain"], [reparam.Affine(1, -2), "logit"]],
    ),
    "beta": (
        lambda: dist.Beta(2.0, 3.0),
        [["logit"], ["log", "unconstrain"], [reparam.Power(2), "logit"]],
    ),
    "student": (lambda: dist.StudentT(4.0, 1.0, 2.0), [["non_centered"], ["exp", "softplus"]]),
}
ENDINGS = ["none", "affine", "bijection", "flow"]
SINH = reparam.Bijection(jnp.arcsinh, jnp.sinh)


@settings(max_examples=40)
@given(
    family=st.sampled_from(sorted(PRIORS)),
    plates=st.lists(st.integers(2, 3), max_size=2),
    event=st.lists(st.integers(2, 3), max_size=1),
    wrappers=st.sets(st.sampled_from(["dist.mask", "mask", "scale", "scope"])),
    outside=st.booleans(),
    ending=st.sampled_from(ENDINGS),
    seed=st.integers(0, 1000),
)
def test_change_of_variables(family, plates, event, wrappers, outside, ending, seed):
    rng = np.random.default_rng(seed)
    make, stacks = PRIORS[family]
    batch = tuple(plates[::-1])
    shape = (*batch, *event)
    stack = list(stacks[seed % len(stacks)])
    own_mask, handler_mask = (np.asarray(rng.random(s) < 0.7) for s in (shape, batch))

    def model():
        prior = make().expand(shape if "dist.mask" in wrappers else event)
        if "dist.mask" in wrappers:
            prior = prior.mask(own_mask)
        with ExitStack() as context:
            for i, size in enumerate(plates):
                context.enter_context(numpyro.plate(f"plate{i}", size))
            x = numpyro.sample("x", prior.to_event(len(event)))
            numpyro.sample("y", dist.Normal(x, 3.0).to_event(len(event)), obs=jnp.ones(shape))

    def wrap(model):
        model = handlers.mask(model, handler_mask) if "mask" in wrappers else model
        model = handlers.scale(model, 1.7) if "scale" in wrappers else model
        return handlers.scope(model, "s") if "scope" in wrappers else model

    with jax.enable_x64(True):
        if ending == "flow" and shape:
            stack.append(perturbed(reparam.flows.TriangularLinear(shape[-1])))
        stack += {"affine": [reparam.Affine(0.5, -1.5)], "bijection": [SINH]}.get(ending, [])
        x = "s/x" if "scope" in wrappers else "x"
        new = "s/u" if "scope" in wrappers and outside else "u"
        stack = reparam.Stack(stack, name="u")
        changed = (
            wrap(reparam.apply(model, {"x": stack}))
            if outside
            else reparam.apply(wrap(model), {x: stack})
        )

        @jax.jit
        def both(u):
            def values(u):
                return trace(changed, **{new: u})[x]["value"]

            log_det = jnp.linalg.slogdet(jax.jacfwd(values)(u).reshape(u.size, u.size))[1]
            return logp(changed, **{new: u}), logp(wrap(model), **{x: values(u)}) + log_det

        close(*both(rng.normal(size=shape) / 2), 1e-8)
