"""The message-passing ops and the bundles that they take, against one product for each edge in float64."""

import functools

import pytest
import torch

from kge_kernels import ops
from kge_kernels.nn import graph as bundling
from kge_kernels.nn.graph import EDGE_WEIGHTINGS, BundledGraph
from kge_kernels.ops.checks import COMPUTE_DTYPES
from kge_kernels.reference import encoders
from tests.conftest import TRITON
from tests.support.accuracy import assert_accurate
from tests.support.graphs import awkward_triples

NODES, RELATIONS = 11, 4


def edges_of(graph, weights):
    """The triples that a graph's bundles stand for, and their weights."""
    starts, nodes, rows = graph.starts.tolist(), graph.nodes.tolist(), []
    for b, relation in enumerate(graph.relations.tolist()):
        heads, tails = (range(*starts[2 * b + side : 2 * b + side + 2]) for side in (0, 1))
        rows += [(nodes[i], relation, nodes[j], i, j) for i in heads for j in tails]
    table = torch.tensor(rows, dtype=torch.int64).view(-1, 5)
    return table[:, :3], weights[table[:, 3]] * weights[table[:, 4]]


def arguments(device, d=6, k=6, bases=2, dtype=torch.float32, edges=40, nodes=NODES, relations=RELATIONS):
    graph = BundledGraph(awkward_triples(edges, nodes, relations), nodes, relations)
    weights = torch.randn(len(graph.nodes), dtype=COMPUTE_DTYPES[dtype])
    weights[torch.rand(len(weights)) < 0.2] = 0
    tables = [
        torch.randn(nodes, d),
        torch.randn(2 * (bases or relations), d * k),
        torch.randn(2 * relations, bases) if bases else None,
    ]
    tables = [None if table is None else table.to(device, dtype).requires_grad_() for table in tables]
    parts = [part.to(device) for part in (graph.relations, graph.starts, graph.nodes, weights)]
    return [*tables, *parts, relations], edges_of(graph, weights)


def outcome(function, tables):
    result = function(*tables)
    grad = torch.arange(result.numel(), dtype=torch.float64).cos().float().view(result.shape).to(result)
    leaves = [table for table in tables if table is not None and table.requires_grad]
    return [result, *torch.autograd.grad(result, leaves, grad, materialize_grads=True)]


def ours(args):
    return outcome(lambda *tables: ops.propagate(*tables, *args[3:]), args[:3])


def messages(edges, x, matrices, coefficients):
    coefficients = None if coefficients is None else coefficients.unflatten(0, (2, -1))
    blocks = matrices.unflatten(1, (x.shape[1], -1)).unflatten(0, (2, -1))
    return encoders.messages(x, encoders.relation_matrices(blocks, coefficients), edges[0], edges[1].to(x))


def compare(actual, formula, tables, dtype):
    def reference(dtype):
        copies = [
            t if t is None else t.detach().to("cpu", dtype).requires_grad_(t.requires_grad) for t in tables
        ]
        return outcome(formula, copies)

    assert actual[0].dtype == dtype
    for i, results in enumerate(zip(actual, reference(torch.float64), reference(dtype), strict=True)):
        assert_accurate(*results, f"result {i}")


def check(args, edges):
    compare(ours(args), functools.partial(messages, edges), args[:3], args[6].dtype)


@pytest.mark.parametrize(
    ("d", "k", "bases", "dtype"),
    [
        (1, 1, 0, torch.float32),
        (19, 19, 3, torch.float32),
        (7, 7, 0, torch.float64),
        (9, 9, 5, torch.bfloat16),
        (19, 1, 0, torch.float32),
        (10, 5, 0, torch.float16),
        (11, 4, 0, torch.float64),
        (11, 3, 2, torch.float32),
    ],
)
def test_values_and_gradients(device, d, k, bases, dtype):
    check(*arguments(device, d, k, bases, dtype))


@pytest.mark.large
@pytest.mark.parametrize(
    ("d", "k", "bases"),
    [(70, 70, 17), (67, 23, 0), (70, 1, 0), (70, 2, 0), (290, 7, 0), (45, 8, 2), (45, 9, 0)],
)
def test_wide_rows(device, d, k, bases):
    check(*arguments(device, d, k, bases, edges=150, nodes=120))


@pytest.mark.large
@pytest.mark.parametrize("bases", [0, 3])
def test_more_relations_than_the_cache_holds(fast_device, two_threads, bases):
    check(*arguments(fast_device, 150, 150, bases, edges=100, relations=50))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(("k", "bases"), [(16, 2), (4, 0), (1, 0)])
def test_threads_share_long_relations_repeatably(fast_device, two_threads, threads, k, bases):
    torch.set_num_threads(threads)
    args, edges = arguments(fast_device, 16, k, bases, edges=20000, nodes=9000, relations=3)
    check(args, edges)
    if fast_device.type == "cpu":
        torch.testing.assert_close(ours(args), ours(args), rtol=0, atol=0)


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("trained", range(3))
def test_threads_with_frozen_and_narrow_tables(cpp_device, two_threads, threads, trained):
    torch.set_num_threads(threads)
    args, edges = arguments(cpp_device, 24, 24, 2, torch.bfloat16, edges=3000, nodes=300)
    for i in range(3):
        args[i].requires_grad_(i == trained)
    check(args, edges)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("k", [2, 4])
@pytest.mark.parametrize("device", TRITON, indirect=True)
def test_triton_works_in_chunks(device, monkeypatch, deterministic, k):
    monkeypatch.setattr("kge_kernels.gpu.launch.CHUNK_ELEMENTS", 4 * 5)
    args, edges = arguments(device, 4, k, edges=24)
    assert len(args[3]) > 5
    torch.use_deterministic_algorithms(deterministic)
    try:
        actual = ours(args)
    finally:
        torch.use_deterministic_algorithms(False)
    check(args, edges)
    torch.testing.assert_close(actual, ours(args))


@pytest.mark.parametrize("wanted", range(3))
def test_each_gradient_alone(device, wanted):
    args, edges = arguments(device, edges=12)
    for i in range(3):
        args[i].requires_grad_(i == wanted)
    check(args, edges)


def check_convolution(args, edges, bias=True, dropout=True, trained=range(5)):
    x, dtype, (nodes, d) = args[0], args[6].dtype, args[0].shape
    loop = [torch.randn(1, d * d).to(x), torch.randn(1, d).to(x) if bias else None]
    tables = [t if t is None else t.requires_grad_(i in trained) for i, t in enumerate(args[:3] + loop)]
    scales = torch.randn(nodes, d).to(x.device, dtype) if dropout else None

    def formula(x, matrices, coefficients, weight, bias):
        own = x @ weight.view(d, d).T + (0 if bias is None else bias)
        return messages(edges, x, matrices, coefficients) + own * (1 if scales is None else scales.to(x))

    def fused(*tables):
        return ops.convolve_graph(*tables, *args[3:], scales)

    compare(outcome(fused, tables), formula, tables, dtype)
    if x.is_cpu:
        torch.testing.assert_close(outcome(fused, tables), outcome(fused, tables), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("d", "k", "bases", "dtype", "bias", "dropout"),
    [
        (1, 1, 0, torch.float32, True, True),
        (37, 37, 3, torch.float32, True, False),
        (33, 5, 0, torch.bfloat16, False, True),
        (23, 10, 0, torch.float64, False, False),
    ],
)
def test_convolution_adds_the_self_loops(device, d, k, bases, dtype, bias, dropout):
    check_convolution(*arguments(device, d, k, bases, dtype, nodes=200), bias, dropout)


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("trained", [range(5), [0], [1], [3], [4]], ids=str)
@pytest.mark.parametrize(("d", "k", "bases"), [(24, 24, 2), (70, 3, 0)])
def test_convolution_on_threads(two_threads, threads, trained, d, k, bases):
    torch.set_num_threads(threads)
    check_convolution(*arguments("cpu", d, k, bases, edges=4000, nodes=1000), trained=trained)


def test_convolution_passes_gradcheck_and_opcheck():
    args, _ = arguments("cpu", 3, 3, 2, torch.float64, edges=12)
    loop = [torch.randn(1, width, dtype=torch.float64, requires_grad=True) for width in (9, 3)]
    args = (*args[:3], *loop, *args[3:], torch.rand_like(args[0]))
    assert torch.autograd.gradcheck(ops.convolve_graph, args)
    torch.library.opcheck(ops.convolve_graph, args)


@pytest.mark.parametrize(
    ("loop", "bias", "scales", "message"),
    [
        ((6, 6), (1, 6), (NODES, 6), r"loop must have shape \(1, 36\), got \(6, 6\)"),
        ((1, 36), (1, 5), (NODES, 6), r"bias must have shape \(1, 6\), got \(1, 5\)"),
        ((1, 36), (1, 6), (NODES, 1), r"scales must be torch.float32 of shape \(11, 6\)"),
    ],
)
def test_bad_self_loops(loop, bias, scales, message):
    args, _ = arguments("cpu")
    with pytest.raises(ValueError, match=message):
        ops.convolve_graph(*args[:3], torch.ones(loop), torch.ones(bias), *args[3:], torch.ones(scales))


def test_one_tensor_as_nodes_and_as_matrices(fast_device):
    args, edges = arguments(fast_device, 5, 1, 0, nodes=2 * RELATIONS)
    actual = outcome(lambda x: ops.propagate(x, x, *args[2:]), args[:1])
    compare(actual, lambda x: messages(edges, x, x, None), args[:1], torch.float32)


@pytest.mark.parametrize("k", range(1, 18))
def test_every_small_block_size(cpp_device, k):
    check(*arguments(cpp_device, 53, k, 0))


@pytest.mark.parametrize("bases", [0, 2])
def test_no_edges(device, bases):
    check(*arguments(device, k=3, bases=bases, edges=0))


def test_strided_tables_and_int32_ids(device):
    args, edges = arguments(device, k=3, bases=0, edges=12)
    args[0] = torch.randn(NODES, 9, device=device)[:, 2:8].requires_grad_()
    args[1] = args[1].detach().T.contiguous().T.requires_grad_()
    args[3:7] = [x.repeat_interleave(2)[::2] for x in (args[3].int(), args[4].int(), args[5].int(), args[6])]
    check(args, edges)


@pytest.mark.parametrize("k", [1, 2, 6])
def test_a_nan_reaches_only_its_block_of_its_neighbours(device, k):
    graph = BundledGraph(torch.tensor([[0, 0, 1], [0, 0, 2], [3, 0, 4]]), 5, 1).to(device)
    weights = (graph.nodes != 2).float()
    x = torch.ones(5, 6, device=device)
    x[0, 0] = torch.nan
    matrices = torch.ones(2, 6 * k, device=device)
    result = ops.propagate(x, matrices, None, graph.relations, graph.starts, graph.nodes, weights, 1)
    assert result.isnan().nonzero().tolist() == [[1, j] for j in range(k)]


@pytest.mark.parametrize(("k", "bases"), [(3, 2), (2, 0)])
def test_gradcheck_and_opcheck(fast_device, k, bases):
    args, _ = arguments(fast_device, 3, k, bases, torch.float64, edges=12)
    assert torch.autograd.gradcheck(ops.propagate, args, nondet_tol=0 if args[0].is_cpu else 1e-12)
    torch.library.opcheck(ops.propagate, tuple(args))


@pytest.mark.parametrize(
    ("position", "change", "error", "message"),
    [
        (0, lambda x: x.double(), TypeError, "matrices has dtype torch.float32"),
        (1, lambda x: x[:, :-1], ValueError, r"matrices must have shape \(4, 6 k\).*\(4, 35\)"),
        (1, lambda x: x[:3], ValueError, r"matrices must have shape \(4, 6 k\)"),
        (2, lambda x: x[:5], ValueError, "coefficients must have 8 rows, got 5"),
        (3, lambda x: x.float(), TypeError, "relations must be int64 or int32"),
        (3, lambda x: x + 2, IndexError, "relations holds 4"),
        (3, lambda x: x.flip(0), ValueError, "relations must be sorted"),
        (4, lambda x: x[1:], ValueError, "starts must have"),
        (4, lambda x: x + 1, IndexError, "starts holds"),
        (4, lambda x: x.flip(0), ValueError, "starts must be sorted"),
        (5, lambda x: x - 1, IndexError, "nodes holds -1"),
        (6, lambda x: x.double(), ValueError, "weights must be torch.float32"),
        (6, lambda x: x.requires_grad_(), ValueError, "weights have no gradient"),
        (7, lambda x: 0, ValueError, "num_relations must be positive"),
    ],
)
def test_bad_arguments(position, change, error, message):
    args, _ = arguments("cpu")
    args[position] = change(args[position])
    with pytest.raises(error, match=message):
        ops.propagate(*args)


@pytest.mark.parametrize(("position", "name"), [(3, "relations"), (4, "starts"), (5, "nodes")])
def test_every_back_end_checks_the_ids(device, position, name):
    if device.type == "cuda":
        pytest.skip("a failed assertion ends the process's use of the GPU")
    args, _ = arguments(device)
    args[position] = args[position] + 1000
    with pytest.raises((IndexError, RuntimeError), match=name):
        ops.propagate(*args)


@pytest.mark.parametrize("dropout", [0.0, 0.4])
@pytest.mark.parametrize("weighting", EDGE_WEIGHTINGS)
def test_bundles_hold_each_edge_once_with_the_degrees_of_those_kept(monkeypatch, weighting, dropout):
    monkeypatch.setattr(bundling, "BUNDLE_EDGES", 7)
    given = awkward_triples(2000, 300, 5)
    graph = BundledGraph(given, 300, 5)
    triples, weights = edges_of(graph, graph.weights(weighting, dropout, torch.float64))
    assert sorted(triples.tolist()) == sorted(given.tolist())
    assert graph.starts.diff().max() == 7
    kept = weights != 0
    assert kept.double().mean().item() == pytest.approx(1 - dropout, abs=0.1 * dropout)
    torch.testing.assert_close(weights[kept], encoders.edge_weights(triples[kept], weighting, torch.float64))


def test_each_star_is_one_bundle_whichever_way_it_points():
    leaves = torch.arange(2, 30)
    outwards = torch.stack([0 * leaves, 0 * leaves, leaves], 1)
    inwards = torch.stack([leaves, 0 * leaves, 1 + 0 * leaves], 1)
    assert len(BundledGraph(torch.cat([outwards, inwards]), 30, 1).relations) == 2
