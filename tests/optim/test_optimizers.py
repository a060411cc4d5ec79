"""The optimisers and constraints against torch's."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import kge_kernels as kk
from kge_kernels.models import constraints
from kge_kernels.ops.updates import constrain_rows, update_rows
from tests.support.accuracy import assert_accurate
from tests.support.model_cases import make, triples

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


class Rowwise(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay=0, rowwise=True):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            g = (p.grad.to_dense() + group["weight_decay"] * p).reshape(*p.shape[:1] or [1], -1)
            self.state[p]["sum"] = sums = self.state[p].get("sum", 0) + g.square().mean(1, keepdim=True)
            p -= group["lr"] * (g / (sums.sqrt() + 1e-10)).view(p.shape)


ADAGRAD = {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "eps": 0.01, "maximize": True}
#: Ours, torch's for sparse and for dense gradients, and the options.
CASES = {
    "adagrad": (kk.optim.Adagrad, torch.optim.Adagrad, torch.optim.Adagrad, ADAGRAD),
    "rowwise": (kk.optim.Adagrad, Rowwise, Rowwise, {"rowwise": True}),
    "adam": (
        kk.optim.SparseAdam,
        torch.optim.SparseAdam,
        torch.optim.Adam,
        {"eps": 0.01, "betas": (0.8, 0.9)},
    ),
    "sgd": (kk.optim.SGD, torch.optim.SGD, torch.optim.SGD, {"maximize": True}),
    "momentum": (kk.optim.SGD, torch.optim.SGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
}


def sparse(ids, values, shape):
    return torch.sparse_coo_tensor(torch.atleast_2d(ids), values, shape, check_invariants=False)


def sparse_grads(shape, count=11, steps=3):
    """With repeated ids, in eighths so that they are the same in every dtype."""
    ids = torch.randint(shape[0], (steps, count))
    ids[:, ::3] = ids[:, :1]
    return [sparse(some, torch.randint(-15, 16, (count, *shape[1:])) / 8, shape) for some in ids]


def run(cls, start, grads, **options):
    parameter = torch.nn.Parameter(start.clone())
    optimizer = cls([parameter], lr=0.1, **options)
    for grad in grads:
        parameter.grad = grad.to(start)
        optimizer.step()
    return parameter.detach(), optimizer


def assert_like_torch(case, start, grads, **more):
    ours, *theirs, options = CASES[case]
    reference, options = theirs[not grads[0].is_sparse], options | more
    actual, exact, plain = (
        run(cls, x, grads, **options)[0]
        for cls, x in ((ours, start), (reference, start.double()), (reference, start))
    )
    assert not torch.equal(actual, start)
    assert_accurate(actual, exact, plain)


@pytest.mark.parametrize("case", list(CASES)[:4])
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 131), (torch.float64, 5)], ids=str)
def test_sparse_steps(device, case, dtype, width):
    assert_like_torch(case, torch.randn(9, width, dtype=dtype).to(device), sparse_grads((9, width)))


@pytest.mark.parametrize("case", list(CASES)[:4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dense", [False, True])
def test_16_bit_weights_are_rounded_once_and_keep_wide_state(device, interpreted, case, dtype, dense):
    (ours, *_, options), start = CASES[case], torch.randn(9, 37).to(device, dtype)
    grads = [grad.to_dense() if dense else grad for grad in sparse_grads((9, 37), steps=1)]
    (actual, optimizer), (wide, other) = (run(ours, x, grads, **options) for x in (start, start.float()))
    # The interpreter cuts bfloat16 short, and torch's dense SGD rounds its rate.
    units = 1 if interpreted or (dense and case == "sgd") else 0.501
    assert_close(actual.float(), wide, rtol=units * torch.finfo(dtype).eps, atol=units // 1 * 1e-3 + 1e-6)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_close(optimizer.state_dict()["state"], other.state_dict()["state"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_rounds_as_in_torch(cpp_device, dtype):
    table = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 32)
    for rate in (0.0, -0.5, -(2.0**-8), -(2.0**-11), 0.375):
        actual, wide = table.clone(), table.float()
        update_rows(actual, [], None, table, "sgd", rate)
        update_rows(wide, [], None, table.float(), "sgd", rate)
        assert_close(actual, wide.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("shape", [(), (5,), (4, 3, 7)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_dense_steps(fast_device, case, shape, dtype):
    more = {} if case == "adam" else {"weight_decay": 0.1}
    assert_like_torch(
        case, torch.randn(shape, dtype=dtype).to(fast_device), list(torch.randn(3, *shape)), **more
    )


def test_dense_rowwise_steps_with_decay(device):
    assert_like_torch(
        "rowwise", torch.randn(5, 131).to(device), list(torch.randn(2, 5, 131)), weight_decay=0.1
    )


@pytest.mark.parametrize("case", CASES)
def test_other_layouts(case):
    for start in (torch.randn(5, 9).T, torch.randn(4, 3, 9).permute(2, 0, 1), torch.randn(9)):
        grads = sparse_grads(start.shape)
        assert_like_torch(case, start, grads)
        assert_like_torch(case, start, [grad.coalesce() for grad in grads])
        assert_like_torch(case, start, [grad.to_dense() for grad in grads])
        if case != "rowwise":
            assert_like_torch(case, start, [grad.to_dense().to_sparse() for grad in grads])
    empty = sparse(torch.arange(0), torch.ones(0, 2), (9, 2))
    assert_like_torch(case, torch.randn(9, 2), [empty, *sparse_grads((9, 2))])


@pytest.mark.parametrize("case", ["adagrad", "adam", "momentum"])
def test_complex_parameters_take_dense_steps(case):
    (ours, _, theirs, options), (start, *grads) = CASES[case], torch.randn(3, 5, dtype=torch.complex64)
    assert_close(*[run(cls, start, grads, **options)[0] for cls in (ours, theirs)])


@pytest.mark.parametrize("case", ["adagrad", "rowwise"])
def test_many_rows_on_several_threads(two_threads, case):
    start, grads = torch.randn(70001, 8), sparse_grads((70001, 8), 9000, steps=2)
    assert_like_torch(case, start, grads)
    ours, *_, options = CASES[case]
    threaded = run(ours, start, grads, **options)[0]
    torch.set_num_threads(1)
    assert torch.equal(threaded, run(ours, start, grads, **options)[0])


@pytest.mark.parametrize("case", ["adagrad", "adam", "sgd", "momentum"])
def test_state_dicts_go_both_ways(case):
    (ours, theirs, _, options), start, grads = CASES[case], torch.randn(9, 4), sparse_grads((9, 4), steps=4)
    expected = run(theirs, start, grads, **options)[0]
    for first, second in ((ours, theirs), (theirs, ours), (ours, ours)):
        half, old = run(first, start, grads[:2], **options)
        new = second([parameter := torch.nn.Parameter(half)])
        new.load_state_dict(pickle.loads(pickle.dumps(old)).state_dict())
        for parameter.grad in grads[2:]:
            new.step()
        assert_close(parameter.detach(), expected)


def test_torch_loads_a_state_dict_from_before_the_first_step():
    parameter, grad = torch.nn.Parameter(torch.ones(3)), torch.ones(3)
    theirs, parameter.grad = torch.optim.Adagrad([parameter]), grad
    theirs.load_state_dict(kk.optim.Adagrad([parameter], lr=0.25).state_dict())
    theirs.step()
    assert_close(parameter.detach(), grad * 0.75)


@pytest.mark.parametrize("case", ["adagrad", "sgd"])
def test_a_whole_model_with_a_scheduler_a_scaler_and_a_closure(case):
    models = [make("ERMLP", sparse=True).float()]
    models.append(copy.deepcopy(models[0]))
    hrt, negatives = triples(), torch.arange(5)
    for cls, model in zip(CASES[case], models, strict=False):
        optimizer, scaler = cls(model.parameters(), lr=0.1, **CASES[case][3]), torch.amp.GradScaler("cpu")
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        loss = partial(kk.losses.negative_sampling, model, hrt, negatives)
        for factor in (1, math.inf, 1):
            scaler.scale(factor * loss()).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
        assert optimizer.step(lambda: loss().backward() or 7) == 7  # noqa: B023
    assert_close(*[model.state_dict() for model in models])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dense", [False, True])
def test_backward_notices_a_step(case, dense):
    parameter, (grad,) = torch.nn.Parameter(torch.ones(9, 2)), sparse_grads((9, 2), steps=1)
    loss, parameter.grad = parameter.square().sum(), grad.to_dense() if dense else grad
    CASES[case][0]([parameter], **CASES[case][3]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("options", "grad", "error", "message"),
    [
        (
            {"weight_decay": 0.1},
            sparse(torch.tensor([1]), torch.ones(1, 2), (3, 2)),
            ValueError,
            "weight_decay must be 0",
        ),
        (
            {},
            sparse(torch.tensor([3]), torch.ones(1, 2), (3, 2)),
            IndexError,
            "holds the row id 3, outside 0 to 2",
        ),
        ({"rowwise": True}, torch.ones(3, 2).to_sparse(), ValueError, "rowwise takes whole rows"),
        ({}, torch.ones(3, 2, dtype=torch.complex64).to_sparse(1), TypeError, "must be real"),
        ({"differentiable": True}, torch.ones(3, 2), ValueError, "differentiable must be False"),
    ],
)
def test_a_refused_step_changes_nothing(options, grad, error, message):
    good, bad = (torch.nn.Parameter(torch.ones(3, 2, dtype=grad.dtype)) for _ in range(2))
    good.grad, bad.grad = torch.ones_like(good), grad
    optimizer = kk.optim.Adagrad([{"params": good}, {"params": bad, **options}])
    with pytest.raises(error, match=message):
        optimizer.step()
    assert (good == 1).all() and (bad == 1).all() and not optimizer.state


def test_other_state_and_settings_are_refused():
    parameter, optimizer = run(kk.optim.Adagrad, torch.ones(9, 2), sparse_grads((9, 2)))
    optimizer.param_groups[0]["rowwise"] = True
    with pytest.raises(ValueError, match=r"the state 'sum' .* must be torch.float32 of shape \(9,\)"):
        optimizer.step()
    with pytest.raises(ValueError, match="Invalid learning rate"):
        kk.optim.SparseAdam([parameter], lr=-1)
    parameter.grad = torch.ones_like(parameter)
    with pytest.raises(ValueError, match="SparseAdam has no weight_decay"):
        kk.optim.SparseAdam([{"params": parameter, "weight_decay": 0.1}]).step()


def _clamped(x, p, limit):
    return x / (x.norm(p, dim=1, keepdim=True) / limit).clamp(min=1)


CONSTRAINTS = {
    "unit_norm": (constraints.unit_norm_, functional.normalize),
    "unit_modulus": (constraints.unit_modulus_, lambda x: functional.normalize(x.view(-1, 2)).view(x.shape)),
    "clamp": (partial(constraints.clamp_, low=-0.1, high=0.3), lambda x: x.clamp(-0.1, 0.3)),
    "own": (lambda x: x.mul_(2), lambda x: 2 * x),
    **{
        f"clamp_norm {p}": (
            partial(constraints.clamp_norm_, p=p, limit=0.7),
            partial(_clamped, p=p, limit=0.7),
        )
        for p in (1, 2, 2.5, math.inf)
    },
}


@pytest.mark.parametrize("name", CONSTRAINTS)
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 134), (torch.float64, 6), (torch.float16, 22)], ids=str
)
def test_constraints_move_each_named_row_once(device, name, dtype, width):
    (constraint, formula), ids = CONSTRAINTS[name], torch.tensor([5, 0, 5, 1, 2, 5, 5, 3, 0])
    start = (torch.randn(7, width) * torch.tensor([0, 1e-3, 1, 1, 1, 9, 1])[:, None]).to(dtype)
    start[3, 2] = math.nan
    for named in (ids, torch.arange(7)):
        table = torch.nn.Parameter(start.clone().to(device))
        table.grad = sparse(ids, start[ids], start.shape).to(device) if named is ids else None
        constraints.constrain_updated(table, constraint)
        exact, plain = (x.index_put((named,), formula(x[named])) for x in (start.double(), start.float()))
        assert table._version > 0 and torch.equal(table[4].cpu(), start[4]) == (named is ids)
        assert_accurate(table, exact, plain)


def test_opcheck():
    table, ids = torch.randn(5, 4), torch.tensor([1, 1, 0])
    torch.library.opcheck(constrain_rows, (table, ids, "unit_norm"))
    torch.library.opcheck(update_rows, (table, [torch.ones(5, 4)], ids, table[:3].clone(), "adagrad", 0.1))
    with pytest.raises(IndexError, match="ids holds 5"):
        constrain_rows(table, ids + 4, "unit_norm")
