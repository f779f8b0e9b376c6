"""Matrix instructions: MFMA on CDNA and WMMA on RDNA. Sums are taken in float64 and rounded once."""

import re

import ml_dtypes
import numpy as np

from .operands import TYPES, constant_bits

OPCODES = """
    v_mfma_f32_16x16x4f32 v_mfma_f32_32x32x2f32 v_mfma_f32_16x16x4_f32 v_mfma_f32_32x32x2_f32
    v_mfma_f32_16x16x4f16 v_mfma_f32_32x32x4f16 v_mfma_f32_16x16x4bf16_1k v_mfma_f32_32x32x4bf16_1k
    v_mfma_f32_16x16x1f32 v_mfma_f32_32x32x1f32
    v_mfma_f64_16x16x4f64 v_mfma_f64_16x16x4_f64
    v_mfma_f32_16x16x16f16 v_mfma_f32_32x32x8f16 v_mfma_f32_16x16x16_f16 v_mfma_f32_32x32x8_f16
    v_mfma_f32_16x16x32_f16 v_mfma_f32_32x32x16_f16
    v_mfma_f32_16x16x16bf16_1k v_mfma_f32_32x32x8bf16_1k v_mfma_f32_16x16x16_bf16 v_mfma_f32_32x32x8_bf16
    v_mfma_f32_16x16x32_bf16 v_mfma_f32_32x32x16_bf16
    v_mfma_i32_16x16x16i8 v_mfma_i32_32x32x8i8 v_mfma_i32_16x16x32_i8 v_mfma_i32_32x32x16_i8
    v_mfma_i32_16x16x64_i8 v_mfma_i32_32x32x32_i8
    v_mfma_f32_16x16x128_f8f6f4 v_mfma_f32_32x32x64_f8f6f4
    v_wmma_f32_16x16x16_f16 v_wmma_f32_16x16x16_bf16 v_wmma_i32_16x16x16_iu8
""".split()  # noqa: SIM905
OPCODES += [
    f"v_{shape}_{a}_{b}"
    for shape in ("mfma_f32_16x16x32", "mfma_f32_32x32x16", "wmma_f32_16x16x16")
    for a in ("fp8", "bf8")
    for b in ("fp8", "bf8")
]
NAME = re.compile(r"v_(mfma|wmma)_(\w+?)_(\d+)x\d+x\d+_?(\w+?)(?:_1k)?")


def _element_types(instruction, suffix):
    card = instruction.card
    if suffix == "iu8":
        return [np.int8 if signed else np.uint8 for signed in instruction.take_list("neg_lo", [0, 0])[:2]]
    if suffix == "f8f6f4":
        formats = [instruction.take_number(name) for name in ("cbsz", "blgp")]
        if max(formats) > 1:
            raise instruction.unknown("modifier for a 6-bit or 4-bit format")
        return [(card.fp8, card.bf8)[number] for number in formats]
    types = TYPES | {"fp8": card.fp8, "bf8": card.bf8, "bf16": ml_dtypes.bfloat16, "i8": np.int8}
    names = suffix.split("_")
    return types[names[0]], types[names[-1]]


def _result_rows(family, result, size, wave_size):
    """The row of D that each element of each lane holds. Its column is the lane's number modulo the size."""
    element = np.arange(size * size // wave_size)[None, :]
    group = np.arange(wave_size)[:, None] // size
    if family == "wmma":
        return 8 * group + element
    if result == "f64":
        return 4 * element + group
    return 8 * (element // 4) + 4 * group + element % 4


def _multiply(instruction):
    family, result, size, suffix = NAME.fullmatch(instruction.opcode).groups()
    size, dtype, wave_size = int(size), TYPES[result], instruction.card.wave_size
    d, a, b, c = instruction.operands
    a_type, b_type = _element_types(instruction, suffix)
    rows, columns = _result_rows(family, result, size, wave_size), np.arange(wave_size)[:, None] % size
    constant = None if c.kind == "vector" else np.array(constant_bits(c, dtype), f"u{dtype.itemsize}").view(dtype)
    # Some forms do several independent products, each on its own lanes of A and B and its own registers of D.
    blocks = 4 * d.words // dtype.itemsize // rows.shape[1]
    total_type = np.int64 if dtype.kind == "i" else np.float64

    def factor(wave, operand, element_type):
        """Lane l holds part of row l % size. A and B spread k alike, so its order does not matter."""
        values = wave.bytes_of(operand).view(element_type).astype(np.float64)
        return values.reshape(blocks, wave_size // size // blocks, size, -1).swapaxes(1, 2).reshape(blocks, size, -1)

    def step(wave):
        product = (factor(wave, a, a_type) @ factor(wave, b, b_type).mT).astype(total_type)
        addend = wave.bytes_of(c).view(dtype) if constant is None else constant
        # Matrix instructions ignore the execution mask.
        wave.v[d.value : d.value + d.words] = (
            (np.hstack(product[:, rows, columns]) + addend).astype(dtype).view(np.uint32).T
        )

    return step


BUILDERS = dict.fromkeys(OPCODES, _multiply)
