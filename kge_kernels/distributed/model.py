"""A model of which each process holds some of the entities, and a copy of everything else."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from ..models import EncoderModel, EntityEmbeddingModel, Model, MultimodalModel
from ..models.ids import columns
from ..nn import Rows
from .collectives import Group, shared_sum, sharing, stacked, with_value


class ShardedModel(nn.Module):
    """One model made of each process's ``local`` one, whose entities follow those of the process before.

    All other weights are copied from the group's first process. Ids in every call are those of the whole.
    """

    def __init__(self, local: EntityEmbeddingModel, group: Group = None) -> None:
        super().__init__()
        entities = _entity_keys(local)
        self.local, self.group, self.training = local, group, local.training
        copies = {key: x for key, x in local.state_dict().items() if key not in entities}
        kind = type(local).__name__, local.num_relations, [(x.shape, x.dtype) for x in copies.values()]
        self.check_alike(kind_of_model=(kind, local.entity_embeddings.weight.shape[1]))
        for x in copies.values():
            dist.broadcast(x, group=group, group_src=0)
        #: How many entities each process has.
        self.sizes: list[int] = stacked(torch.tensor(local.num_entities, device=self.device), group).tolist()
        first = sum(self.sizes[: dist.get_rank(group)])
        #: The ids of this process's entities.
        self.entities = range(first, first + local.num_entities)
        self.num_entities, self.num_relations = sum(self.sizes), local.num_relations

    @property
    def device(self) -> torch.device:
        return self.local.entity_embeddings.weight.device

    def extra_repr(self) -> str:
        return f"entities={self.entities}, sizes={self.sizes}"

    def penalty(self, hrt: Tensor) -> Tensor:
        """The weighted regulariser for ``(B, 3)`` triples."""
        hrt = checked_batch(self, "hrt", hrt, "ere")
        local, ids = self.local, hrt[:, ::2].flatten()

        def lookup(names: Sequence[str], wanted: Sequence[Tensor]) -> list[list[Rows]]:
            if names != local.entity_table_names:
                return local.lookup(names, wanted)
            (own,) = local.lookup(names, [self.held_places(ids)])
            return [[Rows(rows.table, rows.row_ids().view(-1, 2)) for rows in self.fetch_held(ids, own)]]

        # The lookup has the entities' ids already, which the local model would take for out of range.
        relations_only = hrt * hrt.new_tensor([0, 1, 0])
        rows = torch.cat([local.relation_row_ids(hrt[:, 1], inverse) for inverse in (False, True)])
        penalty = self.share_of(lambda: local.penalty_of(lookup, relations_only), rows)
        return with_value(penalty / len(self.sizes), penalty)

    def post_parameter_update(self) -> None:
        """Apply the model's constraints in place."""
        self.local.post_parameter_update()

    def holds(self, ids: Tensor) -> Tensor:
        return (ids >= self.entities.start) & (ids < self.entities.stop)

    def places(self, ids: Tensor) -> Tensor:
        """The local row of each entity, or any row for those of other processes."""
        return (ids - self.entities.start).clamp(0, len(self.entities) - 1)

    def fetch(self, ids: Tensor, parts: Sequence[Rows]) -> list[Rows]:
        """The rows of these entities, from their owners' ``parts``, which select ``places(ids)``."""
        own = torch.cat([rows.gather() for rows in parts], 1).where(self.holds(ids).unsqueeze(1), 0)
        return [Rows(x) for x in shared_sum(own, self.group).split([rows.width for rows in parts], 1)]

    def held_places(self, ids: Tensor) -> Tensor:
        """The local rows of just this process's entities, so that a sparse gradient names no others."""
        return ids[self.holds(ids)] - self.entities.start

    def fetch_held(self, ids: Tensor, parts: Sequence[Rows]) -> list[Rows]:
        """``fetch`` for parts that select ``held_places(ids)``."""
        held, tables = (self.holds(ids),), [rows.gather() for rows in parts]
        return self.fetch(ids, [Rows(x.new_zeros(len(ids), x.shape[1]).index_put(held, x)) for x in tables])

    def share_of(self, function: Callable[[], Any], relation_rows: Tensor | None = None) -> Any:
        """This process's term of a sum. Backward gives the copied weights the gradient of the whole sum.

        Given the rows that the function reads, a sparse model's relations get sparse gradients.
        """
        local, entities = self.local, _entity_keys(self.local)
        copies = dict.fromkeys(name for name, _ in local.named_parameters() if name not in entities)
        if local.sparse and relation_rows is not None:
            tables = copies.keys() & {f"{name}.weight" for name in local.relation_table_names}
            copies |= dict.fromkeys(tables, relation_rows.unique())
        return sharing(local, copies, self.group, function)

    def check_alike(self, **arguments: Any) -> None:
        """Processes that disagree would wait for ever, or add up what does not belong together."""
        own = torch.tensor([_checksum(value) for value in arguments.values()], device=self.device)
        everyone = stacked(own, self.group)
        for process, place in (everyone != everyone[0]).nonzero()[:1].tolist():
            raise ValueError(
                f"every process must have the same {list(arguments)[place].replace('_', ' ')}, "
                f"but process {process} differs from process 0"
            )


def shard(
    model: EntityEmbeddingModel, sizes: Sequence[int] | None = None, group: Group = None
) -> ShardedModel:
    """Copy this process's share out of a whole model. ``sizes`` count the shares; by default even."""
    keys, total, processes = _entity_keys(model), model.num_entities, dist.get_world_size(group)
    if sizes is None:
        sizes = [(total + i) // processes for i in range(processes)]
    if len(sizes) != processes or sum(sizes) != total or min(sizes) < 1:
        raise ValueError(f"sizes must be {processes} positive numbers that add up to {total}, got {sizes}")
    first, size = sum(sizes[: dist.get_rank(group)]), sizes[dist.get_rank(group)]

    def cut(values: dict[str, Any]) -> dict[str, Any]:
        return {key: x[first : first + size] if key in keys else x for key, x in values.items()}

    # Shards of different sizes would leave the processes' generators out of step.
    with torch.random.fork_rng([]):
        local = type(model)(**cut(model.config | {"num_entities": size}))
    local.load_state_dict({key: x.clone() for key, x in cut(model.state_dict()).items()}, assign=True)
    for ours, theirs in zip(local.parameters(), model.parameters(), strict=True):
        ours.requires_grad_(theirs.requires_grad)
    return ShardedModel(local.train(model.training), group)


def checked_batch(model: ShardedModel, name: str, batch: Tensor, kinds: str, **others: Any) -> Tensor:
    """The batch on the model's device, once it and the other arguments are the same on every process."""
    if not isinstance(model, ShardedModel):
        raise TypeError(f"model must be a kk.distributed.ShardedModel, got {type(model).__name__}")
    columns(name, batch, len(kinds))
    model.check_alike(**{name: batch.long()}, **others)
    Model.check_ids(model, name, batch, kinds)  # type: ignore[arg-type]
    return batch.to(model.device, torch.int64)


def _checksum(value: Any) -> int:
    return zlib.crc32(value.cpu().numpy().tobytes() if isinstance(value, Tensor) else repr(value).encode())


def _entity_keys(model: EntityEmbeddingModel) -> set[str]:
    """The keys of the ``state_dict`` that have a row for each entity."""
    if not isinstance(model, EntityEmbeddingModel) or (
        isinstance(model, EncoderModel) and not isinstance(model, MultimodalModel)
    ):
        raise TypeError(
            f"only a model whose entities are rows of tables can be sharded, got {type(model).__name__}"
        )
    return {f"{name}.weight" for name in model.entity_table_names} | {"literals"}
