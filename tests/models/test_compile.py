"""Models and their losses under ``torch.compile(fullgraph=True)`` and ``torch.export``."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close

import kge_kernels as kk
from tests.conftest import INSTRUCTION_SETS, TRITON, use_backend
from tests.support.model_cases import (
    ALL_NAMES,
    ENTITIES,
    RELATIONS,
    all_scores,
    gradients,
    make,
    scores_and_losses,
    triples,
)

pytestmark = pytest.mark.usefixtures("fresh_compiler")
#: Between, below and above the numbers of relations and of entities.
BATCH_SIZES = (9, 2, 40)


def assert_one_graph(outputs, model, backend="aot_eager", sizes=BATCH_SIZES):
    device = next(model.parameters()).device
    compiled = torch.compile(outputs, fullgraph=True, backend=backend)
    known = kk.KnownTriples(triples(90, device))
    for i, size in enumerate(sizes):
        hrt, results = triples(size, device), []
        hrt[:, 1] %= RELATIONS - i
        torch._dynamo.mark_dynamic(hrt, 0)
        for function in (compiled, outputs):
            torch.manual_seed(size)
            with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
                values = function(model, hrt, known)
            results.append([values, gradients(values, model.parameters())])
        assert_close(*results)


@pytest.mark.parametrize("name", ALL_NAMES)
def test_one_graph_serves_all_batch_sizes_and_relations(name, fast_device):
    def outputs(model, hrt, known):
        return model(hrt), kk.losses.cross_entropy(model, hrt, "head"), model.penalty(hrt)

    assert_one_graph(outputs, make(name).to(fast_device))


@pytest.mark.parametrize(
    ("name", "options"), [("TransR", {}), ("SimplE", {"clamp_score": 0.1})], ids=["TransR", "clamped"]
)
@pytest.mark.usefixtures("three_pieces")
def test_one_graph_serves_any_number_of_chunks(name, options, fast_device):
    def outputs(model, hrt, known):
        return [kk.losses.cross_entropy(model, hrt, reduction="none"), model.score_r(hrt[:, ::2])]

    assert_one_graph(outputs, make(name, **options).to(fast_device))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ALL_NAMES)
@pytest.mark.usefixtures("three_pieces")
def test_every_score_and_loss_in_one_graph_of_chunks(name):
    assert_one_graph(scores_and_losses, make(name))


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("name", ALL_NAMES)
def test_every_score_and_loss_in_one_graph(name, backend, fast_device):
    assert_one_graph(scores_and_losses, make(name).to(fast_device), backend)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["ConvE", "ERMLPE", "TuckER", "RGCN", "ComplExLiteral"])
def test_one_graph_with_dropout_and_batch_norm(name, fast_device):
    assert_one_graph(scores_and_losses, make(name, inverse_relations=True).to(fast_device).train())


@pytest.mark.parametrize(
    "name", ["NTN", *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ALL_NAMES if n != "NTN")]
)
def test_every_way_of_scoring_compiles_in_training(name):
    model = make(name, inverse_relations=name == "NTN", entity_dropout=0.2, relation_dropout=0.2).train()
    compiled = torch.compile(all_scores, fullgraph=True, backend="aot_eager", dynamic=False)
    hrt, results = triples(), []
    for function in (compiled, all_scores):
        torch.manual_seed(1)
        outputs = function(model, hrt)
        results.append([outputs, gradients(outputs, model.parameters())])
    assert_close(*results)


def test_unused_relation_ids_are_checked_in_a_graph():
    compiled = torch.compile(kk.models.UM(ENTITIES, RELATIONS), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="relation id out of range"):
        compiled(torch.tensor([[0, RELATIONS, 0]]))


class Scorer(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, hrt):
        return self.model(hrt), self.model.score_t(hrt[:, :2]), self.model.score_h(hrt[:, 1:])


def exported_cases():
    quick = ["NTN", "RotatE", "TransR", "ERMLP", "RGCN"]
    return [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in quick)) for name in ALL_NAMES]


@pytest.mark.parametrize("name", exported_cases())
def test_an_exported_model_is_saved_and_loaded(name, fast_device):
    scorer, file = Scorer(make(name).to(fast_device)), io.BytesIO()
    batch = {0: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(scorer, (triples(7, fast_device),), dynamic_shapes=[batch]), file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    for size in (1, *BATCH_SIZES):
        hrt = triples(size, fast_device)
        assert_close(loaded(hrt), scorer(hrt))


class RelationScorer(Scorer):
    def forward(self, hrt):
        return self.model.score_r(hrt[:, ::2]), kk.losses.cross_entropy(self.model, hrt)


@pytest.mark.usefixtures("three_pieces")
def test_chunks_are_exported():
    scorer = RelationScorer(make("TransR"))
    program = torch.export.export(scorer, (triples(),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    for size in (1, *BATCH_SIZES):
        hrt = triples(size)
        assert_close(program.module()(hrt), scorer(hrt))


class Everything(Scorer):
    def forward(self, hrt):
        own = self.model.score_h(hrt[:, 1:], hrt[:, ::2])
        return *super().forward(hrt), own, kk.losses.cross_entropy(self.model, hrt, "head")


#: Those with an op, a form or a step that only one back end may have a kernel for.
UNEVEN = ["ConvE", "ERMLPE", "HolE", "ProjE", "RGCN", "SE", "TransR", "TuckER"]


@pytest.mark.interpreted
@pytest.mark.skipif(TRITON != ["triton"], reason="needs the interpreter")
@pytest.mark.parametrize("training", [False, True], ids=["eval", "training"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in UNEVEN)) for name in ALL_NAMES]
)
def test_a_program_exported_on_the_cpu_runs_on_the_triton_kernels(name, training):
    model, hrt, results = make(name, entity_dropout=0.2).train(training), triples(3), []
    program = torch.export.export(Everything(model), (hrt,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    for backend in (INSTRUCTION_SETS[0], "triton"):
        module = copy.deepcopy(program.module())
        torch.manual_seed(0)
        with use_backend(backend):
            outputs = module(hrt)
            results.append([outputs, gradients(outputs, module.parameters())])
    assert_close(*results)


@pytest.mark.parametrize(
    ("name", "training"),
    [("ConvE", False), ("HolE", False), ("TransR", False), ("RGCN", True)]
    + [pytest.param(name, training, marks=pytest.mark.exhaustive) for name in UNEVEN for training in (0, 1)],
)
@pytest.mark.usefixtures("three_pieces")
def test_the_portable_ops_compile_into_one_graph(as_on_a_gpu, name, training):
    def outputs(model, hrt, known):
        return model(hrt), model.score_h(hrt[:, 1:], hrt[:, ::2]), kk.losses.cross_entropy(model, hrt, "head")

    as_on_a_gpu(rows_to_rearrange=1)
    assert_one_graph(outputs, make(name).train(bool(training)))
