"""The state of one benchmark run."""

from functools import cached_property

import torch

from bench import graphs, limits
from bench.cases import CASES
from bench.graphs import Graph
from bench.jobs import Run, clear_gradients
from bench.measure import busy_seconds, seconds
from bench.planning import Plan
from bench.results import Cell
from bench.settings import Settings
from bench.sides import Expert, Side
from bench.workload import Workload

ROUNDS = 5


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cells: list[Cell] = []
        self._workload: Workload | None = None
        self._key: tuple[str, bool] | None = None
        #: On a GPU: the cells of the current model and job, and those that await the profiler.
        self._row: list[tuple[Cell, Plan, Run]] = []
        self._unprofiled: list[tuple[Cell, Side, set[str], Run]] = []

    def start(self, model: str = "", job: str = "") -> None:
        """Before another row changes its sides' settings, time the last one's again, in turns.

        A GPU's host changes speed for seconds at a time, which would favour whichever side it met.
        """
        if self._row and (self._row[0][0]["model"], self._row[0][0]["job"]) != (model, job):
            quick = [each for each in self._row if each[1].seconds < self.settings.budget]
            for cell, plan, call in quick * ROUNDS:
                taken = seconds(call, enough=self.settings.budget / ROUNDS)
                cell["seconds"] = min(cell["seconds"], plan.scale(taken, cell["size"]))
            self._row = []

    def add(self, cell: Cell, side: Side, plan: Plan, call: Run) -> None:
        self.cells.append(cell)
        if torch.device(self.settings.device).type == "cuda":
            self._row.append((cell, plan, call))
            if cell["side"] in ("ours", "expert"):
                self._unprofiled.append((cell, side, set(getattr(side, "tricks", ())), call))

    def finish(self) -> None:
        """The profiler comes last, because it slows all later launches."""
        self.start()
        for cell, side, tricks, call in self._unprofiled:
            if isinstance(side, Expert):
                side.tricks = tricks
            # The expert may have to compile again.
            call()
            cell["busy"] = busy_seconds(call)
            clear_gradients(side)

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
