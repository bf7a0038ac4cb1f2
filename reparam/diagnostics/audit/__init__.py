"""Checking a hand-written model's Jacobians, without sampling it."""

from reparam.diagnostics.audit.run import audit

__all__ = ["audit"]
