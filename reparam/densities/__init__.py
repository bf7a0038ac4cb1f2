"""Pushforwards, and densities written directly in the new coordinate."""

from reparam.densities.free import register_density
from reparam.densities.pushforward import pushforward

__all__ = ["pushforward", "register_density"]
