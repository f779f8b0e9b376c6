"""The portable kernels compile for each architecture, and use its matrix instructions. No GPU is needed."""

import os
import re

import pytest
from random_specs import random_spec

from unigemm import GemmSpec, KernelWarning, Refusal
from unigemm.device import Hardware
from unigemm.dtypes import FP8, WIDE_FLOATS
from unigemm.layout import ArraySpec, OperandSpec, grid_shape
from unigemm_cublaslt.hardware import flops_per_us
from unigemm_triton import tiles

pytest.importorskip("triton")
pytestmark = pytest.mark.compiles

from unigemm_triton import calls, launching, quantize_calls  # noqa: E402
from unigemm_triton.kernels import access  # noqa: E402


def nvidia(capability, shared_bytes):
    return Hardware("cuda", "", f"sm_{capability}", 132, 0, shared_bytes, 3e6, flops_per_us(capability, 132))


ARCHITECTURES = {
    "sm_80": nvidia(80, 166912),
    "sm_90": nvidia(90, 232448),
    "sm_100": nvidia(100, 232448),
    "gfx942": Hardware("hip", "", "gfx942", 304, 0, 65536, 4e6, dict.fromkeys((*WIDE_FLOATS, "int8", *FP8[2:]), 1e8)),
}


@pytest.fixture(params=ARCHITECTURES)
def hardware(request):
    return ARCHITECTURES[request.param]


def compiled(call, hardware):
    kernel = call.compile(hardware)
    assert kernel.kernel[:4] == b"\x7fELF"
    assert kernel.metadata.shared <= hardware.shared_bytes
    return kernel.asm["ptx" if hardware.kind == "cuda" else "amdgcn"]


@pytest.mark.parametrize("m", [16, 3840])
@pytest.mark.parametrize("a", ["e4m3", "int8", "float16", "bfloat16"])
def test_4_bit_product_uses_matrix_instructions(hardware, a, m):
    a = (*hardware.fp8, "float8_e4m3fn")[0] if a == "e4m3" else a
    spec = GemmSpec(m, 4096, 4096, a=a, b="uint4", b_block=(128, 1), b_scale="float16", b_zero="int8", d="bfloat16")
    code = compiled(calls.product_call(spec, tiles.choose(spec, hardware), hardware), hardware)
    assert re.search(r"mma\.sync|wgmma\.mma|tcgen05\.mma|v_mfma", code)


@pytest.mark.parametrize("tile", tiles._FLOAT32_TILES, ids=lambda tile: tile.name)
def test_small_float32_product_stays_off_tf32(tile):
    spec, hardware = GemmSpec(37, 52, 1100, a="float32"), ARCHITECTURES["sm_90"]
    assert "tf32" not in compiled(calls.product_call(spec, tile, hardware), hardware)


def test_fp8_instructions_serve_composable_kernels_problem():
    spec, hardware = GemmSpec(3840, 4096, 4096, a="float8_e4m3fn", b="int4", d="float16"), ARCHITECTURES["sm_90"]
    assert "f32.e4m3.e4m3" in compiled(calls.product_call(spec, tiles.choose(spec, hardware), hardware), hardware)


def test_a_home_that_cannot_be_written_only_disables_saving(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file in a folder's place")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "home" / "cache"))
    monkeypatch.setattr(launching, "_compile", launching._compile.__wrapped__)
    spec, hardware = GemmSpec(16, 32, 64, a="float16"), ARCHITECTURES["sm_90"]
    call = calls.product_call(spec, tiles.choose(spec, hardware), hardware)
    with pytest.warns(KernelWarning, match="compiled kernels are not saved in .*home"):
        assert "mma" in compiled(call, hardware)
    assert "mma" in compiled(call, hardware)
    assert os.environ["TRITON_CACHE_DIR"] == str(tmp_path / "home" / "cache")


def test_m_is_not_compiled_in():
    hardware = ARCHITECTURES["sm_90"]
    specs = [GemmSpec(m, 4096, 4096, a="float8_e4m3fn", b="int4", b_block=(128, 1)) for m in range(1, 17)]
    kernels = [calls.product_call(spec, tiles.choose(spec, hardware), hardware).compile(hardware) for spec in specs]
    assert all(kernel is kernels[0] for kernel in kernels)


@pytest.mark.parametrize(
    ("spec", "when"),
    [
        ("m=64 n=64 k=64 a=float16", "AT_START"),
        ("m=128 n=528 k=312 a=float16", "AFTER_PREVIOUS"),
        ("m=150 n=150 k=80 batch=20 a=bfloat16", "AFTER_PREVIOUS"),
        ("m=32 n=4096 k=4096 a=float8_e4m3fn b=int4", "AFTER_PREVIOUS"),
        ("m=16 n=6144 k=4096 a=float8_e4m3fn b=int4", "AT_END"),
    ],
)
def test_the_next_kernel_starts_early_only_where_its_blocks_will_not_crowd(spec, when):
    spec, hardware = GemmSpec.parse(spec), ARCHITECTURES["sm_90"]
    call = calls.product_call(spec, tiles.choose(spec, hardware), hardware)
    assert call.arguments[call.kernel.arg_names.index("admission")].value == getattr(access, when).value


@pytest.mark.parametrize("seed", range(6))
def test_random_spec(hardware, seed):
    spec = random_spec(seed + 100 * list(ARCHITECTURES).index(hardware.arch))
    tile = tiles.choose(spec, hardware)
    if not isinstance(tile, Refusal):
        compiled(calls.product_call(spec, tile, hardware), hardware)
    for operand in (spec.left, spec.right):
        compiled(
            calls.convert_call(operand, ArraySpec.dense(spec.d.dtype, operand.values.shape), 1, hardware), hardware
        )
    compiled(calls.epilogue_call(spec, ArraySpec.dense(spec.accumulator, spec.d.shape), hardware), hardware)


@pytest.mark.parametrize("m", [64, 4096])
@pytest.mark.parametrize("weights", ["b=bfloat16", "b=int4 b_block=[128,1]"])
def test_grouped_product(hardware, weights, m):
    spec = GemmSpec.parse(f"m={m} n=1536 k=4096 groups=16 a=bfloat16 bias=bfloat16 {weights}")
    compiled(calls.product_call(spec, tiles.choose(spec, hardware), hardware), hardware)
    compiled(calls.keep_group_call(spec, spec.d, 3, hardware), hardware)


@pytest.mark.parametrize(
    ("dtype", "block", "method"),
    [
        ("float8_e4m3fn", (1, -1), "symmetric"),
        ("float8_e5m2fnuz", (-1, -1), "symmetric"),
        ("uint4", (128, 1), "asymmetric"),
        ("uint4", (128, 128), "given"),
        ("float4_e2m1fn", (32, 32), "symmetric"),
    ],
)
def test_quantization(hardware, dtype, block, method):
    source = ArraySpec.dense("bfloat16", (512, 1024))
    values = source._replace(dtype=dtype if dtype in FP8 else "int8")
    scale, zero = (ArraySpec.dense(name, grid_shape(source.shape, block)) for name in ("float32", "int8"))
    target = OperandSpec(values, scale, zero if dtype == "uint4" else None, block)
    for step in quantize_calls.quantize_passes(source, target, dtype, method, 1, hardware)[0]:
        compiled(step.call, hardware)


@pytest.mark.parametrize(("rows", "cols"), [(1, 4096), (2, 14336), (32, 1 << 15)])
def test_quantization_of_a_few_rows(hardware, rows, cols):
    source, dtype = ArraySpec.dense("bfloat16", (rows, cols)), "float8_e4m3fn"
    target = OperandSpec(source._replace(dtype=dtype), ArraySpec.dense("float32", (rows, 1)), None, (1, -1))
    (only,), _ = quantize_calls.quantize_passes(source, target, dtype, "symmetric", 1.0, hardware)
    compiled(only.call, hardware)


def test_packing(hardware):
    codes = ArraySpec.dense("int64", (300, 70))
    compiled(calls.pack_call(codes, ArraySpec.packed("int4", codes.shape), hardware), hardware)
    for step in quantize_calls.extremes_passes(codes, hardware)[0]:
        compiled(step.call, hardware)
