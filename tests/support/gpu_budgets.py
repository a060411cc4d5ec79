"""``make gpu-budgets``: launches, syncs and host time on the stub driver. Arguments name the models."""

import collections
import sys
import time
import timeit
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kge_kernels as kk
from tests.support import stub_driver
from tests.support.graphs import data_for, random_triples


class Sizes(NamedTuple):
    entities: int
    relations: int
    dim: int
    #: By what the benchmark's batches are divided.
    shrink: int


#: Launches are counted on a graph like FB15k-237. Time is taken on a tiny one, because here torch's ops
#: really run, on the CPU, where a GPU's host would only launch them.
COUNTED, TIMED = Sizes(14541, 237, 128, 1), Sizes(24, 3, 16, 64)
BATCHES = {"score_t": 256, "score_h": 256, "triples": 8192, "candidates": 512, "loss": 512, "topk": 1024}
BATCHES["evaluate"] = 20466


class Budget(NamedTuple):
    launches: int
    syncs: int = 0
    #: In units of an empty ``autograd.Function``, forward and backward.
    time: float = float("inf")


BUDGETS = {
    ("DistMult", "score_t"): Budget(2, time=1.2),
    ("DistMult", "triples"): Budget(4, time=2.5),
    ("DistMult", "loss"): Budget(10, time=5),
    ("DistMult", "topk"): Budget(6, syncs=1),
    ("DistMult", "evaluate"): Budget(25, syncs=1),
    ("NTN", "triples"): Budget(12, time=6),
    ("TransR", "score_t"): Budget(8, time=4),
    ("TransR", "loss"): Budget(30, time=12),
}


def make_model(name, sizes):
    graph = sizes.entities, sizes.relations
    options = data_for(name, *graph) | ({"relation_dim": sizes.dim} if name == "TransR" else {})
    return kk.models.get_model_cls(name)(*graph, embedding_dim=sizes.dim, **options).eval()


def make_call(model, job, sizes):
    """The benchmark's job: from no gradients to fresh ones."""
    triples = random_triples(BATCHES[job] // sizes.shrink, sizes.entities, sizes.relations)
    hr, rt, parameters = triples[:, :2].contiguous(), triples[:, 1:].contiguous(), list(model.parameters())

    def training(forward, *shape):
        grad = torch.ones(shape)

        def call():
            for parameter in parameters:
                parameter.grad = None
            forward().backward(grad)

        return call

    if job == "triples":
        return training(lambda: model.score_hrt(triples), len(hr), 1)
    if job == "candidates":
        tails = torch.randint(sizes.entities, (len(hr), max(8, 256 // sizes.shrink)))
        return training(lambda: model.score_t(hr, tails), *tails.shape)
    if job == "loss":
        return training(lambda: kk.losses.cross_entropy(model, triples))
    if job == "evaluate":
        known = kk.KnownTriples(triples)
        return lambda: kk.evaluate(model, triples, known, progress=False)
    return {
        "score_t": lambda: model.score_t(hr),
        "score_h": lambda: model.score_h(rt),
        "topk": lambda: kk.topk(model, hr, 10, progress=False),
    }[job]


def grad_mode(job):
    return torch.set_grad_enabled(job in ("triples", "candidates", "loss"))


class Counts(NamedTuple):
    """Names, in order. A torch op counts once, though a sort is several kernels."""

    kernels: list[str]
    ops: list[str]
    syncs: list[str]
    allocations: list[str]

    @property
    def launches(self):
        return len(self.kernels) + len(self.ops)


class _Counting(TorchDispatchMode):
    _WAITS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.namespace == "kge_kernels":
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return op.decompose(*args, **kwargs)
        if name.startswith(("index", "_index_put")) and isinstance(args[1], list | tuple):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = any(tag in op.tags for tag in self._WAITS) and "output_size" not in kwargs
        if waits:
            self.counts.syncs.append(name)
        if "empty" in name:
            self.counts.allocations.append(name)
            # No kernel will fill it, and torch may take it for indices.
            return op(*args, **kwargs).zero_()
        if not (op.is_view or name in ("_unsafe_view", "_local_scalar_dense", "scalar_tensor")):
            self.counts.ops.append(name)
        return op(*args, **kwargs)


def count(call):
    """Of one call. Dispatch modes keep it on the ordinary path."""
    counts = Counts([], [], [], [])

    def reading(name):
        method = getattr(torch.Tensor, name)
        return mock.patch.object(torch.Tensor, name, lambda x: counts.syncs.append(name) or method(x))

    with stub_driver.logging() as launches, reading("cpu"), reading("tolist"), _Counting(counts):
        call()
    counts.kernels.extend(launch.name for launch in launches)
    return counts


def count_job(name, job):
    stub_driver.install()
    call = make_call(make_model(name, COUNTED), job, COUNTED)
    with grad_mode(job):
        return count(call)


class _Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.new_empty(1)

    @staticmethod
    def backward(ctx, grad):
        return grad


def host_time(call, rounds=25):
    """The steady state, in units of an empty function. The two take turns, and their best rounds count."""
    x, grad = torch.ones(1, requires_grad=True), torch.ones(1)

    def unit():
        x.grad = None
        _Empty.apply(x).backward(grad)

    def seconds(function, number):
        with torch.set_grad_enabled(function is unit or torch.is_grad_enabled()):
            return timeit.timeit(function, number=number, timer=time.thread_time) / number

    seconds(call, 12)
    number = max(3, int(2e-3 / seconds(call, 3)))
    times = [(seconds(call, number), seconds(unit, 100)) for _ in range(rounds)]
    own, empty = map(min, zip(*times, strict=True))
    return own / empty


def main(names):
    stub_driver.install()
    torch.set_num_threads(1)
    missed = []
    print("model             job          launches  (Triton torch)  syncs  host time  budget")
    for name in names or kk.models.MODELS:
        for job in BATCHES:
            counts = count_job(name, job)
            call = make_call(make_model(name, TIMED), job, TIMED)
            with grad_mode(job):
                spent = Budget(counts.launches, len(counts.syncs), host_time(call))
            budget, verdict = BUDGETS.get((name, job)), ""
            if budget is not None:
                over = [
                    field
                    for field, own, most in zip(Budget._fields, spent, budget, strict=True)
                    if own > most
                ]
                verdict = ", ".join(map(str, budget)) + (f"  MISSED: {', '.join(over)}" if over else "")
                missed += [(name, job, counts)] * bool(over)
            parts = f"{spent.launches:9}{len(counts.kernels):9}{len(counts.ops):7}{spent.syncs:7}"
            print(f"{name:18}{job:12}{parts}{spent.time:11.1f}  {verdict}", flush=True)
    for name, job, counts in missed:
        print(f"\n{name} {job}")
        for kind, each in counts._asdict().items():
            print(f"  {kind}: {dict(collections.Counter(each))}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
