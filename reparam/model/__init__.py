"""The handler, and what else needs to see inside a model."""
