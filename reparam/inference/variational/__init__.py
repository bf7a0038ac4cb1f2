"""`vi`: a variational fit, its correction, and its verdict."""

from reparam.inference.variational.run import vi

__all__ = ["vi"]
