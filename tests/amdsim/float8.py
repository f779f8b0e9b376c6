"""Conversions to and from the card's own 8-bit floats."""

import numpy as np

from .operands import vector_reader, vector_writer
from .vector import HALVES


def _format(instruction):
    return instruction.card.fp8 if "fp8" in instruction.opcode else instruction.card.bf8


def _scale_reader(instruction):
    """The scaled conversions take one more source, of which only the exponent counts."""
    if "scalef32" not in instruction.opcode:
        return lambda wave: np.ones(wave.size, np.float32)
    read = vector_reader(instruction, instruction.operands.pop(), "u32")
    return lambda wave: (read(wave) & 0x7F800000).view(np.float32)


def _encode_pair(instruction):
    last = len(instruction.operands) - 1
    high, read_scale, dtype = (
        instruction.take_list("op_sel", [0] * 4)[last],
        _scale_reader(instruction),
        _format(instruction),
    )
    destination, *inputs = instruction.operands
    readers = [vector_reader(instruction, operand, "f32") for operand in inputs]
    write = vector_writer(instruction, destination, "u16", HALVES[high or destination.high_half])

    def step(wave):
        pair = np.stack([read(wave) / read_scale(wave) for read in readers], axis=1)
        write(wave, wave.narrow(pair, dtype).view(np.uint16)[:, 0])

    return step


def _decode_pair(instruction):
    read_scale, dtype = _scale_reader(instruction), _format(instruction)
    destination, source = instruction.operands
    read = vector_reader(
        instruction, source, "u16", instruction.take("src0_sel", HALVES[instruction.take_list("op_sel", [0])[0]])
    )
    result = np.float16 if "_f16_" in instruction.opcode else np.float32

    def step(wave):
        pair = read(wave).view(dtype).reshape(-1, 2).astype(np.float32)
        wave.set_bytes(destination, (pair * read_scale(wave)[:, None]).astype(result))

    return step


def _decode_one(instruction):
    destination, source = instruction.operands
    read = vector_reader(
        instruction, source, "u32", instruction.take("src0_sel", f"BYTE_{instruction.take_number('byte_sel')}")
    )
    write, dtype = vector_writer(instruction, destination, "f32"), _format(instruction)
    return lambda wave: write(wave, read(wave).astype(np.uint8).view(dtype))


BUILDERS = {
    opcode.format(name): build
    for name in ("fp8", "bf8")
    for opcode, build in {
        "v_cvt_pk_{}_f32": _encode_pair,
        "v_cvt_scalef32_pk_{}_f32": _encode_pair,
        "v_cvt_pk_f32_{}": _decode_pair,
        "v_cvt_scalef32_pk_f32_{}": _decode_pair,
        "v_cvt_scalef32_pk_f16_{}": _decode_pair,
        "v_cvt_f32_{}": _decode_one,
    }.items()
}
