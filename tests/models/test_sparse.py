"""Gradients of a few rows of a table: sparse, or dense and made from those rows."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import kge_kernels as kk
from tests.support.model_cases import ENTITIES, NAMES, all_scores, gradients, make, triples


def sampled_loss(model, hrt, candidates):
    scores = [model(hrt), model.score_t(hrt[:, :2], candidates), model.score_h(hrt[:, 1:], candidates[0])]
    return sum(x.sin().sum() for x in scores) + model.penalty(hrt)


def dense_and_sparse(name, **options):
    dense = make(name, **options)
    sparse = type(dense)(**dense.config | {"sparse": True}).double().eval()
    sparse.load_state_dict(dense.state_dict())
    return dense, sparse


@pytest.mark.parametrize("name", NAMES)
def test_sparse_gradients_equal_dense_ones(name, fast_device):
    dense, sparse = (model.to(fast_device) for model in dense_and_sparse(name, inverse_relations=name < "N"))
    hrt = triples(device=fast_device)
    for model in (dense, sparse):
        sampled_loss(model, hrt % 3, hrt % 5).backward()
    for table in sparse.tables:
        grad = getattr(sparse, table).weight.grad
        assert grad.is_sparse
        assert grad.coalesce().indices().max() < 6
        assert_close(grad.to_dense(), getattr(dense, table).weight.grad)
    actual, expected = all_scores(sparse, hrt), all_scores(dense, hrt)
    assert_close(actual, expected)
    assert_close(gradients(actual, sparse.parameters()), gradients(expected, dense.parameters()))


@pytest.mark.parametrize("name", ["DistMult", "TransH", "KG2E"])
@pytest.mark.parametrize(
    ("sparse_optimizer", "dense_optimizer"),
    [(torch.optim.SGD,) * 2, (torch.optim.Adagrad,) * 2, (torch.optim.SparseAdam, torch.optim.Adam)],
)
def test_sparse_steps_equal_dense_steps(name, sparse_optimizer, dense_optimizer):
    # Every step uses the same rows, so that Adam's momentum moves no others.
    (dense, sparse), hrt = dense_and_sparse(name), triples() % 3
    before = dense.entity_vectors()
    for model, cls in ((dense, dense_optimizer), (sparse, sparse_optimizer)):
        optimizer = cls(model.parameters(), lr=0.05, **({} if cls is torch.optim.SGD else {"eps": 1e-12}))
        for _ in range(3):
            optimizer.zero_grad()
            sampled_loss(model, hrt, hrt + 2).backward()
            optimizer.step()
            model.post_parameter_update()
    assert not torch.allclose(sparse.entity_vectors(), before)
    assert_close(sparse.state_dict(), dense.state_dict())


@pytest.mark.parametrize("name", ["DistMult", "NTN", "ConvE", "PairRE", "TransD"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_huge_table_gets_the_same_gradient_through_its_few_rows(name, dtype, monkeypatch):
    model, hrt = make(name, 5000).to(dtype), triples()

    def outcome():
        loss = sampled_loss(model, hrt % 3, hrt)
        return [loss.detach(), *gradients([loss], model.parameters())]

    expected = outcome()
    monkeypatch.setattr(kk.models.tables, "HUGE_TABLE", 0)
    assert len(model.entity_rows(hrt[:, 0] % 3)[0][0].table) <= 3
    for actual, wanted in zip(outcome(), expected, strict=True):
        # Autograd adds the calls' gradients in the table's dtype, and now in another order.
        assert (actual - wanted).norm() <= 4 * torch.finfo(wanted.dtype).eps * wanted.norm()
    with pytest.raises(IndexError, match="hrt holds the entity id 5000"):
        model(torch.tensor([[5000, 0, 1]]))


@pytest.mark.parametrize("name", ["DistMult", "RotatE", "SimplE", "TransH"])
@pytest.mark.parametrize("dim", [7, 50, 133])
def test_candidates_that_are_sorted_in_several_chunks(name, dim, cpp_device):
    model = kk.models.get_model_cls(name)(31, 3, embedding_dim=dim)
    hr, tails = torch.randint(3, (601, 2)), torch.randint(30, (601, 131))
    exact = copy.deepcopy(model).double()
    scores, expected = model.score_t(hr, tails), exact.score_t(hr).gather(1, tails)
    outcomes = [[x, *gradients([x], m.parameters())] for x, m in ((scores, model), (expected, exact))]
    for actual, wanted in zip(*outcomes, strict=True):
        assert (actual - wanted).norm() <= 1e-4 * wanted.norm()


def test_sparse_constraints_reach_the_rows_that_the_step_may_have_moved():
    model, hrt = make("TransE", sparse=True), torch.tensor([[1, 0, 4], [4, 0, 9]])
    weight = model.entity_embeddings.weight

    def constrained_rows():
        weight.data.fill_(2)
        model.post_parameter_update()
        return (weight[:, 0] != 2).nonzero().flatten().tolist()

    model(hrt).sum().backward()
    assert constrained_rows() == [1, 4, 9]
    for set_to_none in (False, True):
        model.zero_grad(set_to_none)
        assert constrained_rows() == list(range(ENTITIES))
    model.score_t(hrt[:, :2]).sum().backward()
    assert not weight.grad.is_sparse
    assert constrained_rows() == list(range(ENTITIES))


@pytest.mark.parametrize("name", NAMES)
def test_a_sparse_step_makes_nothing_as_long_as_a_table(name):
    rows, lengths = 1009, set()

    class Lengths(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not result.is_sparse and "index_copy_" not in str(func):
                lengths.update(result.shape)
            return result

    model, hrt = make(name, rows, rows, sparse=True).train(), triples()
    with Lengths():
        sampled_loss(model, hrt, hrt).backward()
        model.post_parameter_update()
    assert len(hrt) in lengths
    assert rows not in lengths


@pytest.mark.parametrize("fullgraph", [False, True])
def test_sparse_models_refuse_to_compile(fullgraph):
    torch.compiler.reset()
    compiled = torch.compile(make("DistMult", sparse=True), fullgraph=fullgraph, backend="aot_eager")
    for _ in range(2):
        with pytest.raises(RuntimeError, match="sparse=True is for eager code"):
            compiled(triples())
