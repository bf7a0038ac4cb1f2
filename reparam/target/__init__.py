"""A model and its data, traced and validated once. Every sampler and diagnostic starts here."""

from reparam.target.target import Target

__all__ = ["Target"]
