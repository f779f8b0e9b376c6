"""Makes the functions that read and write an instruction's operands as values of a given type."""

import numpy as np

from .wave import WORD

TYPES = {f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "uif" for bits in (16, 32, 64)}
# The parts of a register that sub-dword addressing selects: first bit and width.
PARTS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16)} | {f"BYTE_{i}": (8 * i, 8) for i in range(4)}


def constant_bits(operand, dtype):
    """The bits that a constant stands for, which depend on the type that it is read as."""
    if operand.kind == "float":
        size = 4 if dtype.itemsize == 2 and dtype.kind != "f" else dtype.itemsize
        return int(np.array(operand.value, f"f{size}").view(f"u{size}"))
    if operand.kind == "literal" and dtype == np.float64 and operand.value <= WORD:
        return operand.value << 32
    return operand.value % (1 << max(32, 8 * dtype.itemsize))


def scalar_reader(operand, type_name="u32"):
    """Reads a scalar operand as a Python integer. A float comes as its bits."""
    dtype = TYPES[type_name]
    bits = 8 * dtype.itemsize
    mask, sign = (1 << bits) - 1, (dtype.kind == "i") << bits - 1
    if operand.kind != "scalar":
        constant = (constant_bits(operand, dtype) & mask ^ sign) - sign
        return lambda wave: constant
    first, words = operand.value, max(1, bits // 32)
    return lambda wave: (wave.scalar(first, words) & mask ^ sign) - sign


def scalar_writer(operand):
    if operand.kind == "off":
        return lambda wave, value: None
    return lambda wave, value: wave.set_scalar(operand.value, operand.words, value)


def bits_reader(operand, dtype, wave_size):
    """Reads each lane's 32 or 64 bits."""
    first, wide = operand.value, dtype.itemsize == 8
    unsigned = np.uint64 if wide else np.uint32
    if operand.kind == "vector" and wide:
        return lambda wave: wave.v[first] | wave.v[first + 1].astype(np.uint64) << 32
    if operand.kind == "vector":
        return lambda wave: wave.v[first]
    if operand.kind == "scalar":
        return lambda wave: np.full(wave_size, wave.scalar(first, 1 + wide), unsigned)
    constant = np.full(wave_size, constant_bits(operand, dtype), unsigned)
    return lambda wave: constant


def _then(read, change):
    return lambda wave: change(read(wave))


def vector_reader(instruction, operand, type_name, part="DWORD"):
    """Reads an operand as an array with one value for each lane, after its modifiers."""
    if type_name == "mask":
        read_mask = scalar_reader(operand, f"u{instruction.card.wave_size}")
        return lambda wave: wave.to_lanes(read_mask(wave))
    dtype = TYPES[type_name]
    read = bits_reader(operand, dtype, instruction.card.wave_size)
    first_bit, width = PARTS["WORD_1" if operand.high_half else part]
    if width < 32:
        extended = np.int32 if operand.sign_extended else np.uint32
        read = _then(read, lambda x: ((x << 32 - first_bit - width).view(extended) >> 32 - width).view(np.uint32))
    if dtype.itemsize == 2:
        read = _then(read, lambda x: x.astype(np.uint16))
    if dtype.kind != "u":
        read = _then(read, lambda x: x.view(dtype))
    if (operand.absolute or operand.negated) and dtype.kind != "f":
        raise instruction.unknown("modifier on an integer operand")
    if operand.absolute:
        read = _then(read, np.abs)
    if operand.negated:
        read = _then(read, np.negative)
    return read


def vector_writer(instruction, operand, type_name, part=None, rest="UNUSED_PRESERVE"):
    """Writes the active lanes of an operand, or of one part of it. `rest` says what becomes of the other bits."""
    if type_name == "mask":
        write_mask = scalar_writer(operand)
        return lambda wave, values: write_mask(wave, wave.to_mask(values))
    dtype, register = TYPES[type_name], operand.value
    unsigned = np.dtype(f"u{dtype.itemsize}")

    def bits_of(wave, values):
        return (wave.narrow(values, dtype) if type_name == "f16" else values.astype(dtype, copy=False)).view(unsigned)

    def write_scalar(wave, values):
        wave.set_scalar(register, 1, int(bits_of(wave, values)[0]))

    def write_wide(wave, values):
        bits = bits_of(wave, values)
        wave.set_vector(register, bits & WORD)
        wave.set_vector(register + 1, bits >> 32)

    if operand.kind == "scalar":
        return write_scalar
    if dtype.itemsize == 8:
        return write_wide
    if part in (None, "DWORD"):
        return lambda wave, values: wave.set_vector(register, bits_of(wave, values))
    if rest not in ("UNUSED_PRESERVE", "UNUSED_PAD"):
        raise instruction.unknown(f"modifier {rest}")
    first_bit, width = PARTS[part]
    field = (1 << width) - 1 << first_bit
    kept = WORD ^ field if rest == "UNUSED_PRESERVE" else 0
    return lambda wave, values: wave.set_vector(
        register, bits_of(wave, values).astype(np.uint32) << first_bit & field | wave.v[register] & kept
    )


def by_opcode(*tables):
    """Flattens {"results <- sources": {"opcode synonym ...": function}} to {opcode: (results, sources, function)}."""
    flat = {}
    for signature, rows in (entry for table in tables for entry in table.items()):
        results, sources = (side.split() for side in signature.split("<-"))
        for opcodes, function in rows.items():
            flat.update(dict.fromkeys(opcodes.split(), (results, sources, function)))
    return flat
