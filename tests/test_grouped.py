"""Grouped products: `offsets=`."""

import pickle
import types

import numpy as np
import pytest
from oracle import assert_right, expected, host
from random_specs import random_spec

import unigemm
from unigemm import GemmProblem, GemmSpec, InvalidProblem, Offer, Quantized, Refusal
from unigemm.guards import GuardedResult
from unigemm.host_memory import host_view
from unigemm.lowering import by_group
from unigemm.plugins import find_device
from unigemm.spec import A, B, D
from unigemm.timing import cold_problems
from unigemm.workloads.describing import summary

FAMILIES = [
    "a=bfloat16 bias=bfloat16",
    "a=float16 activation=silu",
    "a=float8_e4m3fn a_block=[1,-1] b_block=[-1,1] d=bfloat16",
    "a=float8_e4m3fn a_block=[1,-1] b=int4 b_block=[128,1] b_scale=bfloat16 d=bfloat16 bias=bfloat16",
]


def test_a_worked_example(place):
    a = place.array([[1, 2], [3, 4], [5, 6], [7, 8]], "float32")
    b = place.array([[[1, 0], [0, 1]], [[9, 9], [9, 9]], [[0, 2], [2, 0]]], "float32")
    offsets, bias = place.array([1, 1, 3], "int32"), place.array([[10, 20], [0, 0], [30, 40]], "float32")
    for backend in place.backends:
        d = unigemm.matmul(a, b, offsets=offsets, bias=bias, backend=backend)
        assert host(d).tolist() == [[11, 22], [38, 46], [42, 50], [0, 0]]


@pytest.mark.parametrize("seed", range(40))
def test_random_problems_match_the_oracle(place, seed):
    spec = random_spec(seed, negative_strides=place.negative_strides, grouped=True)
    assert GemmSpec.parse(str(spec)) == spec
    problem = place.random(spec, seed, ["normal", "integers"][seed % 2])
    for backend in place.backends if seed % 4 < 2 else [None]:
        result = unigemm.run(problem, backend=backend)
        assert_right(problem, result)
        assert unigemm.verify(problem, result).verdict != "failed"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "offsets", [[0, 0, 0, 0], [70, 70, 70, 70], [0, 0, 0, 70], [1, 2, 3, 4], [16, 16, 49, 69]], ids=str
)
def test_empty_groups_and_rows_beyond_the_last(place, family, offsets):
    problem = place.random(GemmSpec.parse(f"m=70 n=64 k=256 groups=4 {family}"))
    out = place.array(np.full((70, 64), np.nan), problem.spec.d.dtype)
    problem = problem.replace(offsets=place.array(offsets, "int32"), out=out)
    planned = unigemm.plan(problem)
    assert_right(problem, planned())
    assert planned.steps == ()
    assert not host(out)[offsets[-1] :].any()


@pytest.mark.parametrize("groups", [0, 127, 128, 300])
def test_any_number_of_groups(place, groups):
    problem = place.random(GemmSpec(150, 16, 32, groups=groups, a="float16", bias="float16"), init="integers")
    assert_right(problem, unigemm.run(problem))


def test_a_plan_takes_new_offsets_and_reads_them_at_each_launch(place):
    problem = place.random(GemmSpec(20, 16, 32, groups=3, a="float16"))
    planned = unigemm.plan(problem)
    for ends, dtype in ([5, 5, 20], "int32"), ([0, 19, 19], "int64"):
        offsets = place.array(ends, dtype)
        assert_right(problem.replace(offsets=offsets), planned(offsets=offsets))
    batched = unigemm.plan(problem.replace(offsets=None))
    assert_right(problem, batched(offsets=problem.offsets))
    assert batched().shape == (3, 20, 16)


def test_out_may_be_c(place):
    for backend in place.backends:
        problem = place.random(GemmSpec(24, 16, 32, groups=3, a="float32", c="float32"), init="integers")
        want = expected(problem)
        assert_right(problem, unigemm.run(problem.replace(out=problem.c), backend=backend), want)


def test_it_moves_and_pickles():
    problem = GemmSpec.parse(f"m=9 n=8 k=128 groups=2 {FAMILIES[-1]}").random()
    assert_right(problem, unigemm.run(pickle.loads(pickle.dumps(problem)).to("cpu")))


BAD_OFFSETS = [([-1, 4, 8], 0), ([4, 3, 8], 1), ([2, 4, 9], 2), ([2**31 - 1, 4, 8], 0), ([3, -(2**31), 5], 1)]


@pytest.mark.parametrize(("ends", "named"), BAD_OFFSETS, ids=str)
def test_a_checked_call_names_a_bad_offset_and_writes_nothing(place, ends, named):
    good = place.random(GemmSpec(8, 16, 32, groups=3))
    out = place.array(np.full((8, 16), 7), "float32")
    bad = good.replace(offsets=place.array(ends, "int32"), out=out)
    with pytest.raises(InvalidProblem, match=rf"offsets\[{named}\] is {ends[named]},"):
        unigemm.run(bad, verify=True)
    with pytest.raises(InvalidProblem, match="offsets"):
        unigemm.verify(bad, out)
    if not place.gpu:
        with pytest.raises(InvalidProblem, match="offsets"):
            unigemm.run(bad, verify=False)
    assert (host(out) == 7).all()
    assert_right(good, unigemm.run(good))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_gpu_limits_bad_offsets_to_the_rows_that_exist(gpu, family):
    good = gpu.random(GemmSpec.parse(f"m=8 n=64 k=256 groups=3 {family}"))
    guarded = GuardedResult(good.spec.d, find_device(gpu.device), gpu.library)
    for ends, dtype in [*((ends, "int32") for ends, _ in BAD_OFFSETS), ([3, 2**32 + 1, 5], "int64")]:
        limited = good.replace(offsets=gpu.array(np.maximum.accumulate(np.clip(ends, 0, 8)), "int32"))
        for backend in gpu.backends:
            guarded.poison()
            bad = good.replace(offsets=gpu.array(ends, dtype), out=guarded.array)
            assert_right(limited, unigemm.run(bad, backend=backend, verify=False))
            assert guarded.fault() is None


@pytest.mark.parametrize("family", FAMILIES)
def test_a_graph_follows_new_offsets(gpu, family):
    problem = gpu.random(GemmSpec.parse(f"m=40 n=64 k=256 groups=3 {family}"))
    device, later = find_device(gpu.device), problem.replace(offsets=gpu.array([0, 33, 37], "int32"))
    result, replay = gpu.capture(lambda: unigemm.run(problem))
    with device.current():
        device.copy(problem._pointers[-2], later._pointers[-2], 12, 0)
    gpu.synchronize()
    replay()
    gpu.synchronize()
    assert_right(later, result)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offsets": np.int32([0, 2, 4, 8])}, "offsets has shape .* 3 groups"),
        ({"offsets": np.float32([2, 4, 8])}, "offsets has dtype float32"),
        ({"offsets": [2, 4, 8]}, "offsets is a list"),
        ({"b": np.ones((4, 5), "float32")}, r"b as \[groups, k, n\]"),
        ({"a": np.ones((3, 8, 4), "float32")}, r"a as \[m, k\]"),
        ({"bias": np.ones((2, 5), "float32")}, r"bias has shape .* \(5,\) or \(3, 5\)"),
    ],
)
def test_bad_shapes_are_named(changes, message):
    with pytest.raises(InvalidProblem, match=message):
        GemmSpec(8, 5, 4, groups=3).random().replace(**changes)


def test_out_may_not_overlap_the_offsets():
    memory = np.zeros(8, "int32")
    with pytest.raises(InvalidProblem, match="out overlaps offsets"):
        GemmProblem(np.ones((2, 3), "int8"), np.ones((2, 3, 4), "int8"), offsets=memory[:2], out=memory.reshape(2, 4))


def test_verify_catches_rows_given_to_the_wrong_group_or_left_unzeroed():
    problem = GemmSpec(40, 16, 64, groups=3, bias="float32").random().replace(offsets=np.int32([10, 25, 38]))
    assert unigemm.verify(problem, unigemm.run(problem))
    for ends, row in ([11, 25, 38], 10), ([10, 25, 39], 38):
        found = unigemm.verify(problem, unigemm.run(problem.replace(offsets=np.int32(ends))))
        assert (found.verdict, found.worst.position[0]) == ("failed", row)
    assert "bias is dropped" in str(unigemm.verify(problem, unigemm.run(problem.replace(bias=None))))


def test_offsets_of_0_vouch_for_no_kernel(install):
    @unigemm.hookimpl
    def unigemm_offers(spec, device):
        return [Offer("zeros", 0.0, lambda: lambda pointers, stream: host_view(pointers[D], spec.d).fill(0))]

    outside = types.ModuleType("outside")
    outside.unigemm_offers, outside.TAKES_OFFSETS = unigemm_offers, True
    install(outside, "outside")
    problem = GemmSpec(16, 16, 32, groups=3).random()
    with pytest.warns(unigemm.KernelWarning, match="probe"):
        unigemm.run(problem.replace(offsets=np.zeros(3, "int32")))
    assert_right(problem, unigemm.run(problem))


def test_tables_and_timings_allow_for_groups():
    spec = GemmSpec(1, 1024, 1024, groups=64)
    assert summary(spec) == "1x1024x1024 fp32 (64 groups)"
    assert spec.traffic_bytes == 4 * (1024 * 1024 + 2 * 1024 + 64)
    experts_read = {(id(x.b), x.offsets.argmax()) for x in cold_problems(spec, find_device("cpu"))}
    assert len(experts_read) > 24


@pytest.mark.parametrize("seed", range(4))
def test_a_backend_that_knows_of_no_groups_serves_them_one_at_a_time(install, seed):
    @unigemm.hookimpl
    def unigemm_offers(spec, device):
        assert spec.offsets is None
        if spec.arrays.keys() != {"a", "b", "d"} or spec.alpha * spec.out_factor != 1 or spec.activation:
            return Refusal("it only multiplies")
        if not (spec.a.dtype == spec.b.dtype == spec.d.dtype in ("float32", "float64")):
            return Refusal("it takes only float32 and float64")

        def launch(pointers, stream):
            assert len(pointers) == 11
            np.matmul(host_view(pointers[A], spec.a), host_view(pointers[B], spec.b), host_view(pointers[D], spec.d))

        return [Offer("plain", 0.0, lambda: launch)]

    outside = types.ModuleType("outside")
    outside.unigemm_offers = unigemm_offers
    install(outside, "outside")
    problem = GemmSpec.parse(f"m=20 n=24 k=256 groups=3 {FAMILIES[seed % 4]}").random(seed=seed, init="integers")
    assert unigemm.plan(problem).backend == "reference"
    planned = unigemm.plan(problem, backend="outside")
    assert planned.steps[0] == by_group.STEP
    assert_right(problem, planned(), lowered=True)


SCHEMES = [
    {"dtype": "int4", "block": (128, 1)},
    {"dtype": "uint4", "block": (32, 1), "symmetric": False},
    {"dtype": "float4_e2m1fn", "block": (32, 1)},
    {"dtype": "float8_e4m3fn", "block": (128, 128)},
    {"dtype": "int8"},
    {"dtype": "int4", "scale": 0.25},
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_stacked_experts_keep_their_values(place, scheme):
    rng = np.random.default_rng(0)
    schemes = [scheme | ({"scale": scheme["scale"] * 2**i} if "scale" in scheme else {}) for i in range(3)]
    each = [unigemm.quantize(place.array(rng.normal(size=(24, 200)).T, "bfloat16"), **x) for x in schemes]
    experts = Quantized.stack(each)
    np.testing.assert_array_equal(host(experts.dequantize()), [host(x.dequantize()) for x in each])
    a, offsets = place.array(rng.normal(size=(9, 200)), "bfloat16"), place.array([2, 3, 9], "int32")
    problem = GemmProblem(a, experts, offsets=offsets)
    assert_right(problem, unigemm.run(problem))


@pytest.mark.parametrize("format", ["gptq_v2", "awq", "compressed_tensors", "quark"])
def test_packed_experts_of_which_one_needs_no_zero_points(place, format):
    rng = np.random.default_rng(0)
    codes, scale, zero = rng.integers(0, 16, (2, 64, 8)), rng.integers(1, 5, (2, 2, 8)), rng.integers(1, 15, (2, 2, 8))
    zero[0] = 8
    arrays = place.array(codes, "int8"), place.array(scale, "float16"), place.array(zero, "int8")
    packed = Quantized(*arrays, block=(32, 1), dtype="uint4").to_packed(format)
    wanted = (codes - zero.repeat(32, 1)) * scale.repeat(32, 1)
    np.testing.assert_array_equal(host(Quantized.from_packed(**packed).dequantize()), wanted)
    scaled = Quantized.from_packed(**packed, global_scale=np.float32([2, 3]))
    np.testing.assert_array_equal(host(scaled.dequantize()), wanted * [[[2]], [[3]]])
    with pytest.raises(InvalidProblem, match=r"scale has shape .* 2 experts"):
        Quantized.from_packed(**packed | {"scale": packed["scale"][:1]})


def test_zero_points_of_several_widths_stack():
    each = [Quantized(np.full((2, 2), 3, "int8"), 1.0, zero) for zero in (np.int8([[3]]), np.int32([[1000]]))]
    assert Quantized.stack(each).dequantize()[:, 0, 0].tolist() == [0, -997]


def test_only_like_matrices_stack():
    x = np.ones((64, 8), "float32")
    first = unigemm.quantize(x, "int4", block=(32, 1))
    for other in unigemm.quantize(x, "int4", block=(64, 1)), unigemm.quantize(x[:, :4], "int4", block=(32, 1)):
        with pytest.raises(InvalidProblem, match="matrix 1 is int4"):
            Quantized.stack([first, other])
    for given in [], [x], first:
        with pytest.raises(InvalidProblem, match="not a list of Quantized"):
            Quantized.stack(given)
