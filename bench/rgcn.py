"""``python -m bench.rgcn``: two R-GCN layers over a whole training graph, forward and backward.

All sides have the same weights, no dropout, and ReLU between the layers. A call encodes every entity and
takes the gradient of every parameter. Sorting the graph is done once and not timed, on any side.
"""

import argparse
import copy
import functools
import importlib.util
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from pykeen.nn.message_passing import RGCNRepresentation
from pykeen.triples import CoreTriplesFactory
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bench import graphs, limits, results
from bench.accuracy import TOLERANCE, relative_error
from bench.expert import tricks
from bench.expert.rgcn import Encoder as ExpertEncoder
from bench.measure import PeakMemory, seconds
from bench.settings import Settings
from kge_kernels.models import RGCN
from kge_kernels.reference.encoders import edge_weights


class Side(NamedTuple):
    encode: Callable[[], Tensor]
    #: The entity table comes first.
    parameters: Sequence[Tensor]
    #: The modules that pass messages, one for each layer and direction.
    convolutions: Sequence[Any] = ()


def _ours(model: RGCN, triples: Tensor) -> Side:
    return Side(model.encode, [model.entity_embeddings.weight, *model.layers.parameters()])


def _expert(model: RGCN, triples: Tensor) -> Side:
    return Side(ExpertEncoder(model), _ours(model, triples).parameters)


def _pykeen(model: RGCN, triples: Tensor) -> Side:
    table, names = model.entity_embeddings.weight, ("edge_weighting", "decomposition", "decomposition_kwargs")
    encoder: Any = RGCNRepresentation(
        CoreTriplesFactory(triples.cpu(), model.num_entities, model.num_relations),
        entity_representations_kwargs={"shape": table.shape[1]},
        activation="relu",
        cache=False,
        **{name: model.config[name] for name in names},
    )
    encoder.to(table.device).eval()
    _copy(encoder.entity_embeddings._embeddings.weight, table)
    for theirs, ours in zip(encoder.layers, _layers(model), strict=True):
        theirs.self_loop.load_state_dict(ours.self_loop.state_dict())
        for direction, part in enumerate((theirs.bwd, theirs.fwd)):
            if ours.coefficients is None:
                _copy(part.blocks, ours.matrices[direction])
            else:
                _copy(part.relation_representations.base._embeddings.weight, ours.matrices[direction])
                _copy(part.relation_representations.weight._embeddings.weight, ours.coefficients[direction])
    return Side(
        encoder, list(encoder.parameters()), [x for layer in encoder.layers for x in (layer.fwd, layer.bwd)]
    )


def _pyg(model: RGCN, triples: Tensor) -> Side:
    """A convolution for each direction, as each has its own bases. A subclass brings in the edge weights."""
    from torch_geometric.nn import RGCNConv
    from torch_geometric.typing import OptTensor

    table, (h, r, t) = model.entity_embeddings.weight, triples.unbind(1)
    weights = edge_weights(triples, model.edge_weighting, table.dtype).unsqueeze(1)
    by_relation = [weights[r == i] for i in range(model.num_relations)]

    class Weighted(RGCNConv):
        def forward(self, x: Tensor, edges: Tensor) -> Tensor:
            self.weights = iter(by_relation)
            return super().forward(x, edges, r)

        def message(self, x_j: Tensor, edge_type_ptr: OptTensor) -> Tensor:
            return x_j * next(self.weights)

    def convolution(layer: Any, direction: int) -> Any:
        d, size = table.shape[1], model.config["decomposition_kwargs"]
        own = Weighted(d, d, model.num_relations, aggr="sum", root_weight=False, bias=False, **size)
        _copy(own.to(table.device).weight, layer.matrices[direction])
        if layer.coefficients is not None:
            _copy(own.comp, layer.coefficients[direction])
        return own

    layers = torch.nn.ModuleList(
        torch.nn.ModuleList([layer.self_loop, convolution(layer, 0), convolution(layer, 1)])
        for layer in _layers(model)
    )
    forwards, backwards = torch.stack([h, t]), torch.stack([t, h])

    def encode() -> Tensor:
        x: Tensor = table
        for i, (loop, to_tails, to_heads) in enumerate(layers):  # type: ignore[misc]
            x = x.relu() if i else x
            x = loop(x) + to_tails(x, forwards) + to_heads(x, backwards)  # type: ignore[has-type]
        return x

    return Side(
        encode, [table, *layers.parameters()], [x for x in layers.modules() if isinstance(x, Weighted)]
    )


def _layers(model: RGCN) -> list[Any]:
    return list(model.layers)


def _copy(to: Tensor, values: Tensor) -> None:
    to.detach().copy_(values.detach().reshape(to.shape))


SIDES = {"ours": _ours, "expert": _expert, "pykeen": _pykeen, "pyg": _pyg}
#: About what is left of the memory when backward repeats each convolution.
_CHECKPOINTED = 0.45
_TRICKS = ["onednn", "compile"]


def _step(side: Side, grad: Tensor) -> list[Tensor]:
    vectors = side.encode()
    gradients = torch.autograd.grad(vectors, side.parameters, grad.to(vectors.dtype))
    if not grad.is_cpu:
        torch.accelerator.synchronize()
    return [vectors.detach(), gradients[0]]


def _multiply_adds(model: RGCN) -> float:
    """One product for each bundle and direction; the backward pass takes two more."""
    layer, graph = _layers(model)[0], model.bundles
    d, k = layer.matrices.shape[2:]
    mixing = 0 if layer.coefficients is None else layer.coefficients.numel() * d * k
    products = 2 * len(graph.relations) * d * k + model.num_entities * d * d
    return 3 * len(model.layers) * (products + mixing + 2 * len(graph.nodes) * d)


def _gigabytes(name: str, model: RGCN) -> float:
    """Both keep a relations x entities x d array for each layer and direction, and more on the side."""
    arrays = 12 if name == "pyg" else 8 if _layers(model)[0].coefficients is None else 5.4
    return arrays * model.num_relations * model.entity_embeddings.weight.nbytes / 1e9


def _best_tricks(model: RGCN, triples: Tensor, grad: Tensor, options: Any) -> tuple[str, ...]:
    def time(chosen: tuple[str, ...]) -> float:
        with tricks.using(chosen):
            run = functools.partial(_step, _expert(model, triples), grad)
            run()
            return seconds(run, options.budget / 4)

    choices = [itertools.combinations(options.tricks, n) for n in range(len(options.tricks) + 1)]
    return min(itertools.chain(*choices), key=time)


def _row(side: Side, recomputes: bool, grad: Tensor, options: Any) -> tuple[float, Any, Any]:
    for module in side.convolutions if recomputes else ():
        module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    outcome: list[Tensor] = []

    def run() -> None:
        outcome[:] = _step(side, grad)

    with PeakMemory(grad.device) as memory:
        time = seconds(run)
    # A call of many seconds gains nothing from being warm.
    if time < 2 * options.budget:
        time = min(time, seconds(run, options.budget))
    return time, memory.bytes, outcome


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.rgcn", description=__doc__)
    add = parser.add_argument
    add("--data", metavar="FOLDER", help="holds train, valid and test .txt[.gz]; default: a synthetic graph")
    add("--entities", type=int, default=graphs.ENTITIES, help="of the synthetic graph")
    add("--relations", type=int, default=graphs.RELATIONS, help="of the synthetic graph")
    add("--dim", type=int, default=200)
    add("--bases", type=int, nargs="*", default=[16], help="a run with this many bases, for each number")
    add("--blocks", type=int, nargs="*", default=[40], help="a run with this many blocks, for each number")
    add("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    add(
        "--tricks", nargs="*", choices=_TRICKS, default=_TRICKS, help="the expert takes the best set of these"
    )
    add("--device", default="cpu")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--budget", type=float, default=2.0, help="seconds of repeated calls for each side")
    add(
        "--memory", type=float, default=4.0, help="GB; a library that needs more is checkpointed, or left out"
    )
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    device = torch.device(options.device)
    graph = graphs.load(options.data, options.entities, options.relations)
    triples, peak = graph.train.to(device), limits.measure(device, torch.float32).flops
    hardware = results.setup(Settings(options.device), graph)["hardware"]
    print(f"{graph.name}, {len(triples):,} edges, d={options.dim}, float32; {hardware}\n")
    print("| decomposition | side | seconds | against ours | peak MB | error |\n|" + " --- |" * 6)

    runs = [("bases", "num_bases", n) for n in options.bases] + [
        ("block", "num_blocks", n) for n in options.blocks
    ]
    for decomposition, argument, count in runs:
        torch.manual_seed(0)
        model = RGCN(
            graph.num_entities,
            graph.num_relations,
            options.dim,
            triples=graph.train,
            decomposition=decomposition,
            decomposition_kwargs={argument: count},
        )
        model.to(device).eval()
        grad = torch.randn_like(model.entity_embeddings.weight)
        exact = _step(_expert(copy.deepcopy(model).double(), triples), grad)
        label, ours = f"| {count} {argument.removeprefix('num_')} |", math.nan
        for name in options.sides:
            needed = _gigabytes(name, model) if name in ("pykeen", "pyg") else 0
            if name == "pyg" and not importlib.util.find_spec("torch_geometric"):
                print(f"{label} {name} | not installed | | | |")
            elif needed * _CHECKPOINTED > options.memory:
                print(f"{label} {name} | needs about --memory {math.ceil(needed * _CHECKPOINTED)} | | | |")
            else:
                chosen = _best_tricks(model, triples, grad, options) if name == "expert" else ()
                recomputes = needed > options.memory
                with tricks.using(chosen):
                    time, held, outcome = _row(SIDES[name](model, triples), recomputes, grad, options)
                how = ", ".join([name, *chosen, *["checkpointed"] * recomputes])
                error, ours = relative_error(outcome, exact), time if name == "ours" else ours
                if not error <= TOLERANCE["float32"]:
                    raise SystemExit(f"{name} disagrees with float64: relative error {error:.2g}")
                megabytes = "" if held is None else f"{held / 1e6:,.0f}"
                print(
                    f"{label} {how} | {time:.3g} | {time / ours:.1f}x | {megabytes} | {error:.0e} |",
                    flush=True,
                )
        least = 2 * _multiply_adds(model) / peak
        print(f"{label} FMA peak | {least:.3g} | {least / ours:.2f}x | | |")


if __name__ == "__main__":
    main()
