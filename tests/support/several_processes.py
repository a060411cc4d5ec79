"""What each process checks under ``torchrun``. Every process also computes the answers of one alone."""

import copy
import datetime
import gc
import itertools

import pytest
import torch
import torch.distributed.nn  # Before the group exists; see examples/sharded.py.
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import kge_kernels as kk
from kge_kernels.distributed import ranking
from kge_kernels.ops import chunks
from kge_kernels.targets import layout
from tests.support.accuracy import assert_accurate
from tests.support.graphs import ENTITIES, random_triples
from tests.support.ranking_cases import SETTINGS, make_model, small_chunks, tying_model
from tests.support.watch import Watch

SIZES = {2: [27, 10], 3: [12, 1, 24]}
SHARDABLE = [setting for setting in SETTINGS if setting != "RGCN"]
SIDES = ["head", "tail"]


def shard(model):
    return kk.distributed.shard(model, SIZES[dist.get_world_size()])


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def assert_same_answers(model, triples, known, k=5):
    sharded = shard(model)
    for target in SIDES:
        assert_equal(
            kk.distributed.rank(sharded, triples, target, known), kk.rank(model, triples, target, known)
        )
        pairs = layout(target).split(triples)[0]
        assert_close(
            kk.distributed.topk(sharded, pairs, k, target, known), kk.topk(model, pairs, k, target, known)
        )


def gradient_pairs(sharded, model):
    own = slice(sharded.entities.start, sharded.entities.stop)
    for (name, ours), theirs in zip(sharded.local.named_parameters(), model.parameters(), strict=True):
        expected = None if theirs.grad is None else theirs.grad.to_dense()
        is_sharded = expected is not None and name.split(".")[0] in model.entity_table_names
        yield (
            ours.grad if expected is None else ours.grad.to_dense(),
            expected[own] if is_sharded else expected,
        )


def assert_same_loss(model, triples, **options):
    model, sharded, weights = copy.deepcopy(model), shard(model), torch.randn(len(triples))
    losses = [
        kk.distributed.cross_entropy(sharded, triples, **options),
        kk.losses.cross_entropy(model, triples, **options),
    ]
    penalties = [sharded.penalty(triples), model.penalty(triples)]
    for loss, penalty in zip(losses, penalties, strict=True):
        ((loss * weights).sum() + penalty).backward()
    for pair in (losses, penalties, *gradient_pairs(sharded, model)):
        assert_close(*pair)
    for ours, theirs in zip(sharded.local.interaction.buffers(), model.interaction.buffers(), strict=True):
        assert_close(ours, theirs)


def check_every_model(patch):
    for setting in SHARDABLE:
        model, triples = make_model(setting), random_triples(20)
        assert_same_answers(model, triples, random_triples(600))
        assert_same_loss(model, triples, target="head", reduction="none")
        assert_same_loss(model, triples, label_smoothing=0.1)


def shares_of_negatives():
    """One process has none."""
    sizes = SIZES[dist.get_world_size()]
    return [sum(sizes[:i]) + torch.randint(size, ([5, 0, 3][i],)) for i, size in enumerate(sizes)]


def check_sampled_losses_equal_those_of_the_union(patch):
    for setting, loss in zip(SHARDABLE, itertools.cycle(["softmax", "adversarial", "margin"])):
        model, triples, known = make_model(setting), random_triples(9), random_triples(600)
        sharded, heads, tails = shard(model), shares_of_negatives(), shares_of_negatives()
        # Each process needs only the triples that have one of its entities.
        own = (heads[dist.get_rank()], tails[dist.get_rank()]), known[sharded.holds(known[:, ::2]).any(1)]
        union, options = (torch.cat(heads), torch.cat(tails)), {"margin": 0.5, "weights": torch.rand(9)}
        losses = [
            kk.distributed.negative_sampling(sharded, triples, own[0], "both", loss, known=own[1], **options),
            kk.losses.negative_sampling(model, triples, union, "both", loss, known=known, **options),
        ]
        sum(losses).backward()
        for pair in (losses, *gradient_pairs(sharded, model)):
            assert_close(*pair)


def check_sparse_steps_equal_those_of_one_process(patch):
    """Adam's momentum would move any row that a gradient names in vain."""
    model = kk.models.DistMult(ENTITIES, 5, 4, sparse=True, inverse_relations=True).double()
    sharded = shard(model)
    optimizers = [kk.optim.SparseAdam(x.parameters(), 0.1) for x in (sharded, model)]
    for target in ["head", "tail", "both"] * 5:
        triples, shares = torch.randint(ENTITIES, (2, 3)) % torch.tensor([99, 5, 99]), shares_of_negatives()
        for x, optimizer, function, negatives in (
            (sharded, optimizers[0], kk.distributed.negative_sampling, shares[dist.get_rank()]),
            (model, optimizers[1], kk.losses.negative_sampling, torch.cat(shares)),
        ):
            optimizer.zero_grad()
            (function(x, triples, negatives, target) + x.penalty(triples)).backward()
            assert all(parameter.grad.is_sparse for parameter in x.parameters())
            optimizer.step()
            x.post_parameter_update()
    assert_close(sharded.state_dict(), shard(model).state_dict())


def check_chunks_and_blocks(patch):
    small_chunks(patch)
    patch.setattr(ranking, "BLOCK_ELEMENTS", 60)
    for model in (tying_model().double(), make_model("TransR"), make_model("SimplE-clamped")):
        triples, known = random_triples(70).int(), random_triples(900)
        assert_same_answers(model, triples, known, k=ENTITIES + 2)
        assert_same_loss(model, triples, target="head", label_smoothing=0.2, reduction="sum")
        for filters in (known, None):
            metrics = kk.distributed.evaluate(shard(model), triples, filters)
            assert_equal(metrics.ranks, kk.evaluate(model, triples, filters).ranks)


def check_equal_rows_tie_across_shards(patch):
    # A limit between the shards' sizes, so that they would take different kernels if they could.
    patch.setattr(chunks, "CHUNK_ELEMENTS", 4 * 15 * 20 * 12)
    for setting, dtype in itertools.product(
        ["TransE", "RotatE", "NTN", "SE"], [torch.float32, torch.bfloat16]
    ):
        model, triples = make_model(setting).to(dtype), random_triples(15)
        table = model.entity_embeddings.weight.detach()
        table.copy_(table[torch.arange(ENTITIES) % 4])
        assert_same_answers(model, triples, None, k=12)
        ranks = kk.distributed.rank(shard(model), triples)
        assert (ranks.pessimistic - ranks.optimistic >= ENTITIES // 4 - 1).all()


def check_infinite_scores_come_before_missing_places(patch):
    model = make_model("TransE")
    model.entity_embeddings.weight.detach()[[5, 30, 36], 0] = torch.inf
    triples = torch.tensor([[0, 1, 30], [2, 1, 3]])
    assert_same_answers(model, triples[1:], triples, k=ENTITIES + 1)


def check_no_queries_and_no_answers(patch):
    model, triples = make_model("TransR"), random_triples(3)
    assert_same_answers(model, triples[:0], triples)
    assert_same_answers(model, triples, triples[:0], k=0)
    assert_same_loss(model, triples[:0], reduction="none")


def check_float32_losses_are_accurate(patch):
    """Large scores, and answers that have nearly all of the probability."""
    model, triples = make_model("DistMult").float(), random_triples(30)
    model.relation_embeddings.weight.detach().mul_(3000)
    triples[:, 2] = model.score_t(triples[:, :2]).argmax(1)
    ours = kk.distributed.cross_entropy(shard(model), triples, reduction="none")
    plain = torch.nn.functional.cross_entropy(model.score_t(triples[:, :2]), triples[:, 2], reduction="none")
    assert_accurate(ours, kk.losses.cross_entropy(model.double(), triples, reduction="none"), plain)


def check_frozen_tables_and_batch_norm(patch):
    for table in ("entity_embeddings", "relation_embeddings"):
        model = make_model("ComplEx")
        getattr(model, table).requires_grad_(False)
        assert_same_loss(model, random_triples(9))
    rates = dict.fromkeys(["dropout_0", "dropout_1", "dropout_2"], 0.0)
    assert_same_loss(
        make_model("TuckER", inverse_relations=True, **rates).train(), random_triples(9), target="head"
    )


def check_dropout_gives_all_shards_the_same_queries(patch):
    """Only then are the scores of equal entities equal, and their softmax uniform."""
    model, triples = make_model("TuckER", relation_dropout=0.5).train(), random_triples(9)
    model.entity_embeddings.weight.detach()[:] = torch.randn(12)
    sharded = shard(model)
    torch.manual_seed(dist.get_rank())
    losses = kk.distributed.cross_entropy(sharded, triples, reduction="none")
    assert_close(losses, torch.full_like(losses, ENTITIES).log())


def check_training_keeps_the_processes_in_step(patch):
    triples = random_triples(40)
    torch.manual_seed(dist.get_rank())
    local = make_model("ERMLPE", SIZES[dist.get_world_size()][dist.get_rank()], entity_dropout=0.1)
    sharded, losses = kk.distributed.ShardedModel(local).train(), []
    optimizer = torch.optim.Adam(sharded.parameters(), lr=0.03)
    torch.manual_seed(0)
    for _ in range(15):
        losses.append(kk.distributed.cross_entropy(sharded, triples[torch.randperm(40)]))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0] and sharded.num_entities == ENTITIES
    copies = {key: x for key, x in local.state_dict().items() if not key.startswith("entity")}
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, copies)
    assert_equal(everyones, [copies] * len(everyones))


def check_traffic_does_not_grow_with_the_entities(patch):
    def traffic(entities):
        sharded, triples = kk.distributed.shard(make_model("ERMLP", entities)), triples_of_all.clone()
        with Watch() as watch:
            kk.distributed.evaluate(sharded, triples, triples)
            kk.distributed.topk(sharded, triples[:, :2], 3)
            kk.distributed.cross_entropy(sharded, triples).backward()
        sent = [args for op, args in watch.calls if op.namespace == "c10d"]
        return sum(x.numel() for x in tree_leaves(sent) if isinstance(x, torch.Tensor))

    triples_of_all = random_triples(10)
    assert 0 < traffic(ENTITIES) == traffic(100 * ENTITIES)


def check_a_subgroup(patch):
    last = dist.get_world_size() - 1
    group, model, triples = dist.new_group([last - 1, last]), make_model("NTN"), random_triples(8)
    if dist.get_rank() >= last - 1:
        sharded = kk.distributed.shard(model, group=group)
        assert_equal(kk.distributed.rank(sharded, triples), kk.rank(model, triples))
        assert_close(kk.distributed.cross_entropy(sharded, triples), kk.losses.cross_entropy(model, triples))


def check_every_process_raises(patch):
    model, triples, is_last = tying_model(), random_triples(6), dist.get_rank() == dist.get_world_size() - 1
    sharded, far = shard(model), torch.tensor([[0, 0, ENTITIES]])
    training = shard(make_model("ConvE").train())
    for call, error, message in [
        (lambda: kk.distributed.rank(sharded, triples[is_last:]), ValueError, "same triples"),
        (
            lambda: kk.distributed.cross_entropy(sharded, triples.roll(int(is_last), 0)),
            ValueError,
            "same triples",
        ),
        (lambda: kk.distributed.topk(sharded, triples[:, :2], 1 + is_last), ValueError, "same k"),
        (
            lambda: kk.distributed.rank(sharded, triples, known=triples if is_last else None),
            ValueError,
            "known",
        ),
        (
            lambda: kk.distributed.negative_sampling(sharded, triples, torch.tensor([0])),
            IndexError if dist.get_rank() else ValueError,
            "negatives holds the id 0" if dist.get_rank() else "process 1 has refused its negatives",
        ),
        (lambda: kk.distributed.rank(sharded, far), IndexError, f"triples.*entity id {ENTITIES}"),
        (lambda: kk.distributed.rank(sharded, triples, known=far), IndexError, "known.*entity id"),
        (lambda: kk.distributed.rank(sharded, triples, "relation"), ValueError, "target.*'relation'"),
        (lambda: kk.distributed.evaluate(sharded, triples[:0]), ValueError, r"triples.*\(0, 3\)"),
        (lambda: kk.distributed.rank(model, triples), TypeError, "ShardedModel.*DistMult"),
        (lambda: kk.rank(sharded, triples), TypeError, "ShardedModel"),
        (lambda: kk.distributed.shard(model, [ENTITIES]), ValueError, rf"sizes.*\[{ENTITIES}\]"),
        (lambda: shard(make_model("RGCN")), TypeError, "sharded.*RGCN"),
        (lambda: shard(make_model("TransE" if is_last else "DistMult")), ValueError, "kind of model"),
        (lambda: kk.distributed.cross_entropy(training, triples, "head"), ValueError, "inverse_relations"),
        (lambda: kk.losses.cross_entropy(DistributedDataParallel(model), triples), TypeError, "forward"),
    ]:
        with pytest.raises(error, match=message):
            call()
    if is_last:
        sharded.local.entity_embeddings.weight.detach()[-1] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        kk.distributed.topk(sharded, torch.tensor([[0, 0]]), 1)


class Objective(torch.nn.Module):
    def __init__(self, model, known):
        super().__init__()
        self.model, self.known = model, known

    def forward(self, batch):
        model = self.model
        sampled = model(batch).tanh().mean() - model.score_h(batch[:, 1:], batch[:, ::2]).tanh().mean()
        if getattr(model, "sparse", False):
            return sampled
        binary = kk.losses.binary_cross_entropy(model, batch[:, 1:], self.known, "head")
        return sampled + binary + kk.losses.cross_entropy(model, batch) + model.penalty(batch)


def check_data_parallel_training_equals_one_process(patch):
    known, processes = kk.KnownTriples(random_triples(300)), dist.get_world_size()
    for setting in [*kk.models.MODELS, "TransE-sparse"]:
        alone = Objective(make_model(setting), known)
        parallel, batches = DistributedDataParallel(copy.deepcopy(alone)), random_triples(36).split(18)
        for objective, own in ((alone, slice(None)), (parallel, slice(dist.get_rank(), None, processes))):
            optimizer = torch.optim.SGD(objective.parameters(), lr=0.1)
            for batch in batches:
                optimizer.zero_grad()
                objective(batch[own]).backward()
                optimizer.step()
                # Each process's sparse gradient has the rows of all.
                getattr(objective, "module", objective).model.post_parameter_update()
        assert_close(parallel.module.state_dict(), alone.state_dict())


CHECKS = {name: check for name, check in list(globals().items()) if name.startswith("check_")}

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        with pytest.MonkeyPatch.context() as patch:
            check(patch)
        dist.barrier()
        if dist.get_rank() == 0:
            print(name, flush=True)
    # DDP's cycles hold the group too.
    gc.collect()
    dist.destroy_process_group()
