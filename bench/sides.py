"""Who does a job: kge_kernels and its peers, behind one set of methods."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from pykeen.evaluation.evaluator import create_sparse_positive_filter_, filter_scores_
from pykeen.evaluation.ranks import Ranks
from torch import Tensor
from torch.nn import functional

import kge_kernels as kk
from bench.expert import jobs as expert_jobs
from bench.expert import tricks
from bench.expert.base import Folded
from bench.expert.model import ExpertModel
from bench.measure import waits


class Unsupported(Exception):
    """This side has no way to do the job."""


class Side:
    """``source`` is the PyKEEN model that holds the weights; ``known`` are the triples to filter."""

    def __init__(self, source: Any, known: Tensor) -> None:
        self.source, self.known = source, known
        self.model: Any = source
        self.parameters: list[Tensor] = list(source.parameters())

    @property
    def least_batch(self) -> int:
        """A training BatchNorm refuses a batch of one."""
        return 2 if getattr(self.model, "training", False) else 1

    def context(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """Afterwards the model is in eval mode again, with the BatchNorm statistics that it had."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        self.model.train(training)
        yield
        self.model.eval()
        for buffer, values in buffers:
            buffer.copy_(values)

    def launcher(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """What is timed in place of ``call``."""
        return call

    def score_t(self, hr: Tensor, tails: Tensor | None = None) -> Tensor:
        return self.model.score_t(hr, tails=tails)

    def score_h(self, rt: Tensor) -> Tensor:
        return self.model.score_h(rt)

    def score_hrt(self, hrt: Tensor) -> Tensor:
        return self.model.score_hrt(hrt)

    def interaction(self, h: Any, r: Any, t: Any, *, target: str | None) -> Tensor:
        """``target`` is the side that holds all entities, if one does."""
        return self.model.interaction(h, r, t)

    def interaction_cross_entropy(self, h: Any, r: Any, t: Any, true: Tensor) -> Tensor:
        loss = functional.cross_entropy(self.interaction(h, r, t, target="tail"), true)
        loss.backward()
        return loss

    def loss(self, triples: Tensor) -> Tensor:
        return functional.cross_entropy(self.score_t(triples[:, :2]), triples[:, 2])

    def rank(self, triples: Tensor) -> tuple[float, float]:
        """The filtered mean ranks of heads and of tails."""
        raise NotImplementedError

    def topk(self, hr: Tensor, k: int) -> Tensor:
        """The k best scores. The ids are found too."""
        raise NotImplementedError

    def cross_entropy(self, triples: Tensor) -> Tensor:
        """The mean 1-vs-all loss, after its backward pass."""
        loss = self.loss(triples)
        loss.backward()
        return loss

    def binary_loss(self, hr: Tensor) -> Callable[[], Tensor]:
        """The mean binary loss against the known tails. Their labels are made before it is called."""
        labels = torch.zeros(len(hr), self.source.num_entities, device=hr.device)
        for row, pair in zip(labels, hr, strict=True):
            row[self.known[(self.known[:, :2] == pair).all(1), 2]] = 1
        return lambda: functional.binary_cross_entropy_with_logits(self.score_t(hr), labels)


class PyKEEN(Side):
    slice_size: int | None = None

    def score_t(self, hr: Tensor, tails: Tensor | None = None) -> Tensor:
        return self.model.score_t(hr, tails=tails, slice_size=self.slice_size if tails is None else None)

    def score_h(self, rt: Tensor) -> Tensor:
        return self.model.score_h(rt, slice_size=self.slice_size)

    def interaction(self, h: Any, r: Any, t: Any, *, target: str | None) -> Tensor:
        return self.model.interaction.score(h, r, t, slice_size=self.slice_size, slice_dim=1)

    def rank(self, triples: Tensor) -> tuple[float, float]:
        """The evaluator's steps for one batch. Its fixed costs stay out, as a sample would multiply them."""
        means, same_relation = [], None
        for target, column in (("head", 0), ("tail", 2)):
            scores = self.model.predict(triples, target=target, slice_size=self.slice_size)
            answers = torch.arange(len(triples), device=triples.device), triples[:, column]
            true = scores[answers]
            known, same_relation = create_sparse_positive_filter_(triples, self.known, same_relation, column)
            filter_scores_(scores, known)[answers] = true
            means.append(float(Ranks.from_scores(true[:, None], scores).realistic.double().mean()))
        return means[0], means[1]

    def topk(self, hr: Tensor, k: int) -> Tensor:
        return self.score_t(hr).topk(k).values


class Ours(Side):
    def __init__(self, source: Any, known: Tensor) -> None:
        super().__init__(source, known)
        self.model = kk.pykeen.convert(source)
        self.parameters = list(self.model.parameters())

    @cached_property
    def index(self) -> kk.KnownTriples:
        return kk.KnownTriples(self.known)

    def rank(self, triples: Tensor) -> tuple[float, float]:
        metrics = kk.evaluate(self.model, triples, known=self.index, progress=False)
        return metrics.head.mean_rank, metrics.tail.mean_rank

    def topk(self, hr: Tensor, k: int) -> Tensor:
        return kk.topk(self.model, hr, k, progress=False)[0]

    def loss(self, triples: Tensor) -> Tensor:
        return kk.losses.cross_entropy(self.model, triples)

    def binary_loss(self, hr: Tensor) -> Callable[[], Tensor]:
        return partial(kk.losses.binary_cross_entropy, self.model, hr, self.index)


class _Traced(Ours):
    """Ranking and top-k are eager drivers, so they have no such side."""

    def rank(self, triples: Tensor) -> tuple[float, float]:
        raise Unsupported("evaluate is an eager driver")

    def topk(self, hr: Tensor, k: int) -> Tensor:
        raise Unsupported("topk is an eager driver")


class Compiled(_Traced):
    """Ours under ``torch.compile``."""

    def __init__(self, source: Any, known: Tensor) -> None:
        super().__init__(source, known)
        torch.compiler.reset()
        for name in ("score_t", "score_h", "score_hrt", "interaction", "loss"):
            setattr(self, name, torch.compile(getattr(self, name), fullgraph=True))


class Op(_Traced):
    """The interaction's named op, on our model's tables."""

    def __init__(self, source: Any, known: Tensor) -> None:
        if type(source).__name__ == "PairRE":
            raise Unsupported("the op does not normalise entities, as the model does")
        super().__init__(source, known)
        model, interaction = self.model, self.model.interaction
        self.op = getattr(torch.ops.kge_kernels, type(source).__name__.lower())
        (entities,) = model.entity_rows(None)
        rows = [*model.role(entities, True), *model.relation_rows(known[:1, 1]), *model.role(entities, False)]
        names = [argument.name for argument in self.op.default._schema.arguments]
        self.tables = [x.table for x in rows] + [kk.nn.op_weights(interaction)] * ("weights" in names)
        self.scalars = {name: getattr(interaction, name) for name in ("p", "power_norm") if name in names}

    def score_t(self, hr: Tensor, tails: Tensor | None = None) -> Tensor:
        return self.op(*self.tables, hr[:, :1], hr[:, 1:], tails, **self.scalars)

    def score_h(self, rt: Tensor) -> Tensor:
        return self.op(*self.tables, None, rt[:, :1], rt[:, 1:], **self.scalars)

    def score_hrt(self, hrt: Tensor) -> Tensor:
        return self.op(*self.tables, *hrt.unbind(1), **self.scalars).unsqueeze(1)

    def interaction(self, h: Any, r: Any, t: Any, *, target: str | None) -> Tensor:
        raise Unsupported("the op takes tables and ids")

    loss = Side.loss


class _Replayed(Side):
    def launcher(self, call: Callable[[], Any]) -> Callable[[], Any]:
        if not self.known.is_cuda:
            raise Unsupported("a CUDA graph needs a GPU")
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self.warm_up(call)
        with torch.cuda.graph(graph, stream=stream):
            result = call().detach()
        grads = [parameter.grad for parameter in self.parameters]

        def replay() -> Tensor:
            graph.replay()
            for parameter, grad in zip(self.parameters, grads, strict=True):
                parameter.grad = grad
            return result

        return replay

    def warm_up(self, call: Callable[[], Any]) -> None:
        call()


class Graphed(_Replayed, _Traced):
    """Ours, replayed from a CUDA graph."""


class Accelerated(PyKEEN):
    """The PyKEEN model after ``kk.pykeen.accelerate``."""

    def __init__(self, source: Any, known: Tensor) -> None:
        super().__init__(kk.pykeen.accelerate(copy.deepcopy(source)), known)


class Expert(Side):
    def __init__(self, source: Any, known: Tensor, allowed: Iterable[str] = ()) -> None:
        super().__init__(source, known)
        self.model = ExpertModel(source)
        self.tricks = set(allowed)

    def context(self) -> contextlib.AbstractContextManager[None]:
        return tricks.using(self.tricks)

    def interaction(self, h: Any, r: Any, t: Any, *, target: str | None) -> Tensor:
        if target is None:
            return self.model.gathered_pairs(h, r, t)
        return expert_jobs.scores(self.model.gathered_sweep(h, r, t, target))

    def interaction_cross_entropy(self, h: Any, r: Any, t: Any, true: Tensor) -> Tensor:
        return expert_jobs.cross_entropy(self.model.gathered_sweep(h, r, t, "tail"), true)

    @cached_property
    def answers(self) -> tuple[expert_jobs.Answers, expert_jobs.Answers]:
        h, r, t = self.known.T
        size = self.source.num_entities
        return expert_jobs.Answers(t, r, h, size), expert_jobs.Answers(h, r, t, size)

    def rank(self, triples: Tensor) -> tuple[float, float]:
        h, r, t = triples.T
        heads = expert_jobs.ranks(self.model.heads, t, r, h, self.answers[0])
        tails = expert_jobs.ranks(self.model.tails, h, r, t, self.answers[1])
        return float(heads.mean()), float(tails.mean())

    def topk(self, hr: Tensor, k: int) -> Tensor:
        return expert_jobs.topk(self.model.tails(*hr.T.contiguous()), k)[0]

    def cross_entropy(self, triples: Tensor) -> Tensor:
        h, r, t = triples.T.contiguous()
        return expert_jobs.cross_entropy(self.model.tails(h, r), t)


class GraphedExpert(_Replayed, Expert):
    """The expert, replayed from a CUDA graph in the jobs in which we are."""

    def rank(self, triples: Tensor) -> tuple[float, float]:
        raise Unsupported("ranking waits for its result")

    def topk(self, hr: Tensor, k: int) -> Tensor:
        raise Unsupported("ours has no graph to compare with")

    def warm_up(self, call: Callable[[], Any]) -> None:
        """Sharing reads the ids, which a graph cannot. It is given up where it does."""
        if waits(call):
            self.tricks.discard("sharing")
            if waits(call):
                raise Unsupported("the expert waits for the GPU here")


class Faiss(Expert):
    """``IndexFlat`` on the expert's folded queries. Building the index is not timed."""

    @cached_property
    def index(self) -> Any:
        formulas = self.model.formulas
        table = formulas.entities[0].detach()
        plain = (
            isinstance(formulas, Folded)
            and type(formulas).tails is Folded.tails
            and len(formulas.entities) == 1
        )
        if not (plain and table.is_cpu and table.dtype == torch.float32):
            raise Unsupported("IndexFlat needs a float32 dot, L2 or L1 search on the CPU")
        try:
            import faiss
        except ImportError as error:
            raise Unsupported("FAISS is not installed") from error
        faiss.omp_set_num_threads(torch.get_num_threads())
        metrics = {"dot": faiss.METRIC_INNER_PRODUCT, "l2": faiss.METRIC_L2, "l1": faiss.METRIC_L1}
        index = faiss.IndexFlat(table.shape[1], metrics[formulas.metric])
        index.add(table.numpy())
        return index

    def topk(self, hr: Tensor, k: int) -> Tensor:
        index, formulas = self.index, self.model.formulas
        h, r, _ = self.model.operands(*hr.T.contiguous())
        found = torch.from_numpy(index.search(formulas.tail_query(h, r).numpy(), k)[0])
        return {"dot": found, "l2": -found.sqrt(), "l1": -found}[formulas.metric]


SIDES: dict[str, Callable[[Any, Tensor], Side]] = {
    "ours": Ours,
    "expert": Expert,
    "pykeen": PyKEEN,
    "faiss": Faiss,
    "op": Op,
    "accelerated": Accelerated,
    "compiled": Compiled,
    "graphed": Graphed,
    "graphed_expert": GraphedExpert,
}
