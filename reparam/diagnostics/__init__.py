"""Finding a dropped or mistaken Jacobian."""
