"""The guide, the mode, and conversion to ArviZ."""
