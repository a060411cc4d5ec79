"""Run with a release, and a file name: writes what a user of that release would have stored."""

import gzip
import io
import sys

import torch

import kge_kernels as kk

ENTITIES, RELATIONS, DIM = 5, 2, 4
HRT = torch.tensor([[0, 0, 1], [1, 1, 4], [3, 0, 2], [4, 1, 4]])
SETTINGS = [(name, {}) for name in kk.models.MODELS] + [
    ("SimplE", {"clamp_score": 0.3, "inverse_relations": True}),
    ("NTN", {"non_linearity": torch.nn.LeakyReLU(0.2), "regularizer": "n3"}),
    ("RGCN", {"decomposition": "block", "interaction": "TransR", "interaction_kwargs": {"p": 2}}),
]
ARGUMENTS = {
    "ConvE": {"output_channels": 2, "kernel_height": 2, "kernel_width": 2},
    "ConvKB": {"num_filters": 2},
    "RGCN": {"triples": HRT},
    **dict.fromkeys(["ComplExLiteral", "DistMultLiteral"], {"literals": torch.arange(10.0).view(5, 2) / 9}),  # noqa: RUF024
}


def model_scores(model):
    pairs = model.score_t(HRT[:, :2]), model.score_h(HRT[:, 1:]), model.score_r(HRT[:, ::2])
    return torch.cat([model(HRT), *pairs, model.penalty(HRT).expand(len(HRT), 1)], 1).detach()


def interaction_scores(interaction):
    def side(shapes, seed):
        sizes = {"d": DIM, "e": DIM, "f": DIM, "k": 4, "s": 1}
        shapes = [(3, *[sizes[letter] for letter in letters]) for letters in shapes]
        parts = [
            (seed + i + torch.arange(torch.Size(shape).numel())).sin().view(shape) + 1.1
            for i, shape in enumerate(shapes)
        ]
        parts = [torch.complex(x, x.flip(1)) for x in parts] if interaction.is_complex else parts
        return parts[0] if len(parts) == 1 else tuple(parts)

    shapes = interaction.head_shape, interaction.relation_shape, interaction.tail_shape
    return interaction(*map(side, shapes, (0, 10, 20))).detach()


def interactions():
    nn = kk.nn
    yield from (cls(p=2) for cls in (nn.LineaREInteraction, nn.MuREInteraction, nn.PairREInteraction))
    yield from (nn.BoxEInteraction(), nn.CPInteraction(), nn.DistMAInteraction(), nn.QuatEInteraction())
    yield from (
        nn.RotatEInteraction(),
        nn.SimplEInteraction(),
        nn.TorusEInteraction(),
        nn.TransFInteraction(),
    )
    yield from (nn.TripleREInteraction(), nn.CrossEInteraction(DIM), nn.MultiLinearTuckerInteraction(DIM))
    yield nn.TransformerInteraction(DIM, num_layers=1, num_heads=2, dim_feedforward=4)
    yield nn.AutoSFInteraction([(0, 0, 1, 1), (1, 1, 0, -1)])
    yield nn.KG2EInteraction("el")
    yield nn.MonotonicAffineTransformationInteraction(nn.TransEInteraction(p=1), initial_scale=2.0)
    yield nn.DirectionAverageInteraction("DistMult")


def main(path):
    torch.manual_seed(0)
    stored = {"models": [], "interactions": [], "known": kk.KnownTriples(HRT)}
    kk.rank(kk.models.UM(ENTITIES, RELATIONS), HRT, "relation", stored["known"])
    for name, options in SETTINGS:
        model = kk.models.MODELS[name](ENTITIES, RELATIONS, DIM, **ARGUMENTS.get(name, {}), **options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        kk.losses.cross_entropy(model, HRT).backward()
        optimizer.step()
        optimizer.zero_grad()
        model.post_parameter_update()
        torch.save({"config": model.config, "state": model.state_dict()}, weights := io.BytesIO())
        stored["models"].append((name, model.eval(), weights.getvalue(), model_scores(model)))
    stored["interactions"] = [(x.eval(), interaction_scores(x)) for x in interactions()]
    torch.save(stored, file := io.BytesIO())
    with gzip.open(path, "wb") as compressed:
        compressed.write(file.getvalue())


if __name__ == "__main__":
    main(sys.argv[1])
