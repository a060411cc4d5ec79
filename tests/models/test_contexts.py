"""Every model behaves like PyTorch's own modules, wherever users put it."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import kge_kernels as kk
from kge_kernels import ops
from kge_kernels.ops import chunks
from tests.support.graphs import random_triples
from tests.support.model_cases import ALL_NAMES, NAMES, gradients, make, scores_and_losses, triples
from tests.support.ranking_cases import make_model
from tests.support.watch import Watch

every_model = pytest.mark.parametrize("name", ALL_NAMES)


def setting(name, device="cpu", size=7, dtype=torch.float64):
    return make(name).to(device, dtype), triples(size, device), kk.KnownTriples(triples(90, device))


def with_gradients(model, outputs):
    return [*outputs, torch.cat([x.flatten() for x in gradients(outputs, model.parameters())])]


@every_model
@pytest.mark.parametrize("size", [1, 7])
def test_autocast_keeps_float32_scores(name, size, fast_device):
    model, *batch = setting(name, fast_device, size, torch.float32)
    with torch.autocast(fast_device.type, torch.bfloat16):
        outputs = scores_and_losses(model, *batch)
    actual, expected = [with_gradients(model, x) for x in (outputs, scores_and_losses(model, *batch))]
    # Only torch's own layers run in bfloat16, and a ReLU after one may tip over.
    has_layers = name in ("ConvE", "ERMLPE", "DistMultLiteral", "ComplExLiteral")
    for ours, full in zip(actual, expected, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - full).norm() <= (0.1 if has_layers else 1e-5) * full.norm()


@every_model
def test_inference_mode(name, fast_device, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 500)
    with torch.inference_mode():
        model, *batch = setting(name, fast_device)
        actual = scores_and_losses(model, *batch)
    torch.manual_seed(0)
    model, *batch = setting(name, fast_device)
    assert_close(actual, scores_and_losses(model, *batch))


@every_model
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_in_training(name, reentrant, fast_device):
    model, *batch = setting(name, fast_device)
    scale, results = torch.ones((), device=fast_device, requires_grad=True), []

    def loss(scale):
        return scale * sum(x.sin().sum() for x in scores_and_losses(model.train(), *batch))

    for run in (loss, lambda scale: checkpoint(loss, scale, use_reentrant=reentrant)):
        torch.manual_seed(1)
        model.zero_grad()
        run(scale).backward()
        results.append([x.grad for x in model.parameters()])
    assert_close(*results)


@every_model
def test_freezing_any_weight_leaves_the_other_gradients(name):
    model, *batch = setting(name)
    weights = list(model.parameters())
    expected = gradients(scores_and_losses(model, *batch), weights)
    for trained in (slice(1), slice(1, None), slice(-1, None)):
        model.requires_grad_(False)
        for weight in weights[trained]:
            weight.requires_grad_()
        if weights[trained]:
            assert_close(gradients(scores_and_losses(model, *batch), weights[trained]), expected[trained])


@pytest.mark.parametrize("name", [name for name in NAMES if name != "UM"])
def test_no_gradient_is_computed_for_frozen_entities(name):
    model, hrt = make_model(name, entities=3000), random_triples(5, 3000)
    for table in model.entity_table_names:
        getattr(model, table).requires_grad_(False)
    loss = model(hrt).sum() + model.score_h(hrt[:, 1:], hrt).sum() + model.penalty(hrt)
    if not model.interaction.transforms_tails:
        loss = loss + kk.losses.cross_entropy(model, hrt, reduction="none").sum()
    with Watch() as watch:
        loss.backward()
    assert 0 < watch.largest < model.entity_embeddings.weight.numel()


@every_model
def test_functional_call_uses_the_given_weights(name):
    (model, hrt, _), other = setting(name), make(name)
    weights = dict(other.named_parameters())
    actual = with_gradients(other, [torch.func.functional_call(model, weights, hrt)])
    model.load_state_dict(weights, strict=False)
    assert_close(actual, with_gradients(model, [model(hrt)]))


@every_model
def test_second_derivatives_raise(name):
    model, *batch = setting(name)
    table = model.entity_embeddings.weight
    *scores, _penalty, a, b, c, d = scores_and_losses(model, *batch)
    for output in (*scores, a, b, c, d):
        with pytest.raises(NotImplementedError, match="second derivative"):
            (grad,) = torch.autograd.grad(output.sum(), table, create_graph=True)
            torch.autograd.grad(grad.square().sum(), table)


@pytest.fixture
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*[(name, torch.float32) for name in ALL_NAMES], ("ConvE", torch.bfloat16), ("ERMLPE", torch.bfloat16)],
    ids=str,
)
def test_python_threads_share_a_model(name, dtype, restless_threads):
    model, _, known = setting(name, dtype=dtype)
    batches, weights = [triples(size) for size in (1, 7, 20, 7)], list(model.parameters())

    def work(hrt):
        outputs = with_gradients(model, scores_and_losses(model, hrt, known))
        return outputs, kk.rank(model, hrt, "head", known), kk.topk(model, hrt[:, ::2], 2, "relation", known)

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(work, batches))
    assert_close(actual, list(map(work, batches)))
    assert all(now is before for now, before in zip(model.parameters(), weights, strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_loaders_score_after_the_parent_has_used_threads(two_threads):
    models = [make_model(name, entities=2000) for name in ("ComplEx", "TransR", "RGCN")]
    hrt = random_triples(128, 2000)

    @torch.no_grad()
    def hard_negatives(rows):
        batch = torch.stack(rows)
        return [(model(batch), *kk.topk(model, batch[:, :2], 3, known=hrt)) for model in models]

    options = {"batch_size": 64, "collate_fn": hard_negatives}
    expected = list(DataLoader(hrt, **options))
    loader = DataLoader(hrt, num_workers=2, multiprocessing_context="fork", timeout=120, **options)
    assert_close(list(loader), expected)


def test_a_result_too_large_to_allocate_is_an_error():
    model, hr = make("DistMult"), torch.zeros(1, 2, dtype=torch.int64)
    many = hr[0, :1].expand(4, 2**48)
    for call in (
        lambda: model(hr[:, :1].expand(2**48, 3)),
        lambda: model.score_t(many[:, :2], many),
        lambda: kk.topk(model, hr, 2**48),
        lambda: kk.topk_triples(model, 2**48),
    ):
        with pytest.raises((RuntimeError, MemoryError), match="allocate"):
            call()
    assert model.score_t(hr).isfinite().all()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_stops_an_evaluation_after_the_kernel_that_is_running(monkeypatch):
    model, hrt = kk.models.TransE(20_000, 5, 32), random_triples(400_000, 20_000)
    done, sweep_rank, main = [], ops.sweep_rank, threading.get_ident()
    started, sent = threading.Event(), threading.Event()

    def press():
        started.wait()
        signal.pthread_kill(main, signal.SIGINT)
        sent.set()

    def counted(*arguments):
        started.set()
        done.append(sent.is_set())
        return sweep_rank(*arguments)

    monkeypatch.setattr(ops, "sweep_rank", counted)
    # A process that runs in the background inherits an ignored SIGINT.
    handler, presser = (
        signal.signal(signal.SIGINT, signal.default_int_handler),
        threading.Thread(target=press),
    )
    try:
        with pytest.raises(KeyboardInterrupt):
            presser.start()
            kk.evaluate(model, hrt, progress=False)
    finally:
        started.set()
        presser.join()
        signal.signal(signal.SIGINT, handler)
    assert done and sum(done) <= 1 and model.training
