"""Applies the table of vector arithmetic in each form that it takes: plain, sub-dword, packed, dual and scalar."""

import re
from dataclasses import replace

import numpy as np

from . import cross_lane
from .instruction import EXEC, NAMED_OPERANDS, Instruction
from .operands import TYPES, vector_reader, vector_writer
from .vector_table import OPERATIONS, fma

HALVES = ("WORD_0", "WORD_1")
# On CDNA a 16-bit result clears the other half of its register, except for these.
KEEPS_OTHER_HALF = re.compile(r"v_(mad_[ui]|fma_f|div_fixup_f|m..3_[uif]|bitop3_b|add_i|sub_i)16")


def _saturating(instruction, function, dtype):
    if dtype.kind == "f":
        return lambda *values: np.clip(np.nan_to_num(function(*values)), 0, 1)
    if not re.match("v_(add|sub|subrev)_(nc_)?[ui]", instruction.opcode):
        raise instruction.unknown("modifier clamp")
    limits = np.iinfo(dtype)
    return lambda *values: np.clip(function(*[x.astype(np.int64) for x in values]), limits.min, limits.max)


def _result_writer(instruction, operand, type_name, high_half):
    if part := instruction.take("dst_sel"):
        return vector_writer(instruction, operand, type_name, part, instruction.take("dst_unused"))
    if type_name.endswith("16") and (not instruction.card.is_cdna or KEEPS_OTHER_HALF.match(instruction.opcode)):
        return vector_writer(instruction, operand, type_name, HALVES[high_half or operand.high_half])
    return vector_writer(instruction, operand, type_name)


def _compute_and_write(instruction, operation):
    """The two halves of a step. They are apart so that a dual instruction can read everything before it writes."""
    results, sources, function = operation
    destinations, inputs = instruction.operands[: len(results)], instruction.operands[len(results) :]
    if sources[-1] == "old":
        inputs, sources = [*inputs, destinations[0]], [*sources[:-1], results[0]]
    if len(inputs) != len(sources):
        raise instruction.unknown("number of operands")
    high_halves = [0] * (len(sources) + 1)
    if any(name.endswith("16") for name in results + sources):
        high_halves = instruction.take_list("op_sel", high_halves)
    readers = [
        vector_reader(instruction, operand, name, instruction.take(f"src{i}_sel", "WORD_1" if high else "DWORD"))
        for i, (operand, name, high) in enumerate(zip(inputs, sources, high_halves, strict=False))
    ]
    writers = [_result_writer(instruction, *pair, high_halves[-1]) for pair in zip(destinations, results, strict=True)]
    if instruction.take("clamp"):
        function = _saturating(instruction, function, TYPES[results[0]])
    if "_dpp " in instruction.text:
        readers[0], writers[0] = cross_lane.with_dpp(instruction, readers[0], writers[0])

    def compute(wave):
        return function(*[read(wave) for read in readers])

    def write_each(wave, values):
        for write, value in zip(writers, values, strict=True):
            write(wave, value)

    return compute, writers[0] if len(writers) == 1 else write_each


def arithmetic(instruction, operation=None):
    compute, write = _compute_and_write(instruction, operation or OPERATIONS[instruction.opcode])
    return lambda wave: write(wave, compute(wave))


def _compare_to_exec(instruction):
    """CDNA also writes the mask to a named destination, RDNA does not."""
    execution_mask = replace(NAMED_OPERANDS["exec"], words=instruction.card.wave_size // 32)
    if not instruction.card.is_cdna:
        instruction.operands.insert(0, execution_mask)
    compute, write = _compute_and_write(instruction, OPERATIONS[instruction.opcode.replace("cmpx", "cmp")])

    def step(wave):
        passed = compute(wave)
        write(wave, passed)
        wave.set_scalar(EXEC, execution_mask.words, wave.to_mask(passed))

    return step


def _dual(instruction):
    instruction.ignore_everything()
    halves = []
    for text in instruction.text.split(" :: "):
        half = Instruction(text.replace("v_dual_", "v_"), instruction.card)
        if half.opcode not in OPERATIONS:
            raise instruction.unknown("opcode")
        if half.opcode == "v_cndmask_b32":
            half.operands.append(NAMED_OPERANDS["vcc_lo"])
        halves.append(_compute_and_write(half, OPERATIONS[half.opcode]))
        half.check_all_taken()
    (compute_x, write_x), (compute_y, write_y) = halves

    def step(wave):
        x, y = compute_x(wave), compute_y(wave)
        write_x(wave, x)
        write_y(wave, y)

    return step


def _half_reader(instruction, operand, type_name, half):
    """Reads one half of a packed operand: 16 bits of a register, or one register of a pair."""
    if type_name.endswith("16"):
        return vector_reader(instruction, operand, type_name, HALVES[half])
    if operand.kind in ("vector", "scalar"):
        return vector_reader(instruction, replace(operand, value=operand.value + half), type_name)
    return vector_reader(instruction, NAMED_OPERANDS["off"] if half else operand, type_name)


def _packed(instruction):
    (result,), sources, function = OPERATIONS[instruction.opcode.replace("v_pk_", "v_")]
    destination, *inputs = instruction.operands
    readers = []
    for selection, negation, default in (("op_sel", "neg_lo", 0), ("op_sel_hi", "neg_hi", 1)):
        halves, signs = instruction.take_list(selection, [default] * 3), instruction.take_list(negation, [0] * 3)
        readers.append(
            [
                _half_reader(instruction, replace(operand, negated=bool(sign)), name, half)
                for operand, name, half, sign in zip(inputs, sources, halves, signs, strict=False)
            ]
        )

    def step(wave):
        values = [function(*[read(wave) for read in half]) for half in readers]
        wave.set_bytes(destination, np.stack(values, axis=1).astype(TYPES[result]))

    return step


def _packed_move(instruction):
    destination, *inputs = instruction.operands
    halves = instruction.take_list("op_sel", [0, 0])
    instruction.ignore("op_sel_hi")
    readers = [_half_reader(instruction, operand, "u32", half) for operand, half in zip(inputs, halves, strict=True)]
    return lambda wave: wave.set_bytes(destination, np.stack([read(wave) for read in readers], axis=1))


def _pack_float16(instruction):
    destination, *inputs = instruction.operands
    readers = [vector_reader(instruction, operand, "f32") for operand in inputs]

    def step(wave):
        wave.set_bytes(destination, wave.narrow(np.stack([read(wave) for read in readers], axis=1), np.float16))

    return step


MIXED_RESULTS = {
    "v_fma_mix_f32": ("f32", None),
    "v_fma_mixlo_f16": ("f16", "WORD_0"),
    "v_fma_mixhi_f16": ("f16", "WORD_1"),
}


def _mixed_fma(instruction):
    """op_sel_hi says which sources are float16, and op_sel which half holds each."""
    destination, *inputs = instruction.operands
    halves, narrow = instruction.take_list("op_sel", [0] * 3), instruction.take_list("op_sel_hi", [0] * 3)
    readers = [
        vector_reader(instruction, operand, *(("f16", HALVES[half]) if is_narrow else ("f32",)))
        for operand, half, is_narrow in zip(inputs, halves, narrow, strict=True)
    ]
    write = vector_writer(instruction, destination, *MIXED_RESULTS[instruction.opcode])
    return lambda wave: write(wave, fma(*[read(wave) for read in readers]).astype(np.float32))


def _truth_table(instruction):
    rows = instruction.take_number("bitop3")
    type_name = f"u{instruction.opcode[-2:]}"

    def function(a, b, c):
        terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if rows >> i & 1]
        return np.bitwise_or.reduce(terms)

    return arithmetic(instruction, ([type_name], [type_name] * 3, function))


def _scalar_float(instruction):
    """RDNA's scalar unit has float arithmetic. It is the vector operation, of which one lane is kept."""
    results, sources, function = OPERATIONS[SCALAR_FLOATS[instruction.opcode]]
    if results != ["mask"]:
        return arithmetic(instruction, (results, sources, function))
    read_a, read_b = (vector_reader(instruction, operand, sources[0]) for operand in instruction.operands)

    def step(wave):
        wave.scc = bool(function(read_a(wave), read_b(wave))[0])

    return step


def _matching(pattern):
    return [opcode for opcode in OPERATIONS if re.fullmatch(pattern, opcode)]


SCALAR_FLOATS = {
    prefix + opcode[2:]: opcode for opcode in _matching(r"v_\w+_f(16|32)(_.32)?") for prefix in ("s_", "v_s_")
}
BUILDERS = {
    **dict.fromkeys(OPERATIONS, arithmetic),
    **dict.fromkeys(SCALAR_FLOATS, _scalar_float),
    **dict.fromkeys(MIXED_RESULTS, _mixed_fma),
    **{opcode.replace("cmp", "cmpx"): _compare_to_exec for opcode in _matching(r"v_cmp_\w+")},
    **{f"v_dual_{opcode[2:]}": _dual for opcode in _matching(r"v_\w+32")},
    **{
        f"v_pk_{opcode[2:]}": _packed
        for opcode in _matching(r"v_(add|sub|mul|fma|min|max|.shrrev|lshlrev)_\w*(16|f32)")
    },
    "v_cvt_pk_f16_f32": _pack_float16,
    "v_pk_mov_b32": _packed_move,
    "v_bitop3_b16": _truth_table,
    "v_bitop3_b32": _truth_table,
}
