"""Pushforwards."""

from reparam.densities.pushforward import pushforward

__all__ = ["pushforward"]
