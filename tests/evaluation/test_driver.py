"""What ``rank``, ``evaluate``, ``topk`` and ``topk_triples`` promise alike."""

import pytest
import torch

import kge_kernels as kk
from kge_kernels.evaluation import driver
from tests.support.graphs import ENTITIES, RELATIONS, random_triples
from tests.support.ranking_cases import make_model, small_chunks, tying_model
from tests.support.watch import Watch

CALLS = {
    "rank": lambda model, triples, **options: kk.rank(model, triples, **options).realistic,
    "evaluate": lambda model, triples, **options: kk.evaluate(model, triples, **options).ranks,
    "topk": lambda model, triples, **options: kk.topk(model, triples[:, :2], 3, **options).values,
    "topk_triples": lambda model, triples, **options: kk.topk_triples(model, 3, **options).values,
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def modes(model):
    return [module.training for module in model.modules()]


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


@every_call
def test_scores_in_eval_mode_and_restores_each_modules_mode(call):
    model, triples = make_model("ConvE", entity_dropout=0.5), random_triples(20)
    expected, state = call(model, triples), {key: x.clone() for key, x in model.state_dict().items()}
    model.train().interaction.hr1d.eval()
    before = modes(model)
    actual = call(model, triples)
    assert torch.equal(actual, expected) and not actual.requires_grad
    assert modes(model) == before and torch.is_grad_enabled()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@every_call
def test_an_interrupt_restores_the_mode(call, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = tying_model().train()
    monkeypatch.setattr(model, "query", interrupt)
    with pytest.raises(KeyboardInterrupt):
        call(model, random_triples(4))
    assert all(modes(model)) and torch.is_grad_enabled()


@every_call
def test_writes_nothing_to_a_model_in_eval_mode(call, monkeypatch):
    model, triples = make_model("ConvE"), random_triples(4)
    writes = count_calls(monkeypatch, torch.nn.Module, "__setattr__")
    call(model, triples)
    assert not writes


@every_call
@pytest.mark.parametrize("setting", ["DistMult", "TransE", "TransR", "NTN-unfused", "SimplE-clamped"])
@pytest.mark.parametrize("entity", [0, ENTITIES - 1], ids=["true", "competitor"])
def test_a_nan_score_raises(call, setting, entity, fast_device):
    model = make_model(setting).to(fast_device).train()
    model.entity_embeddings.weight.detach()[entity, 1] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        call(model, torch.tensor([[1, 0, 0]]))
    assert model.training


def test_a_nan_in_an_early_chunk_or_among_relations_raises(monkeypatch):
    small_chunks(monkeypatch)
    model, triples = tying_model(), random_triples(100)
    model.relation_embeddings.weight.detach()[0] = torch.nan
    for target in ("tail", "relation"):
        with pytest.raises(ValueError, match="NaN"):
            kk.rank(model, triples, target)


@every_call
def test_entities_are_encoded_and_transformed_once(call, monkeypatch):
    small_chunks(monkeypatch)
    model = make_model("ERMLP")
    encodings = count_calls(monkeypatch, model, "entity_rows")
    transforms = count_calls(monkeypatch, model, "shared_candidates")
    call(model, random_triples(100))
    assert len(encodings) == 1
    assert [heads for heads, _ in transforms] == ([True, False] if call is CALLS["evaluate"] else [False])


def test_a_relations_queries_stay_together_so_that_it_projects_about_once(monkeypatch):
    small_chunks(monkeypatch)
    model = make_model("TransR")
    queries = count_calls(monkeypatch, model, "query")
    kk.rank(model, random_triples(10 * driver.CHUNK))
    assert RELATIONS <= sum(len(relations.unique()) for _, _, relations in queries) < RELATIONS + 10


@every_call
@pytest.mark.parametrize("setting", ["DistMult", "NTN", "TransR"])
def test_holds_no_scores_and_reads_nothing_back_between_chunks(call, setting, monkeypatch):
    monkeypatch.setattr(driver, "CHUNK", 500)
    model, triples = make_model(setting, entities=1000).float(), random_triples(1500, 1000)
    known = kk.KnownTriples(triples)
    with Watch() as watch:
        call(model, triples, known=known)
    assert watch.largest < 500 * 1000 / 10
    names = [op.name() for op, _ in watch.calls]
    sweeps = [i for i, name in enumerate(names) if name.startswith("kge_kernels::sweep")]
    assert "aten::_local_scalar_dense" not in names[sweeps[0] : sweeps[2]]


@every_call
def test_progress(call, capsys, monkeypatch):
    model, triples = tying_model(), random_triples(100)
    for delay, progress, shown in ((1e9, None, False), (1e9, True, True), (0, None, True), (0, False, False)):
        monkeypatch.setattr("kge_kernels.evaluation.progress.DELAY", delay)
        call(model, triples, progress=progress)
        out, err = capsys.readouterr()
        assert not out and ("100%" in err if shown else not err)


@every_call
def test_accepts_a_compiled_model_and_inference_mode(call):
    model, triples = tying_model(), random_triples(20)
    expected = call(model, triples, known=triples)
    assert torch.equal(call(torch.compile(model, backend="eager"), triples, known=triples), expected)
    with torch.inference_mode():
        assert torch.equal(call(model, triples, known=triples), expected)


def ids(*values):
    return torch.tensor(values)


TRIPLES, PAIRS = ids([0, 1, 2]), ids([0, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: kk.rank(torch.nn.Linear(1, 1), TRIPLES), TypeError, "model must.*Linear"),
        (lambda m: kk.topk_triples(None, 1), TypeError, "model must.*NoneType"),
        (lambda m: kk.rank(m, [[0, 1, 2]]), TypeError, "triples.*list"),
        (lambda m: kk.rank(m, TRIPLES.float()), TypeError, "triples.*float32"),
        (lambda m: kk.evaluate(m, PAIRS), ValueError, r"triples.*\(1, 2\)"),
        (lambda m: kk.topk(m, TRIPLES, 1), ValueError, r"pairs.*\(1, 3\)"),
        (lambda m: kk.rank(m, TRIPLES, "tails"), ValueError, "target.*'tails'"),
        (lambda m: kk.rank(m, TRIPLES, TRIPLES), ValueError, "target must"),
        (lambda m: kk.rank(m, ids([0, 1, ENTITIES])), IndexError, f"triples.*entity id {ENTITIES}"),
        (lambda m: kk.evaluate(m, ids([0, -1, 0])), IndexError, "triples.*relation id -1"),
        (lambda m: kk.topk(m, ids([9, 0]), 1, "head"), IndexError, "pairs.*relation id 9"),
        (lambda m: kk.rank(m, TRIPLES, known=[TRIPLES]), TypeError, "known.*list"),
        (lambda m: kk.rank(m, TRIPLES, known=PAIRS), ValueError, r"known.*\(1, 2\)"),
        (lambda m: kk.rank(m, TRIPLES, known=ids([99, 0, 0])), IndexError, "known.*entity id 99"),
        (lambda m: kk.topk_triples(m, 1, ids([0, 9, 0])), IndexError, "known.*relation id 9"),
        (lambda m: kk.rank(m, TRIPLES, candidates=PAIRS), ValueError, r"candidates.*\(1, 2\)"),
        (lambda m: kk.evaluate(m, TRIPLES, candidates=ids(True)), TypeError, "candidates.*bool"),
        (lambda m: kk.topk(m, PAIRS, 1, candidates=ids(-1)), IndexError, "candidates.*entity id -1"),
        (lambda m: kk.rank(m, TRIPLES, "relation", candidates=ids(9)), IndexError, "candidates.*id 9"),
        (lambda m: kk.topk_triples(m, 1, relations=ids(9)), IndexError, "relations.*id 9"),
        (lambda m: kk.topk(m, PAIRS, -1), ValueError, "k must.*-1"),
        (lambda m: kk.topk_triples(m, 1.5), TypeError, r"k must.*1\.5"),
        (lambda m: kk.rank(m, TRIPLES, progress="no"), TypeError, "progress.*'no'"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(tying_model())
