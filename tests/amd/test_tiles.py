"""The portable kernel's tiles fit each AMD card's LDS and registers. Compiling them needs no GPU."""

import re

import pytest

from unigemm import GemmSpec, Refusal
from unigemm_hipblaslt.hardware import TYPICAL_CARDS
from unigemm_triton import tiles

pytestmark = pytest.mark.compiles

CARDS = {card.arch: card for card in TYPICAL_CARDS}
FP8_INSTRUCTION = re.compile(r"v_(mfma|wmma)_f32_\w+_(fp8_fp8|f8f6f4)")


def compile_product(spec, hardware):
    pytest.importorskip("triton")
    from unigemm_triton.calls import product_call

    kernel = product_call(spec, tiles.choose(spec, hardware), hardware).compile(hardware)
    assert kernel.metadata.shared <= hardware.shared_bytes
    assert re.search(r"\.vgpr_spill_count:\s+0\b", kernel.asm["amdgcn"])
    return set(re.findall(r"v_(?:mfma|wmma)\w+", kernel.asm["amdgcn"]))


@pytest.mark.parametrize("block", [None, (128, 1)])
@pytest.mark.parametrize("m", [1, 32, 512, 3840])
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_fp8_by_int4_fits_and_uses_fp8_instructions(arch, m, block):
    spec = GemmSpec(m, 4096, 4096, a=CARDS[arch].fp8[0], b="int4", b_block=block, d="float16")
    (instruction,) = compile_product(spec, CARDS[arch])
    assert FP8_INSTRUCTION.fullmatch(instruction)


@pytest.mark.parametrize("m", [32, 3840])
@pytest.mark.parametrize("arch", CARDS)
def test_16_bit_activations_fit(arch, m):
    (instruction,) = compile_product(GemmSpec(m, 4096, 4096, a="bfloat16", b="int4", b_block=(-1, 1)), CARDS[arch])
    assert "bf16" in instruction


def test_the_larger_lds_holds_a_deeper_pipeline():
    def stages(card):
        return tiles.choose(GemmSpec(3840, 4096, 4096, a=card.fp8[0], b="int4"), card).stages

    assert stages(CARDS["gfx950"]) > stages(CARDS["gfx942"])


def test_gfx942_is_never_given_e4m3fn_which_it_would_multiply_as_float16():
    refusal = tiles.choose(GemmSpec(16, 4096, 4096, a="float8_e4m3fn", b="int4"), CARDS["gfx942"])
    assert isinstance(refusal, Refusal)
    assert "float8_e4m3fnuz" in refusal.reason


def test_gfx950_is_never_given_fnuz_which_would_stop_the_compiler():
    (instruction,) = compile_product(GemmSpec(16, 4096, 4096, a="float8_e4m3fnuz", b="int4"), CARDS["gfx950"])
    assert instruction.endswith("_f16")
