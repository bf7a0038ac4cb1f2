# %% [markdown]
# # Why triangular
#
# A general determinant takes about $d^3$ operations, after $d$ passes of autodiff to form the
# matrix. If output $i$ depends only on inputs 1 to $i$, the Jacobian is triangular. Every term of
# the determinant but one then contains a zero, which leaves
#
# $$\log|\det J| = \sum_i \log\left|\frac{\partial y_i}{\partial x_i}\right|.$$

# %%
import jax
import jax.numpy as jnp
import numpy as np

from reparam import flows, plots


def with_random_weights(layer):
    return jax.tree.map(lambda w: w + 0.2 * jax.random.normal(jax.random.key(1), w.shape), layer)


layer = with_random_weights(flows.MaskedAutoregressive(jax.random.key(0), 4))
x = jnp.array([0.5, -1.0, 0.3, 2.0])
jacobian = np.asarray(jax.jacfwd(layer)(x))
print(jacobian.round(2))
print(f"log|det| by LU factorization:   {np.linalg.slogdet(jacobian)[1]:.4f}")
print(f"from the diagonal:              {np.log(jacobian.diagonal()).sum():.4f}")
print(f"from the layer, with no matrix: {layer.forward_and_log_det(x)[1]:.4f}")

# %% [markdown]
# The entries below the diagonal never appear, so they may come from any neural network. Coupling
# and autoregressive layers are built this way. They get the diagonal as a by-product, and never
# form a matrix. The figure times both determinants on the machine that runs it.

# %% The time of both determinants
plots.determinant_cost().savefig("triangular.png")

# %% [markdown]
# ## Exercises
#
# 1. Print the Jacobian of a `flows.AffineCoupling`. Which blocks are zero?
# 2. Why can it be inverted in one pass, when an autoregressive layer needs $d$?
#
# ## Solutions
#
# **1.** The first half passes through, so the top is an identity and a block of zeros. Each element
# of the second half depends on itself and on the first half, so the lower right block is diagonal.
#
# **2.** The network reads only the first half, which the output holds unchanged. An autoregressive
# inverse needs $x_1$ to find $x_2$, both to find $x_3$, and so on. The price is that one coupling
# leaves half the elements alone, so a flow reorders them between layers.

# %%
coupling = with_random_weights(flows.AffineCoupling(jax.random.key(0), 4))
print(np.asarray(jax.jacfwd(coupling)(x)).round(2))
