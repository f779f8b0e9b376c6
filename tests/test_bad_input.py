"""Bad input gets an error that names the operand and the remedy, and leaves `out` as it was."""

import numpy as np
import pytest
from oracle import host

import unigemm
from unigemm import GemmProblem, InvalidProblem, OutOfMemory, Quantized, UnigemmError, quantize

ONES = np.ones((4, 4), np.float32)
CODES = np.ones((4, 4), np.int8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": np.ones((3, 4), np.float32)}, r"a \(4, 4\) has k=4, but b \(3, 4\) has k=3; pass b.T"),
        ({"a": np.ones((2, 4, 4), np.float32), "b": np.ones((3, 4, 4), np.float32)}, "batch axes of a"),
        ({"a": ONES.astype(np.int64)}, "a has dtype int64.*use float16"),
        ({"b": ONES.astype(np.uint8)}, "b has dtype uint8"),
        ({"a": np.array(1, np.float32)}, "a has no axes"),
        ({"a": [[1.0]]}, "a is a list; pass a NumPy"),
        ({"b": None}, "b is a NoneType"),
        ({"c": np.ones((3, 4), np.float32)}, "c has shape"),
        ({"bias": np.ones((4, 1), np.float32)}, r"bias has shape \(4, 1\); give it the shape \(4,\)"),
        ({"beta": 2}, "beta is 2.0, but there is no c"),
        ({"alpha": float("nan")}, "alpha is nan"),
        ({"alpha": ONES}, "alpha is"),
        ({"alpha": 10**400}, "alpha is 1000"),
        ({"alpha": 1e39}, "beyond the range of float32"),
        ({"activation": ONES}, "activation is"),
        ({"alpha": 1j}, "alpha is 1j"),
        ({"activation": "gelu"}, "gelu_tanh"),
        ({"activation": ["relu"]}, "activation is"),
        ({"precision": "low"}, "precision is 'low'"),
        ({"out_scale": ONES}, "out_scale has shape"),
        ({"out_dtype": "float16"}, "out has dtype float32, but out_dtype is float16"),
        ({"out_dtype": "complex64"}, "complex64"),
        ({"a": np.ones((5, 4), np.float32)}, r"out has shape \(4, 4\)"),
        ({"backend": "blis"}, "backend is 'blis'; use one of"),
        ({"algo": "999999"}, "algo '999999' is not offered"),
        ({"verify": "last"}, "verify is 'last'"),
        ({"tolerances": "loose"}, "tolerances is 'loose'"),
        ({"stream": "side"}, "stream is 'side'"),
    ],
)
def test_bad_argument(place, changes, message):
    out = place.array(np.full((4, 4), 7), "float32")
    given = {"a": ONES, "b": ONES} | changes
    arguments = {name: place.array(x) if isinstance(x, np.ndarray) else x for name, x in given.items()}
    with pytest.raises(UnigemmError, match=message):
        unigemm.matmul(**arguments, out=out)
    assert (host(out) == 7).all()


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (CODES, {"scale": np.ones(4, np.float32)}, r"scale has shape \(4,\).*pass block="),
        (CODES, {"scale": np.ones((2, 4), np.float32)}, "pass block="),
        (CODES, {"scale": np.ones((4, 2), np.float32), "block": (2, 1)}, r"need \(2, 4\)"),
        (CODES, {"scale": np.ones((3, 4, 1), np.float32)}, "scale has shape"),
        (CODES, {"scale": np.ones((4, 1), np.float32), "zero": CODES[:1]}, "zero has shape"),
        (CODES, {"scale": CODES[:1]}, "scale has dtype int8"),
        (CODES, {"block": (0, 1)}, "block is"),
        (CODES, {"dtype": "float8_e4m3fn"}, "unigemm.quantize converts"),
        (ONES, {}, "values has dtype float32"),
        (ONES, {"dtype": "int4"}, "values has dtype float32"),
        (CODES * 8, {"dtype": "int4"}, "to 8, but with int4 it must lie within -8 to 7"),
        (-CODES, {"dtype": "uint4"}, "from -1"),
        (CODES.astype(np.int32) * 256, {"dtype": "uint4"}, "from_packed"),
        (CODES, {"dtype": "uint4", "zero": 17}, "zero runs from"),
        (CODES, {"dtype": "float4_e2m1fn", "zero": 1}, "no zero points"),
    ],
)
def test_bad_quantized_operand(place, values, options, message):
    arguments = {name: place.array(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    with pytest.raises(InvalidProblem, match=message):
        Quantized(place.array(values), **arguments)


@pytest.mark.parametrize(
    ("x", "dtype", "options", "message"),
    [
        (CODES, "int4", {}, "x has dtype int8"),
        (ONES, "float16", {}, "has dtype float16"),
        (ONES, "float8_e4m3fn", {"symmetric": False}, "no zero points"),
        (ONES, "int8", {"scale": 0}, "scale is 0"),
        (ONES, "int8", {"block": 128}, r"block is 128; give \(rows, cols\)"),
    ],
)
def test_bad_quantization(x, dtype, options, message):
    with pytest.raises(InvalidProblem, match=message):
        quantize(x, dtype, **options)


def test_only_b_may_be_4_bit():
    with pytest.raises(InvalidProblem, match="only b may be 4-bit"):
        GemmProblem(Quantized(CODES, dtype="int4"), ONES)
    with pytest.raises(InvalidProblem, match="out is Quantized"):
        GemmProblem(ONES, ONES, out=Quantized(CODES))
    with pytest.raises(InvalidProblem, match="itself Quantized"):
        Quantized(Quantized(CODES, 0.5))


def test_out_must_not_overlap_an_input(place):
    memory = place.array(np.ones((8, 8)), "float32")
    other = place.array(ONES)
    for name, arguments in {
        "a": {"a": memory[:4, :4], "b": other},
        "b": {"a": other, "b": memory[3:7, 3:7]},
        "c": {"a": other, "b": other, "c": memory[:4, :4].T},
        "bias": {"a": other, "b": other, "bias": memory[0, :4]},
    }.items():
        with pytest.raises(InvalidProblem, match=f"out overlaps {name},"):
            unigemm.matmul(**arguments, out=memory[:4, :4])
    assert (host(memory) == 1).all()
    plan = unigemm.plan(GemmProblem(memory[:4, 4:], other, out=memory[:4, :4]))
    assert (host(plan()) == 4).all()
    with pytest.raises(InvalidProblem, match="out overlaps a,"):
        plan(out=memory[:4, 4:])


def test_out_must_be_writable_and_not_overlap_itself():
    frozen = ONES.copy()
    frozen.flags.writeable = False
    with pytest.raises(InvalidProblem, match="out is read-only"):
        GemmProblem(ONES, ONES, out=frozen)
    for strides in ((0, 4), (12, 4), (8, 12)):
        with pytest.raises(InvalidProblem, match="out overlaps itself"):
            GemmProblem(ONES, ONES, out=np.lib.stride_tricks.as_strided(np.empty(64, np.float32), (4, 4), strides))
    woven = np.lib.stride_tricks.as_strided(np.empty(64, np.float32), (4, 4), (16, 20))
    assert (unigemm.matmul(ONES, ONES, out=woven) == 4).all()


def test_a_result_that_cannot_fit_is_refused_at_once(place):
    column = place.array(np.ones((1 << 21, 1)), "float32")
    with pytest.raises(OutOfMemory, match=r"the result .* needs 16,384.00 GiB"):
        GemmProblem(column, column.T)


def test_masks_and_complex_numbers_are_not_dropped():
    with pytest.raises(InvalidProblem, match="a is a masked array"):
        GemmProblem(np.ma.masked_equal(ONES, 1), ONES)
    with pytest.raises(InvalidProblem, match="b has dtype complex64"):
        GemmProblem(ONES, ONES * 1j)


def test_gradients_are_not_lost_silently():
    torch = pytest.importorskip("torch")
    weight, out = torch.ones(4, 4, requires_grad=True), torch.zeros(4, 4)
    with torch.no_grad():
        plan = unigemm.plan(GemmProblem(weight, weight))
        assert (plan() == 4).all()
    for call in (lambda: unigemm.matmul(out + 1, weight, out=out), lambda: plan(b=weight), plan):
        with pytest.raises(InvalidProblem, match=r"[ab] requires gradients.*detach"):
            call()
    with pytest.raises(InvalidProblem, match="x requires gradients"):
        quantize(weight, "int8")
    assert not out.any()


def test_mixed_devices(gpu):
    with pytest.raises(InvalidProblem, match=f"b is on cpu, but a is on {gpu.device}; move"):
        GemmProblem(gpu.array(ONES), ONES)
    with pytest.raises(InvalidProblem, match="scale is on cpu"):
        Quantized(gpu.array(CODES), ONES[:1])


def test_an_absent_device_is_named():
    with pytest.raises(unigemm.Unsupported, match="there is no device hip:7"):
        GemmProblem(ONES, ONES).to("hip:7")
