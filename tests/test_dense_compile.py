"""The Hopper dense kernels compile, to code that keeps the promises that they rely on. No GPU is needed."""

import re
import subprocess

import pytest
from dense_cases import BLOCKS, FLOAT32_SPECS, FP8_SPECS, ROWS, THREE, TWO, variants
from hopper_cases import H100

from unigemm import GemmSpec

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.compiles

from unigemm_triton.hopper.dense.calls import calls_for  # noqa: E402
from unigemm_triton.hopper.dense.kernels import product  # noqa: E402


def compiled(spec, name):
    """Each kernel that the variant launches, by the name of its function."""
    return [(call.kernel.__name__, call.compile(H100)) for call, _ in calls_for(spec, variants(spec)[name], H100)]


def spilled_bytes(spec, name, tmp_path):
    """Those of the product kernel, which is checked on the way."""
    kernel, variant = dict(compiled(spec, name))["dense_product"], variants(spec)[name]
    (tmp_path / "kernel.cubin").write_bytes(kernel.kernel)
    dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", tmp_path / "kernel.cubin"]
    machine_code = subprocess.check_output(dump, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", machine_code).groups())
    # With fewer, the warps that multiply would wait for ever for the registers that the others give up.
    assert registers == variant.registers
    assert variant.stages >= 2 and variant.shared_bytes <= H100.shared_bytes
    maps = [name.value for name in (product.A_MAP, product.A_END_MAP, product.B_MAP, product.B_END_MAP, product.D_MAP)]
    assert re.findall(r"\.b8 (\w+)\[128\]", kernel.asm["ptx"]) == maps
    # An assembler that cannot follow the sums waits after every instruction.
    assert 4 * machine_code.count("WARPGROUP.DEPBAR") <= machine_code.count("GMMA.") > 0
    return stack


USUAL = {
    "rows": GemmSpec(3840, 4096, 4096, **ROWS),
    "blocks": GemmSpec(3840, 4096, 4096, **BLOCKS),
    "blocks in columns": GemmSpec(3840, 4096, 4096, **BLOCKS, a_scale="float32:1,3840"),
    "float32": GemmSpec(4096, 4096, 4096, precision="normwise"),
}


@pytest.mark.parametrize(("case", "name"), [(case, name) for case in USUAL for name in variants(USUAL[case])])
def test_usual_products_stay_in_registers(case, name, tmp_path):
    assert spilled_bytes(USUAL[case], name, tmp_path) == 0


@pytest.mark.parametrize("case", list(FP8_SPECS)[2:])
def test_fp8_formats(case, tmp_path):
    assert spilled_bytes(FP8_SPECS[case], "hopper dense fp8 192x128 paired", tmp_path) <= 16


@pytest.mark.parametrize(("case", "name"), [("transposed", TWO), ("strided", THREE), ("batch", TWO)])
def test_float32_layouts(case, name, tmp_path):
    assert spilled_bytes(FLOAT32_SPECS[case].replace(precision="normwise"), name, tmp_path) == 0


@pytest.mark.parametrize("name", [TWO, THREE])
def test_splitting_sees_subnormals(name):
    splits = [kernel for function, kernel in compiled(USUAL["float32"], name) if function.startswith("split")]
    assert splits and not any(".ftz" in kernel.asm["ptx"] for kernel in splits)


def test_sizes_are_not_compiled_in():
    specs = GemmSpec(4096, 4096, 4096), GemmSpec(1008, 50000, 272)
    assert compiled(specs[0], THREE) == compiled(specs[1], THREE)
