"""Lightning calls ``on_before_zero_grad`` between forward and backward, and PyKEEN constrains there."""

import copy
import warnings

import pytest
import pytorch_lightning
import torch
from pykeen import models
from pykeen.contrib.lightning import LCWALitModule, SLCWALitModule
from pykeen.nn import modules
from pykeen.triples import CoreTriplesFactory
from torch.testing import assert_close

import kge_kernels as kk
from kge_kernels.pykeen import lcwa
from tests.support.pykeen_cases import CLOSE, assert_patch_keeps, forbidden, make, nations, some_triples


def fit(module, loader=None, **settings):
    torch.manual_seed(0)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    with warnings.catch_warnings(action="ignore"):
        trainer = pytorch_lightning.Trainer(
            accelerator="cpu", max_epochs=1, limit_train_batches=4, limit_val_batches=1, **quiet, **settings
        )
        trainer.fit(module, loader)
    return module.state_dict(), trainer.logged_metrics, torch.rand(())


def test_backward_takes_the_weights_that_forward_saw():
    triple = torch.tensor([[0, 0, 1]])
    factory = CoreTriplesFactory(triple, 2, 1)
    model = models.DistMult(triples_factory=factory, embedding_dim=1, regularizer="no", random_seed=0)
    entities, relations = model.parameters()
    entities.data, relations.data = torch.tensor([[2.0], [3.0]]), torch.tensor([[1.0]])
    with kk.pykeen.patch(), forbidden(modules.DistMultInteraction, "forward"):
        score = model.score_hrt(triple).sum()
        model.post_parameter_update()
        score.backward()
    assert entities.tolist() == [[1], [1]]
    assert (relations.grad.tolist(), entities.grad.tolist()) == ([[6]], [[3], [2]])


@pytest.mark.usefixtures("three_pieces")
@pytest.mark.parametrize(
    "name", ["TransE", "TransR", "TransD", "RotatE", "KG2E", "HolE", "ProjE", "NTN", "BoxE"]
)
def test_tables_that_are_replaced_before_backward(name):
    def run(model):
        hrt = some_triples()
        scores = [model.score_hrt(hrt), model.score_h(hrt[:, 1:]), model.score_r(hrt[:, ::2])]
        scores += [model.score_t(hrt[:, :2]), model.score_t(hrt[:, :2], tails=hrt[:, ::2])]
        loss = sum(x.sin().sum() for x in scores) + model.collect_regularization_term()
        for table in [*model.entity_representations, *model.relation_representations]:
            table._embeddings.weight.data = table._embeddings.weight.data.cos()
        return torch.autograd.grad(loss, list(model.parameters()))

    assert_patch_keeps(make(name), run)


@pytest.mark.parametrize("cls", [SLCWALitModule, LCWALitModule])
@pytest.mark.parametrize("name", ["DistMult", "TransE", "RotatE", "TransR"])
def test_pykeen_s_modules_train_as_without_the_patch(cls, name):
    # Large steps leave the constraints far behind.
    model = make(name, loss="bcewithlogits")
    module = cls(dataset=nations(), model=model, optimizer="sgd", learning_rate=3.0, batch_size=16)
    expected = fit(copy.deepcopy(module))
    with kk.pykeen.patch(), forbidden(type(model.interaction), "forward"), forbidden(lcwa, "_their_step"):
        assert_close(fit(module), expected, **CLOSE | {"rtol": 1e-5, "atol": 1e-6})


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("sparse", [False, True])
def test_our_models_are_constrained_in_on_train_batch_end(sparse, accumulated):
    class Module(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = kk.models.TransE(50, 55, 4, sparse=sparse).double()
            # A sparse step must leave this row, which no triple has, as it is.
            self.model.entity_embeddings.weight.data[-1] *= 2

        def training_step(self, batch, index):
            return -self.model.score_hrt(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

        def on_train_batch_end(self, *_):
            self.model.post_parameter_update()

    module, batches = Module(), nations().training.mapped_triples[::50].split(8)
    plain = copy.deepcopy(module)
    optimizer = plain.configure_optimizers()
    for i, batch in enumerate(batches, 1):
        (plain.training_step(batch, i) / accumulated).backward()
        if i % accumulated == 0:
            optimizer.step()
            plain.model.post_parameter_update()
            optimizer.zero_grad()
    state, *_ = fit(module, iter(batches), accumulate_grad_batches=accumulated)
    assert_close(state, plain.state_dict())
    assert state["model.entity_embeddings.weight"][-1].norm() == pytest.approx(2 if sparse else 1)
