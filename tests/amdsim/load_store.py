"""Vector loads and stores: global, buffer, flat, scratch and LDS."""

from dataclasses import dataclass

import numpy as np

from .errors import MemoryFault
from .instruction import PRIVATE_APERTURE, SHARED_APERTURE
from .operands import scalar_reader, vector_reader
from .wave import WORD

# There are no caches here, so their controls change nothing.
CACHE_HINTS = ("glc", "slc", "sc0", "sc1", "nt", "th", "scope")


@dataclass(frozen=True)
class Access:
    """How much each lane moves, and where in its register a value of less than a word is."""

    size: int
    signed: bool = False
    #: None for the whole register; 0 or 1 for its low or high half.
    half: int | None = None


# The end of an opcode, as CDNA and as RDNA spell it.
ACCESSES = {
    suffix: access
    for suffixes, access in {
        "byte ubyte b8 u8": Access(1),
        "sbyte i8": Access(1, signed=True),
        "short ushort b16 u16": Access(2),
        "sshort i16": Access(2, signed=True),
        "ubyte_d16 u8_d16 d16_u8": Access(1, half=0),
        "sbyte_d16 i8_d16 d16_i8": Access(1, signed=True, half=0),
        "byte_d16_hi ubyte_d16_hi b8_d16_hi u8_d16_hi d16_hi_u8 d16_hi_b8": Access(1, half=1),
        "sbyte_d16_hi i8_d16_hi d16_hi_i8": Access(1, signed=True, half=1),
        "short_d16 u16_d16 d16_b16": Access(2, half=0),
        "short_d16_hi b16_d16_hi u16_d16_hi d16_hi_b16": Access(2, half=1),
        "dword b32": Access(4),
        "dwordx2 b64": Access(8),
        "dwordx3 b96": Access(12),
        "dwordx4 b128": Access(16),
    }.items()
    for suffix in suffixes.split()
}


def _into_registers(instruction, access, operand):
    """Makes the function that writes the bytes which each lane loaded."""
    if access.size >= 4:
        return lambda wave, rows: wave.set_bytes(operand, rows)
    dtype = f"{'i' if access.signed else 'u'}{access.size}"
    shift, field = 16 * (access.half or 0), WORD if access.half is None else 0xFFFF << 16 * access.half
    # With SRAM ECC, as on all the CDNA cards, a load into one half clears the other.
    kept = 0 if instruction.card.is_cdna else WORD ^ field

    def write(wave, rows):
        values = rows.view(dtype)[:, 0].astype(np.uint32)
        wave.set_vector(operand.value, values << shift & field | wave.v[operand.value] & kept)

    return write


def _from_registers(wave, access, operand):
    first = 2 * (access.half or 0)
    return wave.bytes_of(operand)[:, first : first + access.size]


class Lds:
    """As in hardware, a read past the workgroup's LDS gives 0 and a write there is dropped."""

    @staticmethod
    def gather(wave, lanes, addresses, size):
        index = addresses[:, None] + np.arange(size)
        return wave.lds.take(index, mode="clip") * (index < len(wave.lds))

    @staticmethod
    def scatter(wave, lanes, addresses, rows):
        index = addresses[:, None] + np.arange(rows.shape[1])
        inside = index < len(wave.lds)
        wave.lds[index[inside]] = rows[inside]


class Scratch:
    @staticmethod
    def _index(wave, lanes, addresses, size):
        if addresses.min() < 0 or addresses.max() + size > wave.scratch.shape[1]:
            raise MemoryFault(f"an access is out of bounds of {wave.scratch.shape[1]} bytes of private memory")
        return wave.lanes[lanes][:, None], addresses[:, None] + np.arange(size)

    @staticmethod
    def gather(wave, lanes, addresses, size):
        return wave.scratch[Scratch._index(wave, lanes, addresses, size)]

    @staticmethod
    def scatter(wave, lanes, addresses, rows):
        wave.scratch[Scratch._index(wave, lanes, addresses, rows.shape[1])] = rows


class Global:
    @staticmethod
    def gather(wave, lanes, addresses, size):
        return wave.memory.gather(addresses, size)

    @staticmethod
    def scatter(wave, lanes, addresses, rows):
        wave.memory.scatter(addresses, rows)


# Each way of addressing makes a function from a wave to the pieces of its access. A piece is the address space,
# which lanes take part, each lane's address, and which of each lane's bytes.


def _global_addressing(instruction, size, address, base=None):
    offset = instruction.take_number("offset")
    has_base = base is not None and base.kind == "scalar"
    read_address = vector_reader(instruction, address, "u32" if has_base else "u64")
    read_base = scalar_reader(base, "u64") if has_base else lambda wave: 0
    return lambda wave: [
        (Global, wave.active, read_address(wave).astype(np.int64) + (read_base(wave) + offset), slice(0, size))
    ]


def _flat_addressing(instruction, size, address):
    as_global = _global_addressing(instruction, size, address)

    def pieces(wave):
        ((_, lanes, addresses, span),) = as_global(wave)
        private, shared = addresses >> 32 == PRIVATE_APERTURE, addresses >> 32 == SHARED_APERTURE
        return [
            (Scratch, lanes & private, addresses & WORD, span),
            (Lds, lanes & shared, addresses & WORD, span),
            (Global, lanes & ~private & ~shared, addresses, span),
        ]

    return pieces


def _scratch_addressing(instruction, size, address, base):
    offset, read_address, read_base = (
        instruction.take_number("offset"),
        vector_reader(instruction, address, "i32"),
        scalar_reader(base),
    )
    return lambda wave: [
        (Scratch, wave.active, read_address(wave).astype(np.int64) + (read_base(wave) + offset), slice(0, size))
    ]


def _buffer_addressing(instruction, size, address, descriptor, scalar_offset):
    """A raw buffer. Kernels rely on its range check: each word past the end reads as 0 and is not written."""
    offset, read_scalar_offset = instruction.take_number("offset"), scalar_reader(scalar_offset)
    read_address = vector_reader(instruction, address, "u32")
    instruction.ignore("offen")  # Without it the address operand is `off`, which reads as 0.
    unit = min(size, 4)

    def pieces(wave):
        base, limit = wave.scalar(descriptor.value, 2), wave.s[descriptor.value + 2]
        if base >> 48:
            raise instruction.unknown("strided or swizzled buffer")
        offsets = read_address(wave).astype(np.int64) + (offset + read_scalar_offset(wave))
        whole = offsets + size <= limit
        if (whole | (offsets + unit > limit)).all():
            return [(Global, wave.active & whole, base + offsets, slice(0, size))]
        return [
            (Global, wave.active & (offsets + at + unit <= limit), base + offsets + at, slice(at, at + unit))
            for at in range(0, size, unit)
        ]

    return pieces


def _lds_addressing(instruction, size, address):
    """Some LDS instructions move two values, at offsets counted in their size or in 64 times it."""
    if _is_pair(instruction.opcode):
        unit = size * (64 if "st64" in instruction.opcode or "stride64" in instruction.opcode else 1)
        offsets = [unit * instruction.take_number(name) for name in ("offset0", "offset1")]
    else:
        offsets = [instruction.take_number("offset")]
    return lambda wave: [
        (Lds, wave.active, (wave.v[address.value] + offset).astype(np.int64), slice(i * size, (i + 1) * size))
        for i, offset in enumerate(offsets)
    ]


def _is_pair(opcode):
    return any(mark in opcode for mark in ("read2", "write2", "2addr"))


def _gather(wave, pieces, size):
    rows = np.zeros((wave.size, size), np.uint8)
    for space, lanes, addresses, span in pieces:
        if lanes.any():
            rows[lanes, span] = space.gather(wave, lanes, addresses[lanes], span.stop - span.start)
    return rows


def _load(addressing, access):
    def build(instruction):
        instruction.ignore(*CACHE_HINTS)
        destination, *address = instruction.operands
        pieces, write = (
            addressing(instruction, access.size, *address),
            _into_registers(instruction, access, destination),
        )
        size = access.size * (1 + _is_pair(instruction.opcode))
        return lambda wave: write(wave, _gather(wave, pieces(wave), size))

    return build


def _store(addressing, access):
    def build(instruction):
        instruction.ignore(*CACHE_HINTS)
        address = list(instruction.operands)
        position = 0 if addressing is _buffer_addressing else 1
        sources = [address.pop(position) for _ in range(1 + _is_pair(instruction.opcode))]
        pieces = addressing(instruction, access.size, *address)

        def step(wave):
            rows = np.hstack([_from_registers(wave, access, source) for source in sources])
            for space, lanes, addresses, span in pieces(wave):
                if lanes.any():
                    space.scatter(wave, lanes, addresses[lanes], rows[lanes, span])

        return step

    return build


def _transposing_lds_load(instruction):
    """Each group of 16 lanes reads a matrix with 16 columns, 8 bytes a lane in row order. Lane l gets column l."""
    destination, address = instruction.operands
    pieces, element = (
        _lds_addressing(instruction, 8, address),
        np.uint16 if instruction.opcode.endswith("16") else np.uint8,
    )

    def step(wave):
        matrices = _gather(wave, pieces(wave), 8).view(element).reshape(wave.size // 16, -1, 16)
        wave.set_bytes(destination, np.ascontiguousarray(matrices.transpose(0, 2, 1)).reshape(wave.size, -1))

    return step


LDS_PAIRS = ("2", "2st64", "_2addr", "_2addr_stride64")
# The start of an opcode.
FAMILIES = {
    "global_load": (_load, _global_addressing),
    "global_store": (_store, _global_addressing),
    "buffer_load": (_load, _buffer_addressing),
    "buffer_store": (_store, _buffer_addressing),
    "flat_load": (_load, _flat_addressing),
    "flat_store": (_store, _flat_addressing),
    "scratch_load": (_load, _scratch_addressing),
    "scratch_store": (_store, _scratch_addressing),
    **{f"ds_{verb}{pair}": (_load, _lds_addressing) for verb in ("read", "load") for pair in ("", *LDS_PAIRS)},
    **{f"ds_{verb}{pair}": (_store, _lds_addressing) for verb in ("write", "store") for pair in ("", *LDS_PAIRS)},
}
BUILDERS = {
    **{
        f"{family}_{suffix}": direction(addressing, access)
        for family, (direction, addressing) in FAMILIES.items()
        for suffix, access in ACCESSES.items()
    },
    "ds_read_b64_tr_b8": _transposing_lds_load,
    "ds_read_b64_tr_b16": _transposing_lds_load,
}
