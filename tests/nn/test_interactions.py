"""Every interaction module against its float64 reference."""

import copy
import pickle

import pytest
import torch

from kge_kernels import nn as kk_nn
from kge_kernels.ops import chunks
from tests.support.accuracy import assert_accurate
from tests.support.interaction_cases import (
    CASES,
    HEADS,
    LAYOUTS,
    MAIN,
    SIZES,
    TAILS,
    TRIPLES,
    each,
    representations,
)


def check(case, interaction, shapes, dtype=torch.float64, device="cpu", sizes=SIZES):
    sides = case.draw(interaction, shapes, dtype, device, sizes)
    scores = interaction(*representations(interaction, sides))
    assert scores.dtype == dtype
    case.check(interaction, sides, scores)


def test_the_table_has_every_interaction():
    exported = {getattr(kk_nn, name) for name in kk_nn.__all__ if name.endswith("Interaction")}
    wrappers = {case.cls for case in CASES if "base" in case.arguments}
    assert (
        exported - {kk_nn.Interaction, kk_nn.NormBasedInteraction} == {case.cls for case in MAIN} | wrappers
    )


@each(CASES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_values_and_gradients(case, dtype, fast_device):
    interaction = case.make(dtype, fast_device)
    for shapes in LAYOUTS.values():
        check(case, interaction, shapes, dtype, fast_device)


@each([case for case in MAIN if not case.cls.is_complex])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits(case, dtype, fast_device):
    interaction = case.make(dtype, fast_device)
    for shapes in LAYOUTS.values():
        check(case, interaction, shapes, dtype, fast_device)


@each(MAIN)
def test_every_back_end(case, device):
    interaction = case.make(torch.float32, device)
    for shapes in (TRIPLES, ((1, 7), (2, 1), (2, 1))):
        check(case, interaction, shapes, torch.float32, device)


@each(CASES)
def test_any_broadcast(case):
    interaction = case.make()
    for shapes in [
        ((), (), ()),
        ((), (), (4,)),
        ((4,), (), (4,)),
        ((1,), (4,), (4,)),
        ((3, 1), (1, 1), (1, 4)),
        ((5, 1), (), (2,)),
        ((2, 1, 1), (1, 3, 1), (1, 1, 4)),
        ((4, 1, 2), (3, 1), (3, 1)),
        ((1, 3), (1, 3), (4, 3)),
        ((2, 1, 1), (1, 3, 1), (2, 1, 4)),
    ]:
        check(case, interaction, shapes)


@each(["transd", "conve", "ntn", "transr", "boxe", "crosse", "mure"])
def test_the_parts_of_a_representation_broadcast_too(case):
    interaction = case.make()
    for shapes in LAYOUTS.values():
        sides, single = case.draw(interaction, shapes), case.draw(interaction, [(1,)] * 3)
        for side, other in zip(sides[1:], single[1:], strict=True):
            side[1:] = other[1:]
        case.check(interaction, sides, interaction(*representations(interaction, sides)))


@each(CASES)
def test_work_cut_into_chunks(case, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 250)
    interaction = case.make()
    for shapes in LAYOUTS.values():
        check(case, interaction, shapes)


@each(["hole", "transd", "transr"])
@pytest.mark.parametrize(("d", "e"), [(1, 1), (2, 5), (7, 7), (301, 2)])
def test_other_dimensions(case, d, e):
    interaction = case.make()
    for shapes in (TRIPLES, TAILS, HEADS):
        check(case, interaction, shapes, sizes={"d": d, "e": e})


@each(["ermlpe", "conve", "conve-channels", "conve-plain", "hole", "proje"])
def test_large_batches(case):
    """They rearrange the work."""
    check(case, case.make(), [(1100,)] * 3)


@each(MAIN)
def test_scoring_methods(case):
    interaction = case.make()
    for method, shapes in {
        "score": TAILS,
        "score_hrt": ((4, 1), (4, 1), (4, 1)),
        "score_t": TAILS,
        "score_h": HEADS,
        "score_r": LAYOUTS["relations"],
    }.items():
        sides = case.draw(interaction, shapes)
        expected = case.formula(interaction, sides, torch.float64)[0]
        if method != "score":
            sides = [[x.flatten(0, 1) for x in side] for side in sides]
        options = {} if method == "score_hrt" else {"slice_size": 2}
        scores = getattr(interaction, method)(*representations(interaction, sides), **options)
        assert_accurate(scores, expected, expected, method)


@each(CASES)
def test_empty_batches(case):
    interaction = case.make()
    for shapes in [
        ((0,), (0,), (0,)),
        ((0, 1), (0, 1), (1, 3)),
        ((1, 3), (0, 1), (0, 1)),
        ((2, 1), (2, 1), (1, 0)),
        ((2, 0), (2, 1), (2, 1)),
    ]:
        sides = case.draw(interaction, shapes)
        scores = interaction(*representations(interaction, sides))
        assert scores.shape == torch.broadcast_shapes(*shapes)
        scores.sum().backward()
        assert not any(x.grad.any() for side in sides for x in side)


@each(MAIN)
def test_strided_inputs_are_read_and_left_as_they_are(case):
    interaction = case.make()
    for shapes in (TRIPLES, HEADS, TAILS):
        sides = case.draw(interaction, shapes)
        before = copy.deepcopy(sides)
        parts = [(x,) if torch.is_tensor(x) else x for x in representations(interaction, sides)]
        strided = [[torch.stack([x, x], -1)[..., 1] for x in side] for side in parts]
        case.check(interaction, sides, interaction(*strided))
        interaction(*parts).sum().backward()
        torch.testing.assert_close(sides, before, rtol=0, atol=0)


@each(CASES)
def test_nan_spoils_only_its_own_scores(case):
    interaction = case.make()
    for shapes in (TRIPLES, HEADS, TAILS):
        sides = case.draw(interaction, shapes)
        with torch.no_grad():
            sides[0][0].view(-1)[0] = sides[2][0].view(-1)[-1] = torch.nan
            expected = case.formula(interaction, sides, torch.float64)[0]
            assert_accurate(interaction(*representations(interaction, sides)), expected, expected)


@each(MAIN)
def test_pickling(case):
    interaction = case.make()
    inputs = representations(interaction, case.draw(interaction, TRIPLES))
    assert torch.equal(pickle.loads(pickle.dumps(interaction))(*inputs), interaction(*inputs))


@each(CASES)
def test_autocast_and_inference_mode(case, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 2000)
    interaction = case.make(torch.float32)
    for shapes in (TRIPLES, HEADS, TAILS):
        inputs = representations(interaction, case.draw(interaction, shapes, torch.float32))
        expected = interaction(*inputs)
        with torch.inference_mode():
            torch.testing.assert_close(interaction(*inputs), expected)
        with torch.autocast("cpu", torch.bfloat16):
            scores = interaction(*inputs)
        scores.sum().backward()
        # Only torch's own layers run in bfloat16.
        torch.testing.assert_close(scores, expected, rtol=0, atol=0.03 * expected.abs().max().item())
