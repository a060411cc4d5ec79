"""Every model's scores, losses and gradients: nothing waits for the GPU, and a CUDA graph replays them."""

import contextlib
import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import kge_kernels as kk
from kge_kernels.definitions import backends
from kge_kernels.ops import chunks
from tests.support.accuracy import assert_accurate
from tests.support.model_cases import ALL_NAMES, gradients, make, perturb, scores_and_losses, triples
from tests.support.watch import Watch

#: Each model, and then the other ways that some take through the code.
WAYS = {
    "eval": ALL_NAMES,
    "training": ["ConvE", "ERMLPE", "TuckER", "RGCN", "ComplExLiteral"],
    "inverse": ["DistMult"],
    "as if large": ["TransR", "SE", "ConvE", "ERMLPE"],
}


@pytest.fixture(params=[(name, way) for way, names in WAYS.items() for name in names], ids="-".join)
def model(request, monkeypatch):
    name, way = request.param
    if way == "as if large":
        monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 200)
        monkeypatch.setitem(backends.TRAITS, "kge_kernels.gpu", backends.TRITON._replace(rows_to_rearrange=1))
    return make(name, inverse_relations=way == "inverse").float().train(way == "training")


def step(model, hrt, known):
    outputs = scores_and_losses(model, hrt, known)
    # In one tensor, since BatchNorm cancels some gradients down to the rounding of the others.
    grads = torch.cat([grad.flatten() for grad in gradients(outputs, model.parameters())])
    return [*[x.detach() for x in outputs], grads]


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_no_host_sync_and_a_graph_replays_on_new_values(model):
    """Both in one test, so that one process compiles a model's kernels."""
    model, hrt, known = model.cuda(), triples(20, "cuda"), kk.KnownTriples(triples(90, "cuda"))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, hrt, known)
        with no_waiting():
            step(model, hrt, known)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        replayed = step(model, hrt, known)
    for seed in range(2):
        perturb(model)
        hrt.copy_(triples(20))
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        for ours, eager in zip(replayed, step(model, hrt, known), strict=True):
            # Atomic adds land in any order.
            torch.testing.assert_close(ours, eager, rtol=0, atol=1e-4 * eager.abs().max().item())


def test_nothing_goes_to_the_host_or_comes_from_it(model):
    """What can be shown without a GPU: reading a meta tensor raises."""
    # Unlike ``to``, this takes an encoder's graph or literals along.
    for module in model.modules():
        torch.nn.Module._apply(module, lambda x: x.to("meta"), recurse=False)
    hrt, known = triples(20, "meta"), kk.KnownTriples(triples(90)).to("meta")
    with Watch() as watch:
        step(model, hrt, known)
    for op, args in watch.calls:
        assert not any(isinstance(x, torch.Tensor) and x.is_cpu for x in tree_leaves(args)), op


def sparse_step(model, optimizer, hrt, known, negatives):
    optimizer.zero_grad()
    (kk.losses.negative_sampling(model, hrt, negatives, "both", known=known) + model.penalty(hrt)).backward()
    optimizer.step()
    model.post_parameter_update()


@pytest.mark.parametrize("name", ["TransH", "RESCAL"])
@pytest.mark.parametrize("shape", [(2,), (3, 9)], ids=["fewer ids than rows", "more"])
def test_a_sparse_step_reads_no_values_and_moves_the_same_rows(name, shape, as_on_a_gpu):
    models, known = [make(name, sparse=True)], kk.KnownTriples(triples(90))
    models.append(copy.deepcopy(models[0]))
    batches = [(triples(3), known, torch.randint(5, shape)) for _ in range(4)]
    for model in models:
        # Its momentum would move a row that filled up a lookup without being in the batch.
        optimizer = kk.optim.SparseAdam(model.parameters(), 0.1)
        with Watch() as watch:
            for batch in batches:
                sparse_step(model, optimizer, *batch)
        as_on_a_gpu()
    torch.testing.assert_close(*[model.state_dict() for model in models])
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert not [op for op, _ in watch.calls if waits & set(op.tags) or "coalesce" in op.name()]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("optimizer", [kk.optim.Adagrad, kk.optim.SparseAdam, kk.optim.SGD])
def test_a_sparse_step_makes_no_host_sync(optimizer):
    model, hrt = make("ERMLP", sparse=True).float().cuda(), triples(5, "cuda")
    arguments = model, optimizer(model.parameters()), hrt, kk.KnownTriples(hrt), hrt[:, ::2]
    sparse_step(*arguments)
    with no_waiting():
        sparse_step(*arguments)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_compiled_loss_runs_in_torchs_own_graphs():
    model = make("NTN").float().cuda()
    compiled = torch.compile(kk.losses.cross_entropy, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        hrt = triples(20, "cuda")
        results = [
            gradients([loss(model, hrt)], model.parameters()) for loss in (kk.losses.cross_entropy, compiled)
        ]
        torch.testing.assert_close(*results)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_conve_is_not_tf32_by_default():
    model, hrt = kk.models.ConvE(300, 7, embedding_dim=200).eval(), torch.randint(7, (512, 3))
    plain, exact = model.score_t(hrt[:, :2]), model.double().score_t(hrt[:, :2])
    assert_accurate(model.float().cuda().score_t(hrt[:, :2].cuda()), exact, plain)
