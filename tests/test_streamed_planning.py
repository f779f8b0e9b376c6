"""What is planned of the streamed kernel. Neither a GPU nor Triton is needed."""

import itertools

import pytest
from hopper_cases import FP8, H100
from streamed_cases import FORMATS, KINDS, schedules_of, streamed_spec

from unigemm import GemmSpec
from unigemm.absent import AbsentDevice
from unigemm.layout import ceil_div, round_up
from unigemm.lowering.search import search
from unigemm_triton.hopper.streamed.offers import offers
from unigemm_triton.hopper.streamed.schedule import stages_for
from unigemm_triton.hopper.streamed.support import formats_for


def route(spec):
    return search(spec, AbsentDevice(H100)).best


@pytest.mark.parametrize("units", [4, 16, 114, 132])
@pytest.mark.parametrize("kind", KINDS)
def test_schedules_cover_the_product_and_fit_the_gpu(kind, units):
    sizes = itertools.product((1, 17, 33, 128), (1, 200, 4096, 50257), (128, 384, 8192), (None, 1, 50))
    for m, n, k, groups in sizes:
        found = schedules_of(streamed_spec(m, n, k, groups=groups, **KINDS[kind]), H100._replace(units=units))
        assert 0 < len(found) == len({schedule.variant.name for schedule in found})
        for variant, items, column_blocks, width, blocks, _ in found:
            assert width <= variant.columns and column_blocks <= n <= column_blocks * width
            assert items >= ceil_div(m, variant.tokens) * column_blocks
            assert 0 < blocks <= items if variant.split == 1 else blocks == items * variant.split <= units
            room, stages = variant.staging_at, stages_for(variant, width)
            assert 2 <= stages <= room // (variant.boxes * 128 * (round_up(width, 8) + variant.tokens))
            assert variant.split == 1 or 4 * variant.tokens * variant.columns <= room  # for the parked sums


def test_no_offsets_make_more_items_than_are_launched():
    m, groups = 70, 2
    for schedule in schedules_of(streamed_spec(m, 64, 64, groups=groups)):
        cuts = itertools.combinations_with_replacement(range(m + 1), groups)
        tokens = schedule.variant.tokens
        most = max(sum(ceil_div(rows, tokens) for rows in (x, y - x, m - y)) for x, y in cuts)
        assert most <= schedule.items


@pytest.mark.parametrize("m", [1, 16])
@pytest.mark.parametrize("n", [4096, 6144])
@pytest.mark.parametrize("name", [name for name in FORMATS if "row-major" not in name])
def test_layers_run_as_they_are(name, n, m):
    found = route(streamed_spec(m, n, 4096, **FORMATS[name]))
    assert found.offer.kernel.startswith("streamed")
    assert found.steps == ()


@pytest.mark.parametrize("m", [1, 256, 8192])
@pytest.mark.parametrize("name", FORMATS)
def test_experts_run_as_they_are(name, m):
    found = route(streamed_spec(m, 1536, 4096, groups=64, **FORMATS[name]))
    assert found.offer.kernel.startswith("streamed")
    assert found.steps == ()


@pytest.mark.parametrize("changes", [{"m": 64}, {"m": 16, "row_major": True}])
def test_close_cases_are_left_to_cublaslt_while_the_weights_fit_in_l2(changes):
    assert route(streamed_spec(n=4096, k=4096, **changes)).backend == "cublaslt"
    assert route(streamed_spec(n=16384, k=3072, **changes)).offer.kernel.startswith("streamed")


def test_every_multiprocessor_reads_weights():
    assert {schedules_of(streamed_spec(16, n, 4096))[0].blocks for n in (4096, 6144, 28672)} == {H100.units}


@pytest.mark.parametrize("groups", [None, 64])
def test_all_m_share_a_few_kernels(groups):
    found = (
        schedules_of(streamed_spec(m, 4096, 4096, groups=groups)) for m in (*range(1, 200), *range(200, 20000, 97))
    )
    assert len({schedules[0].variant for schedules in found if schedules}) <= 8


@pytest.mark.parametrize(
    "text",
    [
        *("a=float32", "a=int8", "a=float16 b=bfloat16", f"a=bfloat16 b={FP8}", f"a={FP8} b={FP8}:64,1"),
        *("a=float16@2", "a=float16:1,16", "a=float16:260,1", "a=float16 b=float16:1,260", "a=float16 b=float16:1,0"),
        *("a=float16 c=float16", "a=float16 out_factor=2", "a=float16 d=float16:1,16", f"a=float16 d={FP8}"),
        *(f"a={FP8} a_block=[1,128]", f"a={FP8} b_block=[-1,2]", f"a={FP8} a_zero=float32", "a=float16 batch=2"),
        *("a=float16 groups=2 offsets=int64", "a=float16 groups=2 offsets=int32:0,2", "a=float16 groups=0"),
        *("a=float16 groups=2 b=float16:16392,1,256", "a=float16 groups=2 b=float16:-16384,1,256"),
    ],
)
def test_what_it_does_not_take(text):
    assert formats_for(GemmSpec.parse(f"m=16 n=64 k=256 {text}")) is None


def test_row_major_experts_must_end_with_a_stage():
    assert formats_for(streamed_spec(16, 64, 256, groups=2, row_major=True))
    assert formats_for(streamed_spec(16, 64, 272, groups=2, row_major=True)) is None


def test_many_tokens_and_other_gpus_get_no_offer():
    assert offers(streamed_spec(128, 4096, 4096), AbsentDevice(H100))
    assert not offers(streamed_spec(129, 4096, 4096), AbsentDevice(H100))
    assert not offers(streamed_spec(16, 4096, 4096), AbsentDevice(H100._replace(arch="sm_100")))
