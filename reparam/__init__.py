"""Exact changes of variables for NumPyro models."""

from reparam import flows
from reparam.densities import pushforward, register_density
from reparam.errors import ReparamError
from reparam.model.apply import apply
from reparam.model.explain import explain
from reparam.model.init import init_to_value
from reparam.transforms import *
