# %% [markdown]
# # Log-determinants add
#
# By the chain rule the Jacobian of a stack is the product of its layers' Jacobians, and the
# determinant of a product is the product of the determinants. So
#
# $$\log|\det J| = \sum_i \log|\det J_i(x_{i-1})|,$$
#
# where each layer is taken at its own input. `stack.ledger(x)` lists the terms. This stack
# stretches the plane by (2.5, 1.2), twists it, and squashes each axis with asinh.

# %% Each layer's log-determinant, and their sum
import jax.numpy as jnp

import reparam
from reparam import flows, plots

stretch, twist = reparam.Affine(0, [2.5, 1.2]), flows.RadialRotation(twist=1.5)
squash = reparam.Bijection(jnp.arcsinh, jnp.sinh)
stack = reparam.Stack(stretch, twist, squash)

for point in ([0.2, 0.1], [1.5, -1.0]):
    x = jnp.array(point)
    terms = " ".join(f"{float(entry.log_det):+.3f}" for entry in stack.ledger(x))
    print(f"at {point}: {terms} = {stack.forward_and_log_det(x)[1]:+.3f}")
plots.log_det_map(stack, limits=(-1.5, 1.5)).savefig("ledger.png")

# %% [markdown]
# Red expands and blue contracts.
#
# 1. The stretch triples every area, so its term is $\log 3 = 1.099$ everywhere.
# 2. The twist slides each circle along itself, so it keeps every area however much it turns.
# 3. The squash contracts, and more so far from the axes. The twist has moved the points at which it
#    is evaluated, which is why its pattern winds.
#
# The sum expands near the centre, where the stretch wins, and contracts further out.
#
# ## Exercises
#
# 1. Move the twist to the end of the stack. Predict each panel.
# 2. What does `flows.Permutation([1, 0])` add to the sum?
#
# ## Solutions
#
# **1.** The stretch and the twist have the same constant terms as before. The squash now sees
# points that have not been turned, so its pattern is symmetric about both axes. A layer that adds
# nothing to the sum can still change it, through the layers that follow.
#
# **2.** Nothing. It only renames the axes, and its determinant is -1.

# %% The same layers, with the twist last
moved = reparam.Stack(stretch, squash, twist)
plots.log_det_map(moved, limits=(-1.5, 1.5)).savefig("ledger_moved.png")
print(flows.Permutation([1, 0]).forward_and_log_det(x)[1])
