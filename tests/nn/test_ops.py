"""The named op of each interaction. It takes tables and ids, as models do."""

import pytest
import torch

from kge_kernels import nn as kk_nn
from kge_kernels import ops
from kge_kernels.ops import chunks
from tests.support.interaction_cases import BY_NAME, CASES, LAYOUTS, MAIN, Case, each, tables
from tests.support.op_cases import L2

WITH_OP = [case for case in CASES if case.scalars is not None]
ENTITIES, RELATIONS = 11, 3


def draw(case, interaction, shapes, dtype=torch.float64, device="cpu"):
    """Tables, of which heads and tails share those that both use, and ids."""
    h, r, t = case.draw(interaction, [(ENTITIES,), (RELATIONS,), (ENTITIES,)], dtype, device)
    as_tail = dict(zip(interaction.tail_indices, t, strict=True))
    counts = (ENTITIES, RELATIONS, ENTITIES)
    ids = [torch.randint(n, shape, device=device) for n, shape in zip(counts, shapes, strict=True)]
    return [[as_tail.get(i, x) for i, x in zip(interaction.head_indices, h, strict=True)], r, t], ids


def call(case, interaction, sides, ids):
    arguments = tables(interaction, sides)
    # Models pass one tensor for heads and tails, which then get one gradient.
    leaves = [x for side in sides for x in side]
    flat = dict(zip(map(id, leaves), arguments, strict=False))
    arguments[: len(leaves)] = [flat[id(x)] for x in leaves]
    return case.op(*arguments, *ids, **case.scalars)


def check(case, shapes, dtype=torch.float64, device="cpu"):
    interaction = case.make(dtype, device)
    sides, ids = draw(case, interaction, shapes, dtype, device)
    scores = call(case, interaction, sides, ids)
    assert scores.dtype == torch.promote_types(dtype, torch.float32)

    own = [x for x in sides[0] if not any(x is y for y in sides[2])]
    places = [[id(y) for y in own + sides[2]].index(id(x)) for x in sides[0]]

    def gathered(own, r, t, *state):
        def pick(x, ids):
            return x[ids.cpu()] if torch.is_tensor(x) else [part[ids.cpu()] for part in x]

        entities = [x for side in (own, t) for x in ([side] if torch.is_tensor(side) else side)]
        h = [entities[i] for i in places] if len(places) > 1 else entities[places[0]]
        return case.reference(*map(pick, (h, r, t), ids), *state).expand(scores.shape)

    Case(case.name, case.cls, gathered).check(interaction, [own, *sides[1:]], scores)


@each(WITH_OP)
def test_values_and_gradients(case, fast_device):
    for shapes in LAYOUTS.values():
        check(case, shapes, device=fast_device)


@each(MAIN)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_tables_give_float32(case, dtype, fast_device):
    for layout in ("triples", "tails", "heads"):
        check(case, LAYOUTS[layout], dtype, fast_device)


@each(
    ["ermlpe", "conve", "conve-channels", "conve-plain", "hole", "proje", "proje-sigmoid", "tucker", "ermlp"]
)
@pytest.mark.parametrize("chunk", [chunks.CHUNK_ELEMENTS, 5000])
def test_ids_that_repeat_often(case, chunk, monkeypatch):
    """The work on each entity and relation is then done once."""
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", chunk)
    check(case, [(1100,)] * 3)
    check(case, [(1, 7), (50, 1), (50, 1)])
    check(case, [(50, 3), (50, 1), (50, 1)])


@each(["se", "transr", "ermlpe", "conve"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_groups_of_relations(case, dtype, fast_device, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 3000)
    for shapes in ([(1, 19), (9, 1), (9, 1)], [(50, 4), (50, 1), (50, 1)]):
        check(case, shapes, dtype, fast_device)


@each(MAIN)
def test_gradcheck(case):
    interaction = case.make()
    for layout in ("triples", "tails", "heads"):
        sides, ids = draw(case, interaction, LAYOUTS[layout])
        # gradcheck perturbs its inputs in place, so the call need not take them as arguments.
        inputs = (*sides[1], *sides[2], *interaction.parameters())
        assert torch.autograd.gradcheck(
            lambda *_, given=(sides, ids): call(case, interaction, *given), inputs, fast_mode=True
        )


@each(MAIN)
def test_opcheck(case):
    interaction = case.make(torch.float32)
    sides, ids = draw(case, interaction, LAYOUTS["heads"], torch.float32)
    leaves = [x.detach().requires_grad_() if torch.is_tensor(x) else x for x in tables(interaction, sides)]
    # The tests of torch.compile trace each interaction's gradient.
    utilities = ("test_schema", "test_autograd_registration", "test_faketensor")
    utilities += ("test_aot_dispatch_dynamic",) * (case.name in ("transr", "conve"))
    torch.library.opcheck(case.op, (*leaves, *ids), case.scalars, test_utils=utilities)


@kk_nn.projection
def shifted_product(entities, matrices, weights, setting):
    return kk_nn.relation_matmul(entities[0], matrices) + kk_nn.vector(float(setting) * weights[0])


def grouped(relation_ids=(2, 0, 2, 2, 0), name="shifted_product", tables=1, requires_grad=True):
    queries, table, matrices, shift = map(torch.randn, [(5, 4), (7, 4), (3, 16), (4,)])
    relations = kk_nn.Rows(matrices, torch.tensor(relation_ids))
    query = kk_nn.Grouped(L2, kk_nn.Rows(queries), kk_nn.Projection(name, 4, "0.5"), relations, [shift])
    for x in (queries, table, query.weights):
        x.requires_grad_(requires_grad)
    return query, [table] * tables


@pytest.mark.parametrize("chunk", [chunks.CHUNK_ELEMENTS, 10])
def test_opcheck_of_a_user_s_projection(chunk, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", chunk)
    query, tables = grouped()
    x, own = query.arguments(tables), torch.randint(7, (5, 3))
    torch.library.opcheck(ops.sweep, x.flat())
    torch.library.opcheck(
        ops.paired, ([x.queries], tables, x.weights, [None], own, "row", *x.form, x.relation_ids)
    )
    query, tables = grouped(requires_grad=False)
    backward = torch.ops.kge_kernels.sweep_backward.default
    torch.library.opcheck(backward, (torch.randn(5, 7), *query.arguments(tables).flat([0, -1, 1])))


@pytest.mark.parametrize("chunk", [chunks.CHUNK_ELEMENTS, 10])
@pytest.mark.parametrize(
    ("changes", "own", "error", "message"),
    [
        ({"tables": 0}, None, ValueError, "candidates must be tables"),
        ({"relation_ids": [0, 1]}, None, ValueError, "each of 5 queries, got 2"),
        ({"relation_ids": [0, 1, 3, 0, 0]}, None, IndexError, "3"),
        ({}, torch.zeros(2, 3, dtype=torch.int64), ValueError, "candidate_ids must have 5 rows"),
        ({}, torch.full((5, 2), 7), IndexError, "7"),
        ({"name": "sideways"}, None, ValueError, "projection must be one of .* got 'sideways'"),
    ],
)
def test_bad_arguments_of_a_user_s_projection(changes, own, error, message, chunk, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", chunk)
    query, tables = grouped(**changes)
    with pytest.raises(error, match=message):
        query.sweep(tables) if own is None else query.paired([kk_nn.Rows(tables[0], own)])


@each(["se", "transr", "conve"])
@pytest.mark.parametrize("layout", ["heads", "own heads"])
def test_each_table_can_be_frozen(case, layout, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 300)
    interaction = case.make()
    sides, ids = draw(case, interaction, LAYOUTS[layout])
    leaves = [*sides[1], *sides[2], *interaction.parameters()]
    expected = torch.autograd.grad(call(case, interaction, sides, ids).sum(), leaves)
    for leaf, gradient in zip(leaves, expected, strict=True):
        for other in leaves:
            other.requires_grad_(other is leaf)
        torch.testing.assert_close(
            torch.autograd.grad(call(case, interaction, sides, ids).sum(), leaf)[0], gradient
        )


@each(MAIN)
@pytest.mark.parametrize("bad", [-1, ENTITIES])
def test_ids_out_of_range(case, bad):
    interaction = case.make()
    for layout in ("triples", "tails", "heads", "own heads"):
        for side in (0, 1, 2) if interaction.relation_shape else (0, 2):
            sides, ids = draw(case, interaction, LAYOUTS[layout])
            ids[side].view(-1)[-1] = bad
            with pytest.raises(IndexError, match=str(bad)):
                call(case, interaction, sides, ids)


def test_without_ids_rows_pair_up_in_order():
    h, r, t = torch.randn(3, 5, 4)
    torch.testing.assert_close(torch.ops.kge_kernels.distmult(h, r, t), (h * r * t).sum(1))


@each(["proje", "ermlp", "ermlpe", "convkb", "conve", "tucker", "transformer", "multilinear_tucker"])
def test_weights_that_do_not_fit(case):
    interaction = case.make()
    sides, ids = draw(case, interaction, LAYOUTS["triples"])
    *arguments, weights = tables(interaction, sides)
    for wrong in ([], weights[:-1], [*weights[:-1], torch.zeros(2, 2)]):
        with pytest.raises(ValueError, match=r"weights .* shapes"):
            case.op(*arguments, wrong, *ids)


def test_an_op_takes_no_random_numbers():
    case = BY_NAME["ermlp"]
    interaction = kk_nn.ERMLPInteraction(case.arguments["embedding_dim"], hidden_dim=2).double()
    sides, ids = draw(case, interaction, LAYOUTS["triples"])
    state = torch.get_rng_state()
    call(case, interaction, sides, ids)
    assert torch.equal(torch.get_rng_state(), state)


@each(MAIN)
def test_tables_that_do_not_fit(case):
    interaction = case.make()
    for layout in ("triples", "tails", "heads"):
        sides, ids = draw(case, interaction, LAYOUTS[layout])
        arguments = tables(interaction, sides)
        for i in range(sum(map(len, sides))):
            wider = torch.nn.functional.pad(arguments[i], (0, 1))
            with pytest.raises(ValueError):
                case.op(*arguments[:i], wider, *arguments[i + 1 :], *ids, **case.scalars)
