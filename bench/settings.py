"""What a run measures on."""

from dataclasses import dataclass

from bench.graphs import ENTITIES, RELATIONS


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    dtype: str = "float32"
    data: str | None = None
    entities: int = ENTITIES
    relations: int = RELATIONS
    dim: int | None = None
    batch: int | None = None
    budget: float = 0.25
    tricks: tuple[str, ...] = ()
