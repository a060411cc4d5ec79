"""Models whose representations are rows of ``nn.Embedding`` tables."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor, nn

from ..definitions.hints import check_kwargs
from ..nn import Interaction, Rows
from ..ops import dropout
from ..ops.checks import COMPUTE_DTYPES
from ..ops.tracing import is_readable
from ..ops.updates import empty_table
from ..plans import planned
from .constraints import constrain_updated
from .ids import assert_range, columns
from .model import Model
from .regularizers import Regularizer, regularizer_resolver
from .tables import Table, all_rows, any_weight, check_sizes, compact, dwarfs, source_of

RegularizerHint = str | type[Regularizer] | Regularizer | None
#: Tables by attribute name, in the order of the interaction's tuple. One table, or its size, needs no name.
Tables = int | Table | Mapping[str, int | Table]


class Options(TypedDict, total=False):
    """The keyword arguments that all embedding models share."""

    inverse_relations: bool
    sparse: bool
    entity_dropout: float
    relation_dropout: float
    regularizer: RegularizerHint
    regularizer_kwargs: Mapping[str, Any] | None
    regularizer_weight: float | None


class DefaultPenalty(NamedTuple):
    regularizer: str
    weight: float
    kwargs: Mapping[str, Any] = {}


class EntityEmbeddingModel(Model):
    """A model with the table ``entity_embeddings``, and any others that its interaction needs.

    ``regularizer`` is ``"lp"``, ``"powersum"``, ``"n3"``, ``"orthogonality"``, a ``Regularizer``, None, or
    ``"default"`` for the class's ``default_penalty``. With ``sparse``, triples and given candidates make
    sparse gradients.
    """

    default_penalty: ClassVar[DefaultPenalty | None] = None
    entity_embeddings: nn.Embedding
    #: The numbers of entities and relations that the constructor gave it.
    _built: Mapping[str, int] = {}

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        interaction: Interaction,
        entities: Tables,
        relations: Mapping[str, int | Table] | None = None,
        *,
        inverse_relations: bool = False,
        sparse: bool = False,
        entity_dropout: float = 0.0,
        relation_dropout: float = 0.0,
        regularizer: RegularizerHint = "default",
        regularizer_kwargs: Mapping[str, Any] | None = None,
        regularizer_weight: float | None = None,
    ) -> None:
        super().__init__(num_entities, num_relations, interaction, inverse_relations)
        for name, rate in (("entity_dropout", entity_dropout), ("relation_dropout", relation_dropout)):
            if not 0 <= rate < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, got {rate}")
        self.sparse = bool(sparse)
        self._built = {"num_entities": self.num_entities, "num_relations": self.num_relations}
        self.entity_dropout, self.relation_dropout = float(entity_dropout), float(relation_dropout)

        self.tables: dict[str, Table] = {}
        self.entity_table_names = self._add_tables(
            "entities", _named("entity_embeddings", entities), self.num_entities, interaction.entity_shape
        )
        self.relation_table_names = self._add_tables(
            "relations", relations or {}, self.num_relation_rows, interaction.relation_shape
        )
        self._set_regularizer(regularizer, regularizer_kwargs, regularizer_weight)
        self._initialize()

    @property
    def config(self) -> dict[str, Any]:
        """The constructor's arguments as plain values, with the numbers of rows that the tables have now."""
        config, copies = super().config, 2 if self.inverse_relations else 1
        sides = (
            ("num_entities", self.entity_table_names, 1),
            ("num_relations", self.relation_table_names, copies),
        )
        for key, names, rows_each in sides:
            built = self._built.get(key, config.get(key))
            count = self._count(names, rows_each) or getattr(self, key)
            if built not in (None, count):
                if config.get(key) != built:
                    raise ValueError(f"config has no argument that could say {key}={count}, as the tables do")
                config[key] = count
        return config

    def _count(self, names: Sequence[str], rows_each: int) -> int:
        """How many entities or relations these tables hold, or 0. A constructor must be able to make them."""
        layers: dict[str, Any] = {name: self._modules[name] for name in names}
        shapes = {name: layer.weight.shape for name, layer in layers.items() if hasattr(layer, "weight")}
        count = next((rows // rows_each for rows, _ in shapes.values()), 0)
        for name, shape in shapes.items():
            if shape != (expected := (count * rows_each, self._width(self.tables[name]))):
                raise ValueError(
                    f"config cannot describe {name} of shape {tuple(shape)}; it needs {expected}"
                )
        return count

    def _width(self, table: Table) -> int:
        return int(math.prod(table.sizes)) * (2 if self.interaction.is_complex else 1)

    @property
    def num_relation_rows(self) -> int:
        return self.num_relations * (2 if self.inverse_relations else 1)

    def _add_tables(
        self, argument: str, tables: Mapping[str, int | Table], count: int, shapes: Sequence[str]
    ) -> tuple[str, ...]:
        if len(tables) != len(shapes):
            raise ValueError(
                f"{argument} must be {len(shapes)} tables for {type(self.interaction).__name__}, "
                f"got {list(tables)}"
            )
        for name, given in tables.items():
            table = given if isinstance(given, Table) else Table(given)
            if name in self.tables:
                raise ValueError(f"each table needs a name of its own, got {name!r} twice")
            for size in table.sizes:
                check_sizes(**{f"each size of {name}": size})
            weight = empty_table(count, self._width(table))
            self.add_module(name, nn.Embedding.from_pretrained(weight, freeze=False, sparse=self.sparse))
            self.tables[name] = table
        return tuple(tables)

    def _set_regularizer(
        self, hint: RegularizerHint, kwargs: Mapping[str, Any] | None, weight: float | None
    ) -> None:
        default_weight = 1.0
        if hint == "default":
            hint = None
            if self.default_penalty is not None:
                hint, default_weight, default_kwargs = self.default_penalty
                kwargs = {**default_kwargs, **(kwargs or {})}
        if weight is not None and not 0 <= weight < math.inf:
            raise ValueError(f"regularizer_weight must be finite and not negative, got {weight}")
        if hint is None and (weight or kwargs):
            given = f"regularizer_weight={weight}" if weight else f"regularizer_kwargs={kwargs}"
            raise ValueError(f"this {type(self).__name__} has no regularizer, but got {given}")
        check_kwargs("regularizer", hint, kwargs)
        try:
            self.regularizer = None if hint is None else regularizer_resolver.make(hint, kwargs)
        except KeyError:
            choices = ", ".join(sorted(regularizer_resolver.options))
            raise ValueError(f"regularizer must be one of {choices}, default or None, got {hint!r}") from None
        self.regularizer_weight = float(default_weight if weight is None else weight)
        if self.regularizer is not None:
            if not isinstance(self.regularizer, Regularizer):
                raise TypeError(f"regularizer must be a name or a kk.models.Regularizer, got {hint!r}")
            self.regularizer.check(self)

    def reset_parameters(self) -> None:
        """Draw all parameters anew."""
        self._initialize()

    def _initialize(self) -> None:
        weights = [_stored_weight(name, getattr(self, name)) for name in self.tables]
        self.interaction.reset_parameters()
        for (name, table), weight in zip(self.tables.items(), weights, strict=True):
            with torch.no_grad():
                table.initializer(getattr(self, name))
                if table.constraint is not None:
                    table.constraint(weight)

    def entity_rows(self, *ids: Tensor | None) -> list[Sequence[Rows]]:
        names = self.entity_table_names
        return [self.dropped(names, rows, self.entity_dropout) for rows in self.lookup(names, ids)]

    def relation_rows(self, rows: Tensor) -> Sequence[Rows]:
        names = self.relation_table_names
        return self.dropped(names, self.lookup(names, [rows])[0], self.relation_dropout) if names else []

    def _sources(self, names: Sequence[str]) -> tuple[list[Tensor | nn.Module], int]:
        """The named tables, which are the entities' or the relations', and their number of rows."""
        rows = self.num_entities if names and names[0] in self.entity_table_names else self.num_relation_rows
        return [source_of(name, self._modules[name], rows) for name in names], rows

    def weights(self, names: Sequence[str]) -> list[Tensor]:
        sources, rows = self._sources(names)
        return [all_rows(source, rows) for source in sources]

    def lookup(self, names: Sequence[str], ids: Sequence[Tensor | None]) -> list[list[Rows]]:
        """For each tensor of ids, its rows of the named tables, before dropout."""
        sources, rows = self._sources(names)
        if self.sparse:
            _refuse_compilation()
        given = [some for some in ids if some is not None]
        if len(given) == len(ids) and self._compacts(names, sources, given):
            tables, ids = compact(sources, given, self.sparse, rows, names == self.entity_table_names)
        else:
            tables = [all_rows(source, rows) for source in sources]
        return [[Rows(table, some) for table in tables] for some in ids]

    def _compacts(self, names: Sequence[str], sources: Sequence[Any], ids: Sequence[Tensor]) -> bool:
        training = torch.is_grad_enabled()
        if training and self.sparse:
            return True
        if not all([isinstance(source, Tensor) for source in sources]):
            return all([is_readable(some) for some in ids])
        return training and names == self.entity_table_names and dwarfs(sources[0], ids)

    def dropped(self, names: Sequence[str], parts: Sequence[Rows], rate: float) -> Sequence[Rows]:
        if not (rate and self.training):
            return parts
        return [
            Rows(dropout(rows.table, rows.flat().ids, rate) if self.tables[name].dropout else rows.gather())
            for name, rows in zip(names, parts, strict=True)
        ]

    def penalty(self, hrt: Tensor) -> Tensor:
        try:
            return planned(EntityEmbeddingModel._penalty, self, hrt)
        except IndexError:
            self.check_ids("hrt", hrt, "ere")
            raise

    def _penalty(self, hrt: Tensor) -> Tensor:
        return self.penalty_of(self.lookup, hrt)

    def penalty_of(self, lookup: Callable[..., list[list[Rows]]], hrt: Tensor) -> Tensor:
        _, r, _ = columns("hrt", hrt, 3)
        entities = hrt[:, ::2]
        assert_range("hrt", "e", entities, self.num_entities)
        assert_range("hrt", "r", r, self.num_relations)
        if self.regularizer is None or not self.regularizer_weight:
            weight = any_weight(self.entity_embeddings)
            return weight.new_zeros((), dtype=COMPUTE_DTYPES[weight.dtype])
        relations = torch.stack([2 * r, 2 * r + 1], dim=1) if self.inverse_relations else r.unsqueeze(1)
        batch: dict[str, Rows] = {}
        for names, ids in ((self.entity_table_names, entities), (self.relation_table_names, relations)):
            batch.update(zip(names, lookup(names, [ids])[0], strict=True))
        return self.regularizer_weight * self.regularizer(self, batch)

    def post_parameter_update(self) -> None:
        """Apply the constraints, in place. Frozen tables stay as they are.

        Call it between ``step`` and ``zero_grad``: a sparse gradient then limits the work to its rows.
        """
        for name, table in self.tables.items():
            layer = getattr(self, name)
            if table.constraint is not None and any(x.requires_grad for x in layer.parameters()):
                constrain_updated(_stored_weight(name, layer), table.constraint)


class EntityRelationEmbeddingModel(EntityEmbeddingModel):
    """A model with the tables ``entity_embeddings`` and ``relation_embeddings``, and perhaps others."""

    relation_embeddings: nn.Embedding

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        interaction: Interaction,
        entities: Tables,
        relations: Tables,
        **options: Unpack[Options],
    ) -> None:
        relations = _named("relation_embeddings", relations)
        super().__init__(num_entities, num_relations, interaction, entities, relations, **options)


def _named(name: str, tables: Tables) -> Mapping[str, int | Table]:
    if not isinstance(tables, Mapping):
        return {name: tables}
    if name not in tables:
        raise ValueError(f"one table must be named {name}, got {list(tables)}")
    return tables


def _stored_weight(name: str, layer: nn.Module) -> Tensor:
    weight = layer._parameters.get("weight")
    if weight is None:
        raise ValueError(
            f"{name} computes its weight (by a parametrization, pruning or another module), "
            "so no constraint or initialiser can write to it"
        )
    return weight


def _refuse_compilation() -> None:
    if torch.compiler.is_compiling():
        message = "sparse=True is for eager code: build the model with sparse=False to use torch.compile"
        # The compiler answers a bare exception by running the function uncompiled, where it would not raise.
        torch._dynamo.graph_break(msg=message)
        raise RuntimeError(message)
