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


def dump(option, tmp_path):
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, tmp_path / "kernel.cubin"], text=True)


def machine_code(tmp_path):
    """The instructions of the kernel that was last `compiled`."""
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", dump("-sass", tmp_path))


def compiled(spec, schedule, tmp_path):
    """The kernel's PTX, and the bytes of registers that it spills."""
    kernel, variant = calls.product_call(spec, schedule).compile(H100), schedule.variant
    (tmp_path / "kernel.cubin").write_bytes(kernel.kernel)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", dump("-res-usage", tmp_path)).groups())
    # With fewer, the warps that multiply would wait for ever for the registers that the others give up.
    assert registers == variant.registers
    code = kernel.asm["ptx"]
    assert re.findall(r"\.b8 (\w+)\[128\]", code) == [product.A_MAP.value, product.D_MAP.value]
    assert ("wgmma.mma_async" if variant.warpgroups else "mma.sync") in code
    if variant.warpgroups and variant.instructions > 1:  # the assembler's way out of a hazard is to wait for each one
        instructions = " ".join(machine_code(tmp_path))
        assert instructions.count("WARPGROUP.DEPBAR") < instructions.count("GMMA.")
    if variant.warpgroups:
        widths = range(variant.narrowest, variant.tokens + 1, variant.grain)
        assert set(map(int, re.findall(r"m64n(\d+)k", code))) == {width // (1 + (width > 192)) for width in widths}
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


@pytest.mark.parametrize("m", [5, 1000])
@pytest.mark.parametrize("name", FORMATS)
def test_formats(name, m, tmp_path):
    spec = int4_spec(m, 4088, 1100, **FORMATS[name])
    compiled(spec, schedules_of(spec)[0], tmp_path)


@pytest.mark.parametrize("name", ["fp8 group 64", "bf16 group 32 zeros"])
@pytest.mark.parametrize("m", [256, 8192])
def test_groups(name, m, tmp_path):
    spec = int4_spec(m, 1536, 4096, groups=64, **FORMATS[name])
    code, spilled = compiled(spec, schedules_of(spec)[0], tmp_path)
    assert spilled <= 16
    assert "atom." not in code


@pytest.mark.parametrize(("batch", "m"), [((3,), 5), ((2, 3), 200)])
def test_batches(batch, m, tmp_path):
    spec = stacked_spec(batch, m, 1536, 4096)
    compiled(spec, schedules_of(spec)[0], tmp_path)


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("name", ["fp8 group 32 zeros", "fp8 folded", "fp8 columns", "e5m2 unsigned", "fp16 zeros"])
def test_repacking(name, packs):
    weights = int4_spec(1, 1001, 1100, groups=3, **FORMATS[name]).right
    assert calls.repack_call(weights, record_for(weights, H100), H100, packs=packs).compile(H100).kernel


def test_promotion_yields_to_the_other_warpgroup(tmp_path):
    """An instruction that keeps an operand for the next one cannot yield."""
    spec = int4_spec(512, 4096, 4096)
    compiled(spec, schedules_of(spec)[0], tmp_path)
    keeps = "".join("k" if re.match(r"FFMA.*reuse", line) else " " for line in machine_code(tmp_path))
    assert 0 < max(map(len, keeps.split())) < 12


def test_sizes_are_not_compiled_in():
    specs = [int4_spec(m, 4096, k) for m in range(1, 17) for k in (4096, 4200)]
    kernels = [calls.product_call(spec, schedules_of(spec)[0]).compile(H100) for spec in specs]
    assert all(kernel is kernels[0] for kernel in kernels)


def test_a_triton_that_cannot_compile_the_kernel_is_noticed(monkeypatch):
    def refuse(call, hardware):
        raise RuntimeError("no such instruction")

    assert offers.kernels_compile(AbsentDevice(H100))
    monkeypatch.setattr(calls.KernelCall, "compile", refuse)
    with pytest.warns(KernelWarning, match="portable one serves: no such instruction"):
        assert not offers.kernels_compile(AbsentDevice(H100))
