"""The simulator's own rules. These run on assembly text, so they need none of its set-up."""

from dataclasses import replace

import numpy as np
import pytest
from amdsim.cards import CARDS
from amdsim.errors import MemoryFault, UnknownInstruction
from amdsim.isa import build_step
from amdsim.memory import POISON, GlobalMemory
from amdsim.streams import Mark, Stream
from amdsim.wave import Wave

CARD = CARDS["gfx942"]


@pytest.fixture
def wave():
    wave = Wave(CARD, GlobalMemory(), np.zeros(1024, np.uint8))
    wave.v[0] = wave.lanes
    return wave


def execute(wave, *lines):
    for line in lines:
        _, step = build_step(line, CARD)
        with np.errstate(over="ignore"):
            step(wave)


def point_at_words(wave, count):
    """Puts the address of the words 0, 1, ... in s[0:1], and each lane's byte offset in v1."""
    address = wave.memory.store_new(np.arange(count, dtype=np.uint32).tobytes())
    wave.set_scalar(0, 2, address)
    execute(wave, "v_lshlrev_b32_e32 v1, 2, v0")
    return address


@pytest.mark.parametrize("line", ["v_sin_f32_e32 v0, v1", "s_trap 2", "image_load v0, v1, s[0:7]"])
def test_an_unknown_opcode_is_an_error(line):
    with pytest.raises(UnknownInstruction, match="unknown opcode"):
        build_step(line, CARD)


@pytest.mark.parametrize(
    "line",
    [
        "v_add_f32_e64 v0, v1, v2 mul:2",
        "v_and_b32_e64 v0, v1, v2 clamp",
        "v_and_b32_e64 v0, -v1, v2",
        "v_add_f32_e64 v0, v1, v2 op_sel:[1,0,0]",
        "buffer_load_dword v0, v1, s[0:3], 0 idxen",
        "v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3] blgp:1",
        "v_mov_b32_dpp v0, v1 wave_rol:1 row_mask:0xf bank_mask:0xf",
        "v_dual_mov_b32 v0, v1 :: v_dual_mov_b32 v3, v2 fancy",
    ],
)
def test_an_unknown_modifier_is_an_error(line):
    with pytest.raises(UnknownInstruction, match="modifier"):
        build_step(line, replace(CARD, arch="gfx1201") if "dual" in line else CARD)


@pytest.mark.parametrize("access", ["global_load_dword v2, v1, s[0:1]", "global_store_dword v1, v0, s[0:1]"])
@pytest.mark.parametrize("offset", [1, -1])
def test_one_byte_outside_an_allocation_is_a_fault(wave, access, offset):
    point_at_words(wave, 64)
    execute(wave, access)
    with pytest.raises(MemoryFault):
        execute(wave, f"{access} offset:{offset}")


def test_freed_memory_is_a_fault(wave):
    wave.memory.free(point_at_words(wave, 64))
    with pytest.raises(MemoryFault):
        execute(wave, "s_load_dword s4, s[0:1], 0x0")


def test_inactive_lanes_touch_nothing(wave):
    point_at_words(wave, 10)
    execute(wave, "v_cmpx_gt_u32_e32 vcc, 10, v0", "global_load_dword v2, v1, s[0:1]")
    assert wave.v[2].tolist() == [*range(10), *[POISON * 0x01010101] * 54]


def test_a_buffer_reads_zero_past_its_stated_end_but_faults_past_its_real_one(wave):
    point_at_words(wave, 3)
    execute(wave, "s_mov_b32 s2, 12", "buffer_load_dwordx2 v[2:3], v1, s[0:3], 0 offen")
    assert wave.v[2:4, :4].tolist() == [[0, 1, 2, 0], [1, 2, 0, 0]]
    with pytest.raises(MemoryFault, match="out of bounds"):
        execute(wave, "s_mov_b32 s2, 16", "buffer_load_dword v2, v1, s[0:3], 0 offen")


def test_the_overflow_mode_keeps_float16_finite(wave):
    execute(wave, "v_cvt_f16_f32_e32 v1, 0x48000000")
    execute(wave, "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1", "v_cvt_f16_f32_e32 v2, 0x48000000")
    assert wave.v[1:3, 0].astype(np.uint16).view(np.float16).tolist() == [np.inf, 65504]


def test_a_stream_runs_only_what_is_waited_for():
    done, producer, consumer = [], Stream(), Stream()
    producer.submit(lambda: done.append("before the event"))
    consumer.submit(Mark(producer).wait)
    producer.submit(lambda: done.append("after the event"))
    assert done == []
    consumer.run()
    assert done == ["before the event"]
