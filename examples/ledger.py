"""The log-determinants of a stack add, and some layers cost nothing."""

import jax.numpy as jnp

import reparam
from reparam import flows, plots

stretch, twist = reparam.Affine(0, [1.7, 0.4]), flows.RadialRotation(twist=1.5)
squash = reparam.Bijection(jnp.arcsinh, jnp.sinh)

for stack in (reparam.Stack(stretch, twist), reparam.Stack(stretch, twist, squash)):
    for point in ([0.2, 0.1], [1.5, -1.0]):
        x = jnp.array(point)
        terms = " ".join(f"{float(entry.log_det):+.4f}" for entry in stack.ledger(x))
        print(f"{stack} at {point}: {terms} = {stack.forward_and_log_det(x)[1]:+.4f}")

stack = reparam.Stack(reparam.Affine(0, [2.5, 1.2]), twist, squash, flows.Permutation([1, 0]))
plots.log_det_map(stack, limits=(-1.5, 1.5)).savefig("ledger.png")
print("Saved ledger.png")
