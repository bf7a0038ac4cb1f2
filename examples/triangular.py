"""Why flow layers have triangular Jacobians."""

import jax
import jax.numpy as jnp
import numpy as np

from reparam import flows, plots

layer = flows.MaskedAutoregressive(jax.random.key(0), 4)
layer = jax.tree.map(lambda w: w + 0.2 * jax.random.normal(jax.random.key(1), w.shape), layer)
x = jnp.array([0.5, -1.0, 0.3, 2.0])
jacobian = np.asarray(jax.jacfwd(layer)(x))
print("The Jacobian of an autoregressive layer:", jacobian.round(2), sep="\n")
print(f"log|det| by LU factorization:  {np.linalg.slogdet(jacobian)[1]:.4f}")
print(f"from the diagonal:             {np.log(jacobian.diagonal()).sum():.4f}")
print(f"from the layer, with no matrix: {layer.forward_and_log_det(x)[1]:.4f}")

figure = plots.determinant_cost()
(sizes, dense), (_, triangular) = (line.get_data() for line in figure.axes[0].lines)
ratio = dense[-1] / triangular[-1]
print(f"In {sizes[-1]} dimensions the dense determinant took {ratio:,.0f} times as long.")
figure.savefig("triangular.png")
print("Saved triangular.png")
