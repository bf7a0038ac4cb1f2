"""Exact changes of variables for NumPyro models."""

from reparam import flows
from reparam.densities import pushforward, register_density
from reparam.errors import ReparamError
from reparam.inference.guide import AutoFlow
from reparam.inference.mode import find_map
from reparam.inference.trees import to_arviz
from reparam.model.apply import apply
from reparam.model.explain import explain
from reparam.model.init import init_to_value
from reparam.transforms import *
from reparam.tuning.sampling import nuts
from reparam.tuning.tuned import load, tune
