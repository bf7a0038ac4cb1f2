"""A model as a graph, with the densities that it states marked."""
