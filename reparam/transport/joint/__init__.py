"""The joint Gaussian block: many sites at once, given a few hyperparameters."""
