"""What a run measures on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    dtype: str = "float32"
    data: str | None = None
    entities: int = 14541
    relations: int = 237
    dim: int | None = None
    batch: int | None = None
    budget: float = 0.25
    tricks: tuple[str, ...] = ()
