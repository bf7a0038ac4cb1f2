"""A needed term as a line of code."""
