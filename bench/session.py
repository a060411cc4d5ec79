"""The state of one benchmark run."""

from functools import cached_property

import torch

from bench import graphs, limits
from bench.cases import CASES
from bench.graphs import Graph
from bench.results import Cell
from bench.settings import Settings
from bench.workload import Workload


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cells: list[Cell] = []
        self._workload: Workload | None = None
        self._key: tuple[str, bool] | None = None

    @cached_property
    def graph(self) -> Graph:
        return graphs.load(self.settings.data, self.settings.entities, self.settings.relations)

    @cached_property
    def limits(self) -> limits.Limits:
        return limits.measure(torch.device(self.settings.device), getattr(torch, self.settings.dtype))

    def workload(self, model: str, small_graph: bool) -> Workload:
        """Only the latest model is kept, as the tables may be large."""
        if self._workload is None or self._key != (model, small_graph):
            self._workload, self._key = None, (model, small_graph)
            self._workload = Workload(
                CASES[model], graphs.nations_sized() if small_graph else self.graph, self.settings
            )
        return self._workload
