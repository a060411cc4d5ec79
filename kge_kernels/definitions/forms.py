"""Forms: the formulas that score a query row against a candidate row.

``reference/forms.py`` states each in plain PyTorch.
"""

import math
from typing import NamedTuple

ACTIVATIONS = ("identity", "tanh", "relu", "leaky_relu", "sigmoid", "gelu")
NORMS = ("norm", "power")
PROJECTING = ("matrix_distance", "clamped_distance", "activated_dot", "layer_hidden")
SCHEMA = "str form, str variant, float parameter, bool query_bias, bool candidate_bias"


class Form(NamedTuple):
    """A form and its settings. Ops take the five fields as their last arguments."""

    name: str
    #: ``norm`` or ``power`` for distances, the activation for networks, the similarity for Gaussians.
    variant: str = ""
    #: A distance's p, leaky ReLU's slope, or the factor on a Gaussian's sum.
    parameter: float = 0.0
    #: Whether the row ends in one more column, which is added to the score.
    query_bias: bool = False
    candidate_bias: bool = False


def projects(form: Form) -> bool:
    """Whether each query projects the candidates by a row of the weights, which ``relation_ids`` name."""
    return "@" in form.name or form.name.partition(":")[0] in PROJECTING


def check_norm(p: float, power: bool) -> None:
    if not p > 0:
        raise ValueError(f"p must be positive, got {p}")
    if power and p == math.inf:
        raise ValueError("power_norm needs a finite p, got inf")
