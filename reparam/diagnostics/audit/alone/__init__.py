"""Auditing a model with no reference."""
