"""What is planned for dense products on Hopper. Neither a GPU nor Triton is needed."""

import numpy as np
import pytest
from dense_cases import BLOCKS, FLOAT32_SPECS, FP8_SPECS, ROWS, THREE, TWO, variants
from hopper_cases import FP8, H100

from unigemm import GemmSpec
from unigemm.absent import AbsentDevice
from unigemm.lowering.search import search
from unigemm.spec import D
from unigemm_cublaslt.hardware import TYPICAL_CARDS
from unigemm_triton.hopper.dense import panels
from unigemm_triton.hopper.dense.offers import offers


def route(spec, hardware=H100):
    return search(spec, AbsentDevice(hardware)).best


@pytest.mark.parametrize(
    ("spec", "kernel"),
    [
        (GemmSpec(4096, 4096, 4096), "3 x bf16"),
        (GemmSpec(3001, 2999, 1001, a="float32:1,3001@4", c="float32", activation="silu"), "3 x bf16"),
        (GemmSpec(1024, 1024, 1024, batch=16), "3 x bf16"),
        (GemmSpec(4096, 4096, 4096, precision="normwise"), "2 x f16"),
        (GemmSpec(4096, 4096, 256, precision="normwise"), "3 x bf16"),
        (GemmSpec(3840, 4096, 4096, **ROWS), "fp8"),
        (GemmSpec(3839, 4096, 4096, **BLOCKS), "fp8"),
    ],
    ids=str,
)
def test_large_products_are_taken_as_they_are(spec, kernel):
    found = route(spec)
    assert found.offer.kernel.startswith(f"hopper dense {kernel}") and not found.steps


@pytest.mark.parametrize(
    "spec",
    [
        GemmSpec(512, 512, 512),
        GemmSpec(64, 8192, 8192),
        GemmSpec(256, 256, 16384, precision="normwise"),
        GemmSpec(8192, 8192, 64),
        GemmSpec(48, 400, 1536, batch=64),
        GemmSpec(4096, 4096, 4096, precision="fast"),
        GemmSpec(4096, 4096, 4096, d="float64"),
        GemmSpec(4096, 4096, 4096, groups=4),
        GemmSpec(8192, 8192, 8192, a=FP8, d="bfloat16"),
        GemmSpec(8192, 8192, 8192, **ROWS, precision="fast"),
    ],
    ids=str,
)
def test_others_are_left_to_other_kernels(spec):
    assert "hopper dense" not in route(spec).offer.kernel


def test_two_parts_are_never_offered_for_full_precision():
    assert TWO not in variants(GemmSpec(4096, 4096, 4096))


@pytest.mark.parametrize("card", [TYPICAL_CARDS[0], TYPICAL_CARDS[-1], H100._replace(model="NVIDIA H20-3e")])
def test_other_cards_keep_native_float32(card):
    assert route(GemmSpec(4096, 4096, 4096), card).backend == "cublaslt"


@pytest.mark.parametrize("spec", [*FP8_SPECS.values(), *FLOAT32_SPECS.values()], ids=str)
def test_tested_specs_are_offered(spec):
    assert offers(spec, AbsentDevice(H100))


@pytest.mark.parametrize(
    "changes",
    [
        {"a": f"{FP8}@8"},
        {"b": f"{FP8}:512,1"},
        {"a_block": (1, 64)},
        {"b_block": (128, 1)},
        {"b_scale": "bfloat16"},
        {"d": FP8},
        {"d": "bfloat16:1,512"},
        {"out_scale": "float32"},
        {"batch": 2, "a": f"{FP8}:262160,512,1"},
    ],
    ids=str,
)
def test_what_the_kernel_cannot_read_is_refused(changes):
    assert not offers(GemmSpec(512, 512, 512, **BLOCKS | changes), AbsentDevice(H100))


@pytest.mark.parametrize("m", [3840, 3839])
@pytest.mark.parametrize("a_scale", ["float32", "float32:1,3840", "float32:1,3841", "float32:70,2@4"])
def test_scales_of_a_are_read_where_they_lie(m, a_scale):
    best = route(GemmSpec(m, 4096, 4096, **BLOCKS, a_scale=a_scale))
    assert best.offer.kernel.startswith("hopper dense") and not best.steps and not best.offer.workspace_bytes
    in_whole_vectors = (m, a_scale) == (3840, "float32:1,3840")
    assert variants(best.spec)[best.offer.kernel].a_scales_copied == in_whole_vectors


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 8192, 8192, 8192),
        (1, 30000, 30001, 30002),
        (1, 10**6, 300, 4096),
        (1, 700, 900, 2**18),
        (9999,) + (512,) * 3,
    ],
)
def test_scratch_is_bounded(sizes):
    batch, *shape = sizes
    found = offers(GemmSpec(*shape, batch=batch, precision="normwise"), AbsentDevice(H100))
    assert found and all(0 < offer.workspace_bytes <= 1 << 30 for offer in found)


@pytest.mark.parametrize("name", [TWO, THREE])
@pytest.mark.parametrize(
    ("batch", "m", "n"), [(1, 1500, 1300), (1, 3000, 10), (1, 10, 3000), (9, 90, 110), (2, 700, 700)]
)
def test_panels_cover_the_result_once(monkeypatch, name, batch, m, n):
    monkeypatch.setattr(panels, "MOST_BYTES", 2 << 20)
    spec = GemmSpec(m, n, 600, batch=batch, precision="normwise")
    cut, written = panels.Panels(spec, variants(spec)[name]), np.zeros(spec.d.size, "float32")
    for panel, offsets in cut:
        np.ndarray(panel.d.shape, "float32", written, offsets[D], [4 * stride for stride in panel.d.strides])[...] += 1
    assert np.prod(cut.counts) > 1 and cut.b.end <= 2 << 20
    assert (written == 1).all()


@pytest.mark.parametrize("types", ["a=float32", "a=float8_e4m3fn a_block=[1,-1] b_block=[-1,1] d=bfloat16"])
@pytest.mark.parametrize("groups", [0, 1, 4])
def test_no_grouped_product_is_offered(types, groups):
    spec = GemmSpec.parse(f"m=4096 n=4096 k=4096 groups={groups} {types}")
    assert offers(spec, AbsentDevice(H100)) == []
