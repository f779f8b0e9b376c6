"""The streamed kernel compiles, to code that keeps the promises that it relies on. No GPU is needed."""

import re
import subprocess

import pytest
from hopper_cases import H100
from streamed_cases import FORMATS, every_block, schedules_of, streamed_spec

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.compiles

from unigemm_triton.hopper.streamed.calls import product_call  # noqa: E402
from unigemm_triton.hopper.streamed.kernels import product  # noqa: E402


def check_compiled(spec, schedule, tmp_path):
    kernel, variant = product_call(spec, schedule).compile(H100), schedule.variant
    (tmp_path / "kernel.cubin").write_bytes(kernel.kernel)
    dump = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", tmp_path / "kernel.cubin"]
    )
    registers, spilled = map(int, re.search(rb"REG:(\d+) STACK:(\d+)", dump).groups())
    assert not spilled
    # With fewer, the warps that multiply would wait for ever for the registers that the others give up.
    assert registers == variant.registers or not variant.trades_registers
    # The assembler, where it is in doubt, waits after each instruction.
    assert 4 * dump.count(b"WARPGROUP.DEPBAR") <= dump.count(b"GMMA") > 0
    assert re.findall(r"\.b8 (\w+)\[128\]", kernel.asm["ptx"]) == [product.A_MAP.value, product.B_MAP.value]
    assert "atom." not in kernel.asm["ptx"]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (kind, name)
        for kind in ("bf16", "fp8")
        for i, name in enumerate(every_block(kind))
        if i % 5 == 0 or "grouped" in name
    ],
)
def test_block(kind, name, tmp_path):
    check_compiled(*every_block(kind)[name], tmp_path)


@pytest.mark.parametrize(("m", "groups"), [(5, None), (70, 40)])
@pytest.mark.parametrize("name", FORMATS)
def test_formats(name, m, groups, tmp_path):
    spec = streamed_spec(m, 1001, 1152, groups=groups, **FORMATS[name])
    check_compiled(spec, schedules_of(spec)[0], tmp_path)


@pytest.mark.parametrize("groups", [(None,), (3, 200)])
def test_sizes_are_not_compiled_in(groups):
    specs = [streamed_spec(*sizes, groups=count) for sizes in ((9, 4096, 4096), (16, 1000, 1001)) for count in groups]
    chosen = schedules_of(specs[0])[0].variant.name
    calls = [product_call(spec, each) for spec in specs for each in schedules_of(spec) if each.variant.name == chosen]
    assert len(calls) == len(specs)
    assert len({id(call.compile(H100)) for call in calls}) == 1
