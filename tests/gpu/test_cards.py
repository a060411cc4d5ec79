"""Which cards the kernels run on, and that each tensor gets the tiles of its own."""

import types

import pytest
import torch

launch = pytest.importorskip("kge_kernels.gpu.launch")
CARDS = {"H100": (9, 0), "RTX 5090": (12, 0), "V100": (7, 0), "T4": (7, 5)}
HOPPER, BLACKWELL, VOLTA, TURING = (torch.device("cuda", i) for i in range(len(CARDS)))


@pytest.fixture(autouse=True)
def cards(monkeypatch):
    def properties(device):
        name, (major, minor) = list(CARDS.items())[device.index]
        return types.SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=100)

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    caches = launch.card, launch.why_unsupported
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_tiles_follow_the_tensors_card():
    for device, table in [(HOPPER, launch.TILES), (BLACKWELL, launch.AMPERE_TILES)] * 2:
        like = types.SimpleNamespace(dtype=torch.float32, device=device)
        assert launch.choose_tile("triples", like) == table["triples"][0]
    assert launch.TILES["triples"] != launch.AMPERE_TILES["triples"]


def test_a_card_without_tensor_cores_multiplies_in_float32():
    assert launch.why_unsupported(TURING) is None
    precisions = [
        launch.dot_precision(types.SimpleNamespace(dtype=torch.float32, device=x)) for x in (TURING, HOPPER)
    ]
    assert precisions == ["ieee", "tf32x3"]


def test_an_old_card_is_named():
    assert launch.why_unsupported(HOPPER) is launch.why_unsupported(BLACKWELL) is None
    assert "cuda:2 (V100) has 7.0" in launch.why_unsupported(VOLTA)


def test_rocm_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "ROCm" in launch.why_unsupported(HOPPER)


def test_an_old_triton_is_named(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.5.1")
    assert "Triton 3.6 or newer, got 3.5.1" in launch.why_unsupported(HOPPER)
