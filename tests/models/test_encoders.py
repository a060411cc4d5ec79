"""R-GCN and the literal models: against the reference, and never stale."""

import copy

import pytest
import torch

import kge_kernels as kk
from kge_kernels.models import RGCN, DistMultLiteral
from kge_kernels.reference import encoders
from tests.support import model_cases
from tests.support.accuracy import assert_accurate
from tests.support.graphs import data_for
from tests.support.model_cases import ENTITIES, RELATIONS, gradients, triples

DIM = 6
NAMES = ["RGCN", "DistMultLiteral", "ComplExLiteral"]
BLOCKS = {"decomposition": "block", "decomposition_kwargs": {"num_blocks": 2}}


def make(name, **options):
    return model_cases.make(name, **{"embedding_dim": DIM} | options).float()


def check_against_reference(model, device, vectors_of):
    hrt, own = triples(3), torch.randint(ENTITIES, (3, 9))
    h, r, t = hrt.unbind(1)
    names = [name for name, _ in model.named_parameters()]

    def reference(dtype):
        state = {
            name: x.to("cpu", dtype, copy=True).requires_grad_() for name, x in model.state_dict().items()
        }
        x, w = vectors_of(state), state["relation_embeddings.weight"]
        if model.interaction.is_complex:
            x, w = (torch.view_as_complex(table.unflatten(1, (-1, 2))) for table in (x, w))
        scores = ((x[h] * w[r]) @ x.conj().T).real
        outputs = [scores.gather(1, t[:, None]), scores, scores.gather(1, own)]
        return outputs + gradients(outputs, [state[name] for name in names])

    hrt, model = hrt.to(device), model.to(device)
    scorer = model.encoded() if isinstance(model, RGCN) else model
    outputs = [scorer(hrt), scorer.score_t(hrt[:, :2]), scorer.score_t(hrt[:, :2], own.to(device))]
    assert all(x.dtype == torch.float32 for x in outputs)
    results = outputs + gradients(outputs, model.parameters())
    # A 16-bit gradient is the sum of several rounded ones.
    plain = reference(torch.float32)
    if (dtype := model.entity_embeddings.weight.dtype) != torch.float32:
        plain[3:] = [x.to(dtype) for x in plain[3:]]
    for name, *values in zip(
        ["hrt", "all", "own", *names], results, reference(torch.float64), plain, strict=True
    ):
        assert_accurate(*values, name)


class OwnLinear(torch.nn.Linear):
    """A subclass is not fused with the messages, and so takes the route of CUDA tensors."""


def check_rgcn(device, dtype=torch.float32, linear=torch.nn.Linear, **options):
    model = make("RGCN", **options).to(dtype)
    for layer in model.layers:
        layer.self_loop.__class__ = linear
    activation = {"relu": torch.relu, "tanh": torch.tanh, None: lambda x: x}[model.config["activation"]]
    edges = model.config["triples"]
    check_against_reference(
        model, device, lambda state: encoders.rgcn(state, edges, model.edge_weighting, activation)
    )


@pytest.mark.parametrize("options", [{}, BLOCKS], ids=["bases", "blocks"])
def test_rgcn_matches_the_reference(device, interpreted, options):
    check_rgcn(device, linear=OwnLinear if interpreted else torch.nn.Linear, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"num_layers": 1, "edge_weighting": "inverse_in_degree", "use_bias": False},
        {"num_layers": 3, "edge_weighting": "inverse_out_degree", "activation": "tanh"},
        {"decomposition": "block", "activation": None},
        {"decomposition": "block", "decomposition_kwargs": {"num_blocks": 3}, "embedding_dim": 7},
        {"decomposition_kwargs": {"num_bases": 9}, "dtype": torch.bfloat16},
        {**BLOCKS, "dtype": torch.float16},
        {"linear": OwnLinear},
        {"triples": torch.zeros(0, 3, dtype=torch.int64)},
    ],
    ids=lambda options: "-".join(options),
)
def test_rgcn_options(fast_device, options):
    check_rgcn(fast_device, **options)


@pytest.mark.parametrize("options", [{}, {"sparse": True}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "formula"),
    [("DistMultLiteral", encoders.distmult_literal), ("ComplExLiteral", encoders.complex_literal)],
)
def test_literal_models_match_the_reference(fast_device, name, formula, dtype, options):
    check_against_reference(make(name, **options).to(dtype), fast_device, formula)


PLAIN = ["ComplEx", "DistMult", "ERMLP", "ERMLPE", "HolE", "NTN", "ProjE", "RESCAL", "RotatE", "TuckER"]
NORMS = ["PairRE", "SE", "TransE", "TransH", "TransR", "UM"]
DECODERS = dict.fromkeys(PLAIN) | {name: {"p": 2} for name in NORMS} | {"ConvKB": {"num_filters": 3}}


@pytest.mark.parametrize("name", DECODERS)
def test_any_interaction_on_plain_vectors_decodes(name):
    model, hrt = make("RGCN", interaction=name, interaction_kwargs=DECODERS[name]).double(), triples(3)
    x, relations = model.entity_vectors(), []
    for table, letters in zip(model.relation_table_names, model.interaction.relation_shape, strict=True):
        rows = getattr(model, table).weight[hrt[:, 1]]
        if model.interaction.is_complex:
            rows = torch.view_as_complex(rows.unflatten(1, (-1, 2)))
        relations.append(rows.view(len(hrt), *[4 if letter == "k" else DIM for letter in letters]))
    expected = model.interaction.score_hrt(x[hrt[:, 0]], relations, x[hrt[:, 2]])
    torch.testing.assert_close(model(hrt), expected)
    torch.testing.assert_close(model.score_h(hrt[:, 1:]).gather(1, hrt[:, :1]), expected)


def test_each_dropout_acts_only_in_training_and_zero_means_zero():
    def vectors(edge_dropout, self_loop_dropout, training):
        torch.manual_seed(0)
        model = make("RGCN", num_layers=1, edge_dropout=edge_dropout, self_loop_dropout=self_loop_dropout)
        return model.train(training).encode()

    whole, loops, messages = vectors(0.5, 0.5, False), vectors(1, 0, True), vectors(0, 1, True)
    torch.testing.assert_close(vectors(0, 0, True), whole)
    torch.testing.assert_close(loops + messages, whole)
    assert not torch.allclose(vectors(0.5, 0, True), whole)
    factors = ((vectors(0, 0.75, True) - messages) / loops).round()
    assert factors.unique().tolist() == [0, 4]


@pytest.mark.parametrize("name", NAMES)
def test_entities_are_never_stale(name):
    model, hrt = make(name), triples(3)

    def check():
        fresh = type(model)(**model.config).to(model.entity_embeddings.weight.dtype).eval()
        fresh.load_state_dict(model.state_dict())
        torch.testing.assert_close(model.score_t(hrt[:, :2]), fresh.score_t(hrt[:, :2]), rtol=0, atol=0)

    check()
    model.encoded()
    model.entity_embeddings.weight.data.mul_(2)
    check()
    model.load_state_dict(make(name).state_dict())
    check()
    model.train().score_t(hrt[:, :2])
    model.eval()
    check()
    model.double()
    check()
    before = copy.deepcopy(dict(model.named_parameters()))
    model.reset_parameters()
    assert not any(torch.equal(before[name], value) for name, value in model.named_parameters())
    check()


@pytest.mark.parametrize("name", NAMES)
def test_empty_batches_and_bad_ids(name):
    model = make(name, regularizer="lp").train()
    outputs = [model(triples(0)), model.score_t(triples(0)[:, :2]), model.penalty(triples(0))]
    assert [x.shape for x in outputs] == [(0, 1), (0, ENTITIES), ()]
    assert not any(grad.any() for grad in gradients(outputs, model.parameters()))
    for scorer in (model, model.encoded()):
        with pytest.raises(IndexError, match="hrt holds the entity id -1"):
            scorer(torch.tensor([[0, 0, -1]]))


@pytest.mark.parametrize("count", [2, 30])
def test_literal_models_have_sparse_gradients(count):
    model = make("DistMultLiteral", sparse=True)
    model(triples(count) % 3).sum().backward()
    assert model.entity_embeddings.weight.grad.coalesce().indices().max() < 3


def test_state_dict_keys_are_stable():
    def keys(name, **options):
        return {key for key in make(name, **options).state_dict() if "embeddings" not in key}

    layer = {f"layers.0.{key}" for key in ("matrices", "self_loop.weight", "self_loop.bias")}
    assert keys("RGCN", num_layers=1, **BLOCKS) == layer
    assert keys("RGCN", num_layers=1) == layer | {"layers.0.coefficients"}
    assert keys("DistMultLiteral") == {"literals", "projection.0.weight", "projection.0.bias"}
    assert keys("ComplExLiteral") == {"literals"} | {
        f"{part}_projection.0.{key}" for part in ("real", "imaginary") for key in ("weight", "bias")
    }


def step(scorer, hrt):
    negatives = scorer.score_t(hrt[:, :2], hrt[:, ::2])
    return (
        (negatives - scorer(hrt)).sum() + kk.losses.cross_entropy(scorer, hrt, "head") + scorer.penalty(hrt)
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_step_or_an_evaluation_encodes_once(name, monkeypatch):
    model, hrt, calls = make(name, regularizer="n3").double(), triples(20), []
    expected = gradients([step(model, hrt)], model.parameters())
    encode = model.encode
    monkeypatch.setattr(model, "encode", lambda: calls.append(1) or encode())
    torch.testing.assert_close(gradients([step(model.encoded(), hrt)], model.parameters()), expected)
    assert len(calls) == 1
    mrr = kk.evaluate(model.train(), hrt, known=hrt).mrr
    assert len(calls) == 2
    with pytest.raises(RuntimeError, match="encoded in training mode"):
        kk.evaluate(model.encoded(), hrt)
    assert kk.evaluate(model.eval().encoded(), hrt, known=hrt).mrr == mrr


def test_a_penalty_on_relations_does_not_encode(monkeypatch):
    model = make("RGCN", regularizer="lp", regularizer_kwargs={"on": ["relation_embeddings"]})
    monkeypatch.setattr(model, "encode", None)
    assert model.penalty(triples(3)) > 0


@pytest.mark.parametrize("name", ["RGCN", "ComplExLiteral"])
def test_a_step_compiles_whole(fast_device, name):
    model, hrt = make(name, regularizer="n3").to(fast_device), triples(3).to(fast_device)

    def both(hrt):
        return step(model.encoded(), hrt) + model(hrt).sum()

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for training in (False, True):
        model.train(training)
        results = []
        for function in (both, compiled):
            torch.manual_seed(1)
            loss = function(hrt)
            results.append([loss, *gradients([loss], model.parameters())])
        torch.testing.assert_close(*results)


def test_rgcn_exports_without_a_wrapper():
    model, hrt = make("RGCN"), triples(3)
    torch.testing.assert_close(torch.export.export(model, (hrt,)).module()(hrt), model(hrt))


@pytest.mark.parametrize("name", NAMES)
def test_the_defaults_learn(name):
    hrt = triples(30)
    data = {"triples": hrt} if name == "RGCN" else data_for(name, ENTITIES, RELATIONS)
    model = kk.models.get_model_cls(name)(ENTITIES, RELATIONS, 32, **data)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(60):
        optimizer.zero_grad()
        kk.losses.cross_entropy(model, hrt).backward()
        optimizer.step()
    assert kk.evaluate(model, hrt, known=hrt).tail.mrr > 0.8


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("RGCN", {"triples": torch.tensor([[0, 1, 13]])}, IndexError, "triples holds the entity id 13"),
        ("RGCN", {"triples": torch.tensor([[0, -1, 1]])}, IndexError, "triples holds the relation id -1"),
        ("RGCN", {"triples": torch.zeros(3, 2).long()}, ValueError, r"triples must have shape \(B, 3\)"),
        ("RGCN", {"triples": torch.zeros(2, 3)}, TypeError, "triples must be int64"),
        ("RGCN", {"num_layers": 0}, ValueError, "num_layers must be positive"),
        ("RGCN", {"edge_dropout": 1.5}, ValueError, "edge_dropout .* 1.5"),
        ("RGCN", {"edge_weighting": "attention"}, ValueError, "edge_weighting must be one of .*'attention'"),
        ("RGCN", {"decomposition": "svd"}, ValueError, "decomposition must be one of bases, block"),
        ("RGCN", {"decomposition_kwargs": {"num_blocks": 2}}, ValueError, "only num_bases"),
        ("RGCN", {"decomposition_kwargs": {"num_bases": 0}}, ValueError, "num_bases must be positive"),
        ("RGCN", {**BLOCKS, "embedding_dim": 1}, ValueError, "num_blocks must be at most .* 1, got 2"),
        ("RGCN", {"interaction": "SimplE"}, ValueError, "one vector for each entity"),
        ("RGCN", {"interaction": "nothing"}, ValueError, "interaction must be one of"),
        ("RGCN", {"relation_sizes": {"k": 2}}, ValueError, "relation_sizes"),
        ("RGCN", {"sparse": True}, ValueError, "sparse=True"),
        ("DistMultLiteral", {"literals": torch.zeros(12, 2)}, ValueError, r"\(13, L > 0\), got \(12, 2\)"),
        ("DistMultLiteral", {"literals": torch.zeros(13)}, ValueError, "literals must have shape"),
        ("DistMultLiteral", {"literals": [[0.0]] * 13}, TypeError, "literals must be a tensor"),
        ("ComplExLiteral", {"literals": torch.full((13, 2), torch.nan)}, ValueError, r"got nan at \[0, 0\]"),
        ("ComplExLiteral", {"literals": 1e300 * torch.ones(13, 1).double()}, ValueError, "finite"),
        ("ComplExLiteral", {"input_dropout": 1}, ValueError, "input_dropout"),
    ],
)
def test_bad_arguments(name, options, error, message):
    with pytest.raises(error, match=message):
        make(name, **options)


@pytest.mark.parametrize("name", NAMES)
def test_config_keeps_its_own_copy_of_the_data(name):
    ((argument, data),) = data_for(name, ENTITIES, RELATIONS).items()
    larger = torch.cat([data, data])
    model = make(name, **{argument: larger[: len(data)]})
    larger.zero_()
    kept = model.config[argument]
    assert torch.equal(kept, data)
    # torch.save writes a tensor's whole storage.
    assert kept.untyped_storage().nbytes() == data.nbytes


def test_config_refuses_an_interaction_that_it_could_not_rebuild():
    model = make("RGCN", interaction=kk.nn.ERMLPInteraction(DIM, activation="tanh"))
    with pytest.raises(TypeError, match="pass interaction as a name"):
        _ = model.config


def test_literals_are_a_fixed_copy():
    literals = torch.ones(ENTITIES, 2, requires_grad=True)
    model = DistMultLiteral(ENTITIES, RELATIONS, literals=literals)
    literals.detach().zero_()
    assert model.literals.all() and not model.literals.requires_grad
