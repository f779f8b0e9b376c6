"""The Hopper kernels compile, to code that keeps the promises that they rely on. No GPU is needed."""

import re
import subprocess

import pytest
from hopper_cases import FORMATS, FP8, H100, every_block, int4_spec, schedules_of, stacked_spec

from unigemm import KernelWarning
from unigemm.absent import AbsentDevice
from unigemm_triton.hopper import offers
from unigemm_triton.hopper.support import record_for

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.compiles

from unigemm_triton.hopper import calls  # noqa: E402
from unigemm_triton.hopper.kernels import product  # noqa: E402


def compiled(spec, schedule, tmp_path):
    """The kernel's PTX, and the bytes of registers that it spills."""
    kernel = calls.product_call(spec, schedule).compile(H100)
    (tmp_path / "kernel.cubin").write_bytes(kernel.kernel)
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"])
    registers, stack = map(int, re.search(rb"REG:(\d+) STACK:(\d+)", usage).groups())
    # With fewer, the warps that multiply would wait for ever for the registers that the others give up.
    assert registers == schedule.variant.registers
    code = kernel.asm["ptx"]
    assert re.findall(r"\.b8 (\w+)\[128\]", code) == [product.A_MAP.value, product.D_MAP.value]
    assert ("wgmma.mma_async" if schedule.variant.warpgroups else "mma.sync") in code
    return code, stack


@pytest.mark.parametrize("a", [FP8, "bfloat16"])
@pytest.mark.parametrize("m", [1, 16, 64, 128, 512, 3840])
def test_usual_products_stay_in_registers(a, m, tmp_path):
    spec = int4_spec(m, 4096, 4096, a)
    code, spilled = compiled(spec, schedules_of(spec)[0], tmp_path)
    assert spilled <= 16
    assert "atom." not in code


@pytest.mark.parametrize("name", list(every_block(FP8))[::5])
def test_block(name, tmp_path):
    compiled(*every_block(FP8)[name], tmp_path)


@pytest.mark.parametrize("m", [5, 1100])
@pytest.mark.parametrize("name", FORMATS)
def test_formats(name, m, tmp_path):
    spec = int4_spec(m, 3064, 1100, **FORMATS[name])
    compiled(spec, schedules_of(spec)[0], tmp_path)


@pytest.mark.parametrize("name", ["fp8 group 64", "bf16 group 32 zeros"])
def test_groups(name, tmp_path):
    spec = int4_spec(256, 1536, 4096, groups=64, **FORMATS[name])
    code, spilled = compiled(spec, schedules_of(spec)[0], tmp_path)
    assert spilled <= 16
    assert "atom." not in code


@pytest.mark.parametrize(("batch", "m"), [((3,), 5), ((2, 3), 200)])
def test_batches(batch, m, tmp_path):
    spec = stacked_spec(batch, m, 1536, 4096)
    compiled(spec, schedules_of(spec)[0], tmp_path)


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("name", ["fp8 group 32 zeros", "fp8 columns", "e5m2 unsigned", "fp16 zeros"])
def test_repacking(name, packs):
    weights = int4_spec(1, 1001, 1100, groups=3, **FORMATS[name]).right
    assert calls.repack_call(weights, record_for(weights, H100), H100, packs=packs).compile(H100).kernel


def test_sizes_are_not_compiled_in():
    specs = [int4_spec(m, 4096, k) for m in range(9, 17) for k in (4096, 4200)]
    kernels = [calls.product_call(spec, schedules_of(spec)[0]).compile(H100) for spec in specs]
    assert all(kernel is kernels[0] for kernel in kernels)


def test_a_triton_that_cannot_compile_the_kernel_is_noticed(monkeypatch):
    def refuse(call, hardware):
        raise RuntimeError("no such instruction")

    assert offers.kernels_compile(AbsentDevice(H100))
    monkeypatch.setattr(calls.KernelCall, "compile", refuse)
    with pytest.warns(KernelWarning, match="portable one serves: no such instruction"):
        assert not offers.kernels_compile(AbsentDevice(H100))
