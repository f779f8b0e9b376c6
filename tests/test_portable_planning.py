"""The portable kernel's tiles, and the small products for which it is chosen. No GPU is needed."""

import itertools

import pytest
from hopper_cases import H100

from unigemm import GemmSpec, Refusal
from unigemm.absent import AbsentDevice
from unigemm.dtypes import OPERANDS
from unigemm.lowering.search import search
from unigemm.plugins import registry
from unigemm_triton import tiles

CARDS = registry().architectures()


@pytest.mark.parametrize("arch", CARDS)
def test_no_scale_changes_within_a_step(arch):
    sizes = (1, 80, 512), (40, 80, 320), (40, 33, 323), (600, 700, 1024), (4096, 4096, 4096)
    for dtype, (m, n, k), group in itertools.product(OPERANDS, sizes, (32, 64, 96, 128)):
        for scales in {"a_block": (1, group)}, {"b_block": (group, 1)}:
            tile = tiles.choose(GemmSpec(m, n, k, a=dtype, **scales), CARDS[arch])
            assert isinstance(tile, Refusal) or group % tile.k == 0, (dtype, m, n, k, scales)


@pytest.mark.parametrize(
    ("spec", "chosen"),
    [
        ("m=64 n=64 k=64 a=float16", True),
        ("m=512 n=512 k=512 a=float16", True),
        ("m=333 n=777 k=555 a=float16", True),
        ("m=440 n=1232 k=424 a=bfloat16", False),
        ("m=64 n=64 k=64 a=float32", True),
        ("m=8 n=2392 k=72 a=float32", False),
        ("m=8 n=1785 k=196 a=float32", False),
        ("m=5 n=112 k=504 a=float32", True),
        ("m=1 n=1232 k=1440 a=float32", False),
        ("m=416 n=512 k=64 a=float32", False),
        ("m=4 n=8 k=500000 a=float32", False),
        ("m=4 n=16 k=4096 batch=528 a=float32", False),
        ("m=33 n=650 k=774 a=bfloat16", True),
        ("m=33 n=740 k=2568 a=bfloat16 b=bfloat16:740,1", False),
        ("m=2 n=525 k=770 a=bfloat16", False),
        ("m=135 n=5824 k=48 a=float8_e4m3fn d=bfloat16", False),
    ],
)
def test_it_is_chosen_only_where_it_is_quickest(spec, chosen):
    assert search(GemmSpec.parse(spec), AbsentDevice(H100)).best.offer.kernel.startswith("portable") == chosen


def test_scattered_float32_is_not_rated_like_lines():
    specs = GemmSpec(8, 64, 2048, a="float32"), GemmSpec(8, 64, 2048, a="float32:40000,16", b="float32:16,40000")
    in_lines, scattered = (tiles.estimate_us(spec, tiles.choose(spec, H100), H100) for spec in specs)
    assert scattered > 2 * in_lines
