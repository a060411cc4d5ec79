"""Each op in plain PyTorch, with the op's own signature, and ``check``, which holds an op to it."""

import math

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from kge_kernels import ops
from kge_kernels.definitions.arguments import Sweep
from kge_kernels.ops import Form
from kge_kernels.ops.checks import COMPUTE_DTYPES
from kge_kernels.reference import forms
from tests.support.accuracy import assert_accurate

OPS = torch.ops.kge_kernels


def select(tables, ids):
    rows = [table if i is None else table[i] for table, i in zip(tables, ids, strict=True)]
    (size,) = torch.broadcast_shapes(*[row.shape[:1] for row in rows])
    return [row.expand(size, *row.shape[1:]) for row in rows]


def fold(operands, ids, program):
    return forms.fold(program, select(operands, ids))


def _score(queries, rows, weights, *form):
    """The form's fields may be followed by relation ids."""
    if len(form) > 5 and form[5] is not None:
        return forms.projecting(Form(*form[:5]), queries[:, None], rows, weights, form[5][:, None])
    return forms.score(Form(*form[:5]), queries[:, None], rows, weights)


def split(args, own):
    """The arguments of ``sweep``, and the ``own`` others of a reduction."""
    return [*args[:8], *args[8 + own :]], args[8 : 8 + own]


def joined(common, *own):
    return [*common[:8], *own, *common[8:]]


def paired(operands, candidates, weights, operand_ids, candidate_ids, program, *form):
    queries, table = fold(operands, operand_ids, program), torch.cat(candidates, 1)
    if candidate_ids is None:
        rows = table.unflatten(0, (len(queries), len(table) // len(queries) if len(queries) else 1))
    else:
        rows = table[candidate_ids if candidate_ids.ndim == 2 else candidate_ids[:, None]]
    return _score(queries, rows, weights, *form)


def relation_matmul(x, matrices, x_ids, relation_ids, slices, transpose):
    x, matrices = select([x, matrices], [x_ids, relation_ids])
    if transpose:
        x = x.unflatten(1, (slices, -1))
        return torch.einsum("bkde,bke->bd", matrices.unflatten(1, (slices, -1, x.shape[2])), x)
    return torch.einsum("bd,bkde->bke", x, matrices.unflatten(1, (slices, x.shape[1], -1))).flatten(1)


def relation_outer(x, y, x_ids, y_ids, relation_ids, relations, slices):
    x, y, one_hot = select([x, y, torch.eye(relations, dtype=x.dtype)], [x_ids, y_ids, relation_ids])
    outer = torch.einsum("bd,bke->bkde", x, y.unflatten(1, (slices, -1))).flatten(1)
    return outer.new_zeros(relations, outer.shape[1]).index_add(0, one_hot.nonzero()[:, 1], outer)


def sweep(queries, candidates, weights, *form):
    if form[0] == "given":
        return queries.clone()
    return _score(queries, torch.cat(candidates, 1)[None], weights, *form)


def membership(spans, members, shape):
    mask = torch.zeros(shape, dtype=torch.bool)
    for row, (start, end) in enumerate([] if spans is None else spans.tolist()):
        mask[row, members[start:end].cpu()] = True
    return mask


def sweep_loss(*args):
    common, (spans, members, link, on, off) = split(args, 5)
    scores = sweep(*common)
    labels = torch.full_like(scores, off).masked_fill(membership(spans, members, scores.shape), on)
    total = scores.logsumexp(1) if link == "softmax" else -functional.logsigmoid(-scores).sum(1)
    return total - (labels * scores).sum(1)


ORACLES = {f.__name__: f for f in (fold, paired, relation_matmul, relation_outer, sweep, sweep_loss)}


def tensors(args):
    """The distinct tensors among the arguments."""
    return list({id(x): x for x in tree_leaves(args) if isinstance(x, torch.Tensor)}.values())


def tables(args):
    """The distinct floating-point matrices, which are what the ops differentiate."""
    return [x for x in tensors(args) if x.is_floating_point() and x.ndim == 2]


def substitute(args, old, new):
    replacement = dict(zip(map(id, old), new, strict=True))
    return tree_map_only(torch.Tensor, lambda x: replacement.get(id(x), x), args)


def map_tensors(function, args):
    """A tensor that is passed twice stays one tensor."""
    return substitute(args, tensors(args), map(function, tensors(args)))


def trainable(args, frozen=()):
    """The arguments with fresh leaves for their tables, and those leaves."""
    old = [table for i, table in enumerate(tables(args)) if i not in frozen]
    leaves = [table.detach().requires_grad_() for table in old]
    return substitute(args, old, leaves), leaves


def widen(args, dtype=None):
    """The arguments on the CPU, in ``dtype`` or else in the dtype that the ops compute in."""
    return map_tensors(
        lambda x: x.to("cpu", dtype or COMPUTE_DTYPES[x.dtype]) if x.is_floating_point() else x.cpu(), args
    )


def first(results):
    return results[0] if isinstance(results, tuple) else results


def differentiate(function, args, frozen=()):
    """The result, then the gradient of each table for a fixed random gradient of the result."""
    args, leaves = trainable(args, frozen)
    result = first(function(*args))
    grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result)
    return result, *torch.autograd.grad(result, leaves, grad, materialize_grads=True)


def outcome(name, args):
    """All that an op computes from these arguments: its results, and its gradients if it has any."""
    op = getattr(OPS, name)
    if name in ("sweep_rank", "sweep_topk"):
        return op(*args)
    return (op(*args),) if name == "relation_outer" else differentiate(op, args)


def check(name, args, frozen=(), gradients=True):
    """Hold an op to its oracle in float64. Half tables are held to plain PyTorch in float32."""
    if name in ("sweep_rank", "sweep_topk"):
        return (_check_rank if name == "sweep_rank" else _check_topk)(args)
    return check_against(ORACLES[name], name, args, frozen, gradients)


def check_against(oracle, name, args, frozen=(), gradients=True):
    runs = [(getattr(OPS, name), args), (oracle, widen(args, torch.float64)), (oracle, widen(args))]
    if gradients and name != "relation_outer":
        ours, exact, plain = (differentiate(function, arguments, frozen) for function, arguments in runs)
    else:
        ours, exact, plain = ([first(function(*arguments))] for function, arguments in runs)
    assert (ours[0].dtype, ours[0].device) == (plain[0].dtype, tensors(args)[0].device)
    for i, results in enumerate(zip(ours, exact, plain, strict=True)):
        assert_accurate(*results, name=f"gradient {i - 1} of {name}" if i else name)
    return ours


def _check_rank(args):
    """Only scores that are within rounding of the target's may count otherwise than in float64."""
    common, (targets, spans, members, competitors) = split(widen(args), 4)
    exact, plain = sweep(*widen(common, torch.float64)), sweep(*common)
    counts, nan = OPS.sweep_rank(*args)
    assert (counts.dtype, counts.shape, nan.item()) == (torch.int64, (len(exact), 2), False)

    ids = torch.arange(exact.shape[1])
    competes = ~membership(spans, members, exact.shape) & (ids != targets[:, None]) & (ids < competitors)
    lead = exact - exact.gather(1, targets[:, None].long())
    noise = 8 * ((plain - exact).abs() + torch.finfo(plain.dtype).eps * exact.abs()).amax(1, keepdim=True)
    least, most = ((lead > noise) & competes).sum(1), ((lead >= -noise) & competes).sum(1)
    above, tied = counts.cpu().unbind(1)
    assert ((least <= above) & (tied >= 0) & (above + tied <= most)).all(), (least, above, tied, most)
    return counts, nan


def _check_topk(args):
    common, (spans, members, floor, k) = split(widen(args), 4)
    exact, plain = sweep(*widen(common, torch.float64)), sweep(*common)
    values, ids, nan = results = OPS.sweep_topk(*args)
    assert (values.dtype, ids.dtype, nan.item()) == (plain.dtype, torch.int64, False)
    values, ids = values.cpu(), ids.cpu()

    out = membership(spans, members, exact.shape) | (exact < (-math.inf if floor is None else floor))
    exact, plain = (
        functional.pad(s.masked_fill(out, -math.inf), (0, k), value=-math.inf) for s in (exact, plain)
    )
    best = exact.topk(k)
    assert_accurate(values, best.values, plain.gather(1, best.indices), name="top-k values")
    assert torch.equal(ids == -1, best.values == -math.inf)
    places = ids % exact.shape[1]
    assert_accurate(values, exact.gather(1, places), plain.gather(1, places), name="scores of the top-k ids")
    in_order = (values[:, :-1] > values[:, 1:]) | (values[:, :-1] == values[:, 1:]) & (
        ids[:, :-1] < ids[:, 1:]
    )
    assert (in_order | (ids[:, 1:] == -1)).all(), (values, ids)
    for row in ids.tolist():
        assert len(set(row) - {-1}) == k - row.count(-1), f"an id is repeated in {row}"
    return results


def loss_sum(*args):
    x, *labels = Sweep.of([*args, None][:14])
    return ops.sweep_loss_sum(x, *labels)


def check_loss_sum(args, frozen=()):
    def plain(*args):
        return sweep_loss(*args).sum()

    runs = (loss_sum, args), (plain, widen(args, torch.float64)), (plain, widen(args))
    for results in zip(*(differentiate(function, x, frozen) for function, x in runs), strict=True):
        assert_accurate(*results)
