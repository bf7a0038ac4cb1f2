"""Coordinates for a whole target: a `Block` for each structure, and then whitening."""
