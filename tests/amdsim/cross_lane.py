"""Instructions that move data between the lanes of a wave."""

import re

import numpy as np

from .operands import scalar_reader, scalar_writer, vector_reader

ROW = 16
NO_LANE = -1


def _within_row(lanes, position):
    return np.where((position >= 0) & (position < ROW), lanes // ROW * ROW + position, NO_LANE)


def _row_broadcast(lanes, last):
    """Lane 15 of each row goes to the next row; or lane 31 goes to the upper half of the wave."""
    span = int(last) + 1
    return np.where(lanes >= span, lanes // span * span - 1, NO_LANE)


# Data-parallel primitives: the lane from which each lane takes its first source.
DPP_SOURCES = {
    "quad_perm": lambda lanes, order: lanes // 4 * 4 + np.array(re.findall(r"\d", order), int)[lanes % 4],
    "row_shl": lambda lanes, count: _within_row(lanes, lanes % ROW + int(count)),
    "row_shr": lambda lanes, count: _within_row(lanes, lanes % ROW - int(count)),
    "row_ror": lambda lanes, count: _within_row(lanes, (lanes - int(count)) % ROW),
    "row_xmask": lambda lanes, mask: lanes ^ int(mask),
    "row_mirror": lambda lanes, _: lanes ^ 15,
    "row_half_mirror": lambda lanes, _: lanes ^ 7,
    "row_bcast": _row_broadcast,
}


def with_dpp(instruction, read, write):
    """Wraps the reader of an instruction's first source and the writer of its result."""
    lanes = np.arange(instruction.card.wave_size)
    found = [pattern(lanes, value) for name, pattern in DPP_SOURCES.items() if (value := instruction.take(name))]
    if len(found) != 1 or instruction.operands[0].kind != "vector":
        raise instruction.unknown("DPP modifier")
    (source,), register = found, instruction.operands[0].value
    rows, banks = instruction.take_number("row_mask", 15), instruction.take_number("bank_mask", 15)
    enabled = (rows >> lanes // ROW & banks >> lanes // 4 % 4 & 1).astype(bool)
    # A lane without a source reads 0 with bound_ctrl, and otherwise keeps its old result.
    reads_zero = bool(instruction.take("bound_ctrl"))

    def has_source(wave):
        return (source != NO_LANE) & wave.active[source]

    def read_moved(wave):
        values = read(wave)[source]
        values[~has_source(wave)] = 0
        return values

    def write_enabled(wave, values):
        skipped, old = ~(enabled & (has_source(wave) | reads_zero)), wave.v[register].copy()
        write(wave, values)
        wave.v[register, skipped] = old[skipped]

    return read_moved, write_enabled


def _read_lane(instruction):
    destination, source, *lane = instruction.operands
    write = scalar_writer(destination)
    choose = scalar_reader(lane[0]) if lane else lambda wave: wave.active.argmax()
    return lambda wave: write(wave, int(wave.v[source.value, choose(wave) % wave.size]))


def _write_lane(instruction):
    destination, source, lane = instruction.operands
    read, choose = scalar_reader(source), scalar_reader(lane)

    def step(wave):
        wave.v[destination.value, choose(wave) % wave.size] = read(wave)

    return step


def _count_lower_lanes(instruction):
    destination, *inputs = instruction.operands
    read_mask, read_addend = (vector_reader(instruction, operand, "u32") for operand in inputs)
    first_lane = 32 * ("_hi_" in instruction.opcode)
    lower = (1 << np.clip(np.arange(instruction.card.wave_size) - first_lane, 0, 32)) - 1
    return lambda wave: wave.set_vector(
        destination.value, np.bitwise_count(read_mask(wave) & lower) + read_addend(wave)
    )


def _pull(wave, destination, source, lanes):
    wave.set_vector(destination.value, (wave.v[source.value] * wave.active)[lanes % wave.size])


def _backward_permute(instruction):
    destination, address, source = instruction.operands
    offset = instruction.take_number("offset")
    return lambda wave: _pull(wave, destination, source, (wave.v[address.value] + offset) // 4)


def _swizzle(instruction):
    swap = re.fullmatch(r"swizzle\(SWAP,(\d+)\)", instruction.take("offset", ""))
    if not swap:
        raise instruction.unknown("modifier offset")
    return lambda wave: _pull(wave, *instruction.operands, wave.lanes ^ int(swap[1]))


def _permute_across_rows(instruction):
    destination, source, *selectors = instruction.operands
    read_low, read_high = map(scalar_reader, selectors)
    fetches_inactive, _ = instruction.take_list("op_sel", [0, 0])

    def step(wave):
        if not (fetches_inactive or wave.all_active):
            raise instruction.unknown("use with inactive lanes")
        nibbles = read_low(wave) | read_high(wave) << 32
        positions = np.array([nibbles >> 4 * i & 15 for i in range(ROW)])
        wave.set_vector(
            destination.value, wave.v[source.value, (wave.lanes ^ ROW) // ROW * ROW + positions[wave.lanes % ROW]]
        )

    return step


def _swap_rows(instruction):
    """The odd rows of the first register trade places with the even rows of the second."""
    first, second = (operand.value for operand in instruction.operands)
    row = 32 if "32_swap" in instruction.opcode else 16

    def step(wave):
        odd, partner = wave.lanes & row != 0, wave.lanes ^ row
        a, b = wave.v[first].copy(), wave.v[second].copy()
        wave.set_vector(first, np.where(odd, b[partner], a))
        wave.set_vector(second, np.where(odd, b, a[partner]))

    return step


BUILDERS = {
    "v_readlane_b32": _read_lane,
    "v_readfirstlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_mbcnt_lo_u32_b32": _count_lower_lanes,
    "v_mbcnt_hi_u32_b32": _count_lower_lanes,
    "ds_bpermute_b32": _backward_permute,
    "ds_swizzle_b32": _swizzle,
    "v_permlanex16_b32": _permute_across_rows,
    "v_permlane16_swap_b32": _swap_rows,
    "v_permlane32_swap_b32": _swap_rows,
}
