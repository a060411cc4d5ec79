"""Models: tables and one interaction."""

import re

from .. import nn
from .bilinear import RESCAL, ComplEx, DistMult, HolE, SimplE, TuckER
from .embedding import DefaultPenalty, EntityEmbeddingModel, EntityRelationEmbeddingModel
from .encoder import EncoderModel
from .model import Model
from .multimodal import ComplExLiteral, DistMultLiteral, MultimodalModel
from .neural import ERMLP, ERMLPE, NTN, ConvE, ConvKB, ProjE
from .regularizers import Regularizer
from .rgcn import RGCN
from .tables import Table
from .translational import KG2E, SE, UM, PairRE, RotatE, TransD, TransE, TransH, TransR

__all__ = [
    "ERMLP",
    "ERMLPE",
    "KG2E",
    "MODELS",
    "NTN",
    "RESCAL",
    "RGCN",
    "SE",
    "UM",
    "ComplEx",
    "ComplExLiteral",
    "ConvE",
    "ConvKB",
    "DefaultPenalty",
    "DistMult",
    "DistMultLiteral",
    "EncoderModel",
    "EntityEmbeddingModel",
    "EntityRelationEmbeddingModel",
    "HolE",
    "Model",
    "MultimodalModel",
    "PairRE",
    "ProjE",
    "Regularizer",
    "RotatE",
    "SimplE",
    "Table",
    "TransD",
    "TransE",
    "TransH",
    "TransR",
    "TuckER",
    "get_model_cls",
]

#: The built-in models by class name.
MODELS: dict[str, type[Model]] = {
    name: cls
    for name, cls in sorted(globals().items())
    if isinstance(cls, type) and issubclass(cls, Model) and not name.endswith("Model")
}
_SYNONYMS = {"structuredembedding": "se", "unstructuredmodel": "um"}


def get_model_cls(name: str) -> type[Model]:
    """The built-in model of this name. Case and punctuation don't matter."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {name!r}")
    key = re.sub(r"[\W_]", "", name).lower()
    for cls in MODELS.values():
        if cls.__name__.lower() == _SYNONYMS.get(key, key):
            return cls
    for interaction in nn.__all__:
        if interaction.lower() == f"{key}interaction":
            raise ValueError(
                f"{name!r} has an interaction, kk.nn.{interaction}, but no model class: "
                "give it tables with kk.models.EntityRelationEmbeddingModel"
            )
    raise ValueError(f"name must be one of {', '.join(sorted(MODELS))}, got {name!r}")
