"""The terms that a model needs, at test points."""
