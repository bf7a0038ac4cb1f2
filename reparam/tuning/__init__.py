"""Automatic coordinates."""
