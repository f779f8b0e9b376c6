"""What is planned for int4 weights on Hopper. Neither a GPU nor Triton is needed."""

import itertools

import pytest
from hopper_cases import FORMATS, FP8, H100, int4_spec, schedules_of, stacked_spec

from unigemm import GemmSpec
from unigemm.absent import AbsentDevice
from unigemm.layout import ArraySpec, ceil_div
from unigemm.lowering.search import search
from unigemm_triton.hopper.support import PACKING, record_for
from unigemm_triton.hopper.variants import SHARED_BYTES, TILE_COLUMNS


def route(spec):
    return search(spec.replace(packing=PACKING), AbsentDevice(H100)).best


@pytest.mark.parametrize("units", [16, 114, 132])
@pytest.mark.parametrize("name", FORMATS)
def test_schedules_cover_the_product_and_fit_the_gpu(name, units):
    for m, n, k in itertools.product((1, 17, 33, 129, 1000, 70000), (1, 200, 4096, 50264), (1, 300, 8192)):
        found = schedules_of(int4_spec(m, n, k, **FORMATS[name]), H100._replace(units=units))
        assert found
        for variant, token_blocks, height, column_blocks, share, extra, blocks, _ in found:
            tiles = ceil_div(n, TILE_COLUMNS)
            assert height <= min(m, variant.tokens) and token_blocks == ceil_div(m, height)
            assert 1 <= share <= share + (extra > 0) <= variant.block_tiles
            assert (column_blocks - 1) * share + extra < tiles <= column_blocks * share + extra
            assert blocks % variant.split == 0
            assert variant.parts == 1 or blocks >= token_blocks * column_blocks * variant.split
            assert variant.shared_bytes <= SHARED_BYTES[variant.resident]
            assert variant.stages % variant.ways == variant.stages % variant.token_fetchers == 0
        assert len({schedule.variant.name for schedule in found}) == len(found)


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (28672, 4096), (768, 4096), (2560, 8192), (50257, 768), (40, 100)])
@pytest.mark.parametrize("changes", [{}, {"precision": "fast"}, {"a": "bfloat16"}], ids=str)
def test_all_m_share_a_handful_of_kernels(changes, n, k):
    sizes = [*range(1, 70), *range(70, 300, 7), *range(300, 20000, 397), 10**6]
    assert len({schedules_of(int4_spec(m, n, k, **changes))[0].variant for m in sizes}) <= 6


def test_the_search_keeps_to_the_handful():
    for m in range(1, 600, 13):
        spec = int4_spec(m, 4096, 4096)
        assert route(spec).offer.kernel == schedules_of(spec)[0].variant.name


def test_only_fast_products_of_many_rows_fold_their_scales():
    def folds(m, **changes):
        return any(each.variant.scaling == "folded" for each in schedules_of(int4_spec(m, 4096, 4096, **changes))[:4])

    assert route(int4_spec(3840, 4096, 4096, precision="fast")).offer.kernel.endswith("folded")
    assert not folds(3840) and not folds(3840, precision="normwise") and not folds(16, precision="fast")
    assert not folds(3840, precision="fast", b_zero="int8")


@pytest.mark.parametrize("m", [1, 16, 200, 3840])
@pytest.mark.parametrize("name", FORMATS)
def test_layers_run_as_they_are(name, m):
    found = route(int4_spec(m, 4096, 4096, **FORMATS[name]))
    assert found.offer.kernel.startswith("hopper")
    assert found.steps == ()


@pytest.mark.parametrize("name", FORMATS)
def test_any_groups_run_as_they_are_on_two_kernels(name):
    specs = [int4_spec(m, 1536, 4096, groups=groups, **FORMATS[name]) for m in (2, 256, 8192) for groups in (8, 64)]
    routes = [route(spec) for spec in specs]
    assert {(found.offer.kernel.endswith("grouped"), found.steps) for found in routes} == {(True, ())}
    assert len({schedules_of(spec)[0].variant for spec in specs}) == 2


@pytest.mark.parametrize("sizes", [[0, 0, 0], [1, 1, 1], [193, 0, 193], [1, 385, 1], [600]])
def test_the_bound_on_a_grouped_product_s_blocks_holds(sizes):
    for beyond in 1, 193:
        schedule = schedules_of(int4_spec(sum(sizes) + beyond, 256, 256, groups=len(sizes)))[0]
        assert sum(ceil_div(size, schedule.variant.tokens) for size in (*sizes, beyond)) <= schedule.token_blocks


@pytest.mark.parametrize("m", [1, 16, 200])
@pytest.mark.parametrize("batch", [(8,), (2, 3)])
def test_batches_of_weights_are_never_repacked(batch, m):
    spec = stacked_spec(batch, m, 1024, 1024, "bfloat16")
    assert route(spec).steps == ()
    assert route(spec.replace(a=ArraySpec.dense("bfloat16", (m, 1024)).broadcast_to(spec.a.shape))).steps == ()
    rows_outermost = ArraySpec.dense("bfloat16", (m, *batch, 1024)).strides
    interleaved = ArraySpec.strided("bfloat16", spec.a.shape, (*rows_outermost[1:-1], rows_outermost[0], 1))
    assert route(spec.replace(a=interleaved)).steps == ("copy a to aligned rows",) * (m > 1)


@pytest.mark.parametrize(
    "text",
    [
        *("a=bfloat16 c=bfloat16", "a=float16:1,16", "a=bfloat16@2", "a=int8 d=float16", "a=float16 d=float8_e4m3fn"),
        *(f"a={FP8} a_block=[1,-1] a_scale=bfloat16", f"a={FP8} a_block=[3,-1]"),
    ],
)
def test_other_operands_are_rewritten_around_the_weights(text):
    found = route(GemmSpec.parse(f"m=16 n=4096 k=4096 b=int4 b_block=[128,1] {text}"))
    assert found.offer.kernel.startswith("hopper")
    assert len(found.steps) == 1


@pytest.mark.parametrize("text", ["a=float32", f"a={FP8} a_block=[1,128]"])
def test_what_the_kernel_cannot_take_is_repacked(text):
    assert route(GemmSpec.parse(f"m=16 n=4096 k=4096 b=int4 b_block=[128,1] {text}")).steps[0] == "repack b"


@pytest.mark.parametrize(
    "text",
    [
        "b=float4_e2m1fn",
        "b=int4 b_block=[16,1]",
        "b=int4 b_zero=float16",
        "b=int4 b_scale=float64",
        "b=int4 b_block=[-1,1] b_scale=float16:64,0,1",
    ],
)
def test_weights_that_stay_portable(text):
    spec = GemmSpec.parse(f"m=16 n=64 k=256 batch=2 a=float16 {text}")
    assert record_for(spec.right, H100) is None


def test_other_gpus_keep_the_portable_packing():
    weights = int4_spec(16, 4096, 4096).right
    assert record_for(weights, H100)
    assert record_for(weights, H100._replace(arch="sm_100")) is None
