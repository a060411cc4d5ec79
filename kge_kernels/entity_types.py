"""``EntityTypes``: one type for each entity, and random entities of a given one's type."""

import copy

import torch
from torch import Tensor

from .models.ids import assert_range, check_id_tensor
from .models.tables import check_sizes


class EntityTypes:
    """An index of ``(N,)`` type ids, which may be any integers. It copies what it needs."""

    def __init__(self, type_ids: Tensor) -> None:
        check_id_tensor("type_ids", type_ids)
        if type_ids.ndim != 1 or not len(type_ids):
            raise ValueError(f"type_ids must have shape (N,) with N > 0, got {tuple(type_ids.shape)}")
        types, members = type_ids.contiguous().sort(stable=True)
        first, end = (
            torch.searchsorted(types, type_ids.contiguous(), right=right) for right in (False, True)
        )
        #: The entities, type by type.
        self._members = members
        #: For each entity: the first and the last place of its type among those, and its own.
        self._places = torch.stack([first, end - 1, members.argsort()], dim=1)

    def __len__(self) -> int:
        """The number of entities."""
        return self._members.shape[0]

    def __repr__(self) -> str:
        return f"EntityTypes({len(self)} entities on {self.device})"

    @property
    def device(self) -> torch.device:
        return self._members.device

    def to(self, device: torch.device | str) -> "EntityTypes":
        """The same index on ``device``."""
        moved = copy.copy(self)
        moved._members, moved._places = self._members.to(device), self._places.to(device)
        return moved

    def sample(self, entities: Tensor, k: int) -> Tensor:
        """``(B, k)`` others of each entity's type, drawn uniformly and with replacement.

        An entity that is alone in its type gets itself, which ``negative_sampling`` leaves out.
        """
        check_id_tensor("entities", entities)
        check_sizes(k=k)
        if entities.ndim != 1:
            raise ValueError(f"entities must have shape (B,), got {tuple(entities.shape)}")
        if entities.device != self.device:
            raise ValueError(
                f"the types are on {self.device}, but entities are on {entities.device}; use types.to(device)"
            )
        assert_range("entities", "e", entities, len(self))
        first, last, own = self._places[entities].split(1, dim=1)
        draws = torch.randint(2**62, (entities.shape[0], k), device=self.device)
        places = first + draws % (last - first).clamp(min=1)
        return self._members[torch.minimum(places + (places >= own), last)]
