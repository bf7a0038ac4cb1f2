"""What all flow layers share."""

from reparam.errors import ReparamError, require_counts
from reparam.pytree import Array, Shape, namespace, static
from reparam.transforms.base import VectorTransform


class Layer(VectorTransform):
    """A transform of vectors of `dim` elements. Forward takes data to noise."""

    dim: int = static()

    def _start(self, dim: int, **fields: object) -> None:
        require_counts(dim=dim)
        self._set(dim=int(dim), name=None, **fields)

    def forward_shape(self, shape: Shape) -> Shape:
        if shape[-1:] != (self.dim,):
            raise ReparamError(
                f"{self.label} takes vectors of {self.dim} elements, but the value has shape "
                f"{shape}. Build it with dim equal to the last axis."
            )
        return shape

    inverse_shape = forward_shape


def per_vector(x: Array, log_det: Array = 0.0) -> Array:
    """The same log-determinant for every vector in `x`."""
    return namespace(x).zeros(x.shape[:-1], x.dtype) + log_det
