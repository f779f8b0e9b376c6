"""Scalar instructions: arithmetic, comparisons, branches and scalar loads."""

import operator

import numpy as np

from .instruction import EXEC, VCC, Operand
from .operands import by_opcode, scalar_reader, scalar_writer
from .wave import WORD

# What a step returns to make its wave stop running.
AT_BARRIER, ENDED = "at a barrier", "ended"

# These order or schedule work. Here each instruction is complete before the next begins.
WITHOUT_EFFECT = """
    s_nop s_sleep s_setprio s_clause s_delay_alu s_sendmsg s_barrier_signal s_waitcnt s_wait_alu s_wait_loadcnt
    s_wait_storecnt s_wait_dscnt s_wait_kmcnt s_wait_loadcnt_dscnt s_wait_storecnt_dscnt s_wait_samplecnt
    s_wait_bvhcnt s_wait_expcnt s_icache_inv s_dcache_inv s_dcache_wb buffer_wbl2 buffer_inv buffer_wbinvl1_vol
    buffer_invl2 global_inv global_wb v_nop
""".split()  # noqa: SIM905

SCHEDULING_MODE, OVERFLOW_MODE = "hwreg(26, 0, 2)", "hwreg(HW_REG_MODE, 23, 1)"

COMPARISONS = {
    "eq": operator.eq,
    "lg": operator.ne,
    "gt": operator.gt,
    "ge": operator.ge,
    "lt": operator.lt,
    "le": operator.le,
}
LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "andn2": lambda a, b: a & ~b,
    "and_not1": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "or_not1": lambda a, b: a | ~b,
}


def _with_carry(total):
    return total, not 0 <= total <= WORD


def _with_overflow(total):
    return total, not -(1 << 31) <= total < 1 << 31


def _field(value, where, signed):
    width = where >> 16 & 0x7F
    sign = signed << width >> 1
    return (value >> (where & 63) & (1 << width) - 1 ^ sign) - sign


def _logic(bits):
    word = f"u{bits}"
    return {
        f"{word} <- {word}": {f"s_mov_b{bits}": int},
        f"{word} <- {word} {word} scc": {f"s_cselect_b{bits}": lambda a, b, scc: a if scc else b},
        f"{word} <- {word} old scc": {f"s_cmov_b{bits}": lambda a, old, scc: a if scc else old},
        f"{word} nonzero <- {word}": {f"s_not_b{bits}": operator.inv},
        f"{word} nonzero <- {word} {word}": {f"s_{name}_b{bits}": logic for name, logic in LOGIC.items()},
    }


def _shifts_and_bits(bits):
    word = f"u{bits}"
    return {
        f"{word} nonzero <- {word} u32": {
            f"s_lshl_b{bits}": lambda a, count: a << count % bits,
            f"s_lshr_b{bits}": lambda a, count: a >> count % bits,
            f"s_bfe_u{bits}": lambda a, where: _field(a, where, False),
        },
        f"{word} nonzero <- i{bits} u32": {
            f"s_ashr_i{bits}": lambda a, count: a >> count % bits,
            f"s_bfe_i{bits}": lambda a, where: _field(a, where, True),
        },
        f"u32 <- {word}": {
            f"s_ff1_i32_b{bits} s_ctz_i32_b{bits}": lambda a: (a & -a).bit_length() - 1,
            f"s_flbit_i32_b{bits} s_clz_i32_u{bits}": lambda a: bits - a.bit_length() if a else -1,
        },
        f"u32 nonzero <- {word}": {f"s_bcnt1_i32_b{bits}": int.bit_count},
        f"scc <- {word} u32": {
            f"s_bitcmp0_b{bits}": lambda a, bit: not a >> bit % bits & 1,
            f"s_bitcmp1_b{bits}": lambda a, bit: a >> bit % bits & 1,
        },
    }


def _comparisons(opcode, left, right):
    return {f"scc <- {left} {right}": {f"{opcode}_{name}_{left}": test for name, test in COMPARISONS.items()}}


# Besides the operands' types, a signature may name `scc`, the destination's `old` value, and `nonzero`: SCC is set
# if the result is not 0.
ARITHMETIC = {
    "u32 <- u32": {"s_brev_b32": lambda a: int(f"{a:032b}"[::-1], 2)},
    "u32 <- i32": {"s_flbit_i32 s_cls_i32": lambda a: -1 if a in (0, -1) else 32 - max(a, ~a).bit_length()},
    "u32 <- i16": {"s_movk_i32 s_sext_i32_i16": int},
    "u32 <- u16": {"s_sext_i32_i8": lambda a: (a & 0xFF ^ 0x80) - 0x80},
    "u32 <- u32 old": {
        "s_bitset0_b32": lambda bit, old: old & ~(1 << bit % 32),
        "s_bitset1_b32": lambda bit, old: old | 1 << bit % 32,
    },
    "i32 <- i16 old": {"s_mulk_i32": operator.mul},
    "i32 scc <- i16 old": {"s_addk_i32 s_addk_co_i32": lambda a, old: _with_overflow(a + old)},
    "u32 nonzero <- i32": {"s_abs_i32": abs},
    "u32 <- u32 u32": {
        "s_mul_i32": operator.mul,
        "s_mul_hi_u32": lambda a, b: a * b >> 32,
        "s_bfm_b32": lambda width, first: (1 << width % 32) - 1 << first % 32,
        "s_pack_ll_b32_b16": lambda a, b: a & 0xFFFF | b << 16,
        "s_pack_lh_b32_b16": lambda a, b: a & 0xFFFF | b & 0xFFFF0000,
        "s_pack_hl_b32_b16": lambda a, b: a >> 16 | b << 16,
        "s_pack_hh_b32_b16": lambda a, b: a >> 16 | b & 0xFFFF0000,
    },
    "u32 <- i32 i32": {"s_mul_hi_i32": lambda a, b: a * b >> 32},
    "u64 <- u64 u64": {"s_add_nc_u64": operator.add, "s_sub_nc_u64": operator.sub, "s_mul_u64": operator.mul},
    "u32 scc <- u32 u32": {
        "s_add_u32 s_add_co_u32": lambda a, b: _with_carry(a + b),
        "s_sub_u32 s_sub_co_u32": lambda a, b: _with_carry(a - b),
        "s_min_u32": lambda a, b: (min(a, b), a < b),
        "s_max_u32": lambda a, b: (max(a, b), a > b),
        **{f"s_lshl{n}_add_u32": lambda a, b, n=n: _with_carry((a << n) + b) for n in (1, 2, 3, 4)},
    },
    "u32 scc <- u32 u32 scc": {
        "s_addc_u32 s_add_co_ci_u32": lambda a, b, carry: _with_carry(a + b + carry),
        "s_subb_u32 s_sub_co_ci_u32": lambda a, b, borrow: _with_carry(a - b - borrow),
    },
    "i32 scc <- i32 i32": {
        "s_add_i32 s_add_co_i32": lambda a, b: _with_overflow(a + b),
        "s_sub_i32 s_sub_co_i32": lambda a, b: _with_overflow(a - b),
        "s_min_i32": lambda a, b: (min(a, b), a < b),
        "s_max_i32": lambda a, b: (max(a, b), a > b),
    },
}
OPERATIONS = by_opcode(
    ARITHMETIC,
    *(table(bits) for table in (_logic, _shifts_and_bits) for bits in (32, 64)),
    *(_comparisons("s_cmp", name, name) for name in ("i32", "u32", "u64")),
    _comparisons("s_cmpk", "i32", "i16"),
    _comparisons("s_cmpk", "u32", "u16"),
)


def _read_scc(wave):
    return wave.scc


def _arithmetic(instruction):
    results, sources, function = OPERATIONS[instruction.opcode]
    operands = iter(instruction.operands)
    destination = Operand("off") if results == ["scc"] else next(operands)
    implicit = {"scc": lambda: _read_scc, "old": lambda: scalar_reader(destination, results[0])}
    readers = [implicit[name]() if name in implicit else scalar_reader(next(operands), name) for name in sources]
    write, mask = scalar_writer(destination), (1 << 32 * destination.words) - 1
    flag = results[-1]

    def step(wave):
        value = function(*[read(wave) for read in readers])
        if len(results) == 1 and flag == "scc":
            wave.scc = bool(value)
            return
        if flag == "scc":
            value, wave.scc = value
        elif flag == "nonzero":
            wave.scc = bool(value & mask)
        write(wave, value)

    return step


def _save_exec(instruction):
    name, _, bits = instruction.opcode.removeprefix("s_").partition("_saveexec_b")
    destination, source = instruction.operands
    read, write, words = scalar_reader(source, f"u{bits}"), scalar_writer(destination), destination.words

    def step(wave):
        old = wave.scalar(EXEC, words)
        wave.set_scalar(EXEC, words, LOGIC[name](read(wave), old))
        write(wave, old)
        wave.scc = bool(wave.scalar(EXEC, words))

    return step


BRANCH_CONDITIONS = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: not wave.scalar(VCC, wave.size // 32),
    "s_cbranch_vccnz": lambda wave: wave.scalar(VCC, wave.size // 32),
    "s_cbranch_execz": lambda wave: not wave.scalar(EXEC, wave.size // 32),
    "s_cbranch_execnz": lambda wave: wave.scalar(EXEC, wave.size // 32),
}


def _branch(instruction):
    taken, distance_words = BRANCH_CONDITIONS[instruction.opcode], scalar_reader(instruction.operands[0], "i16")

    def step(wave):
        if taken(wave):
            wave.pc += 4 * distance_words(wave)

    return step


def _jump(instruction):
    """s_getpc saves the next instruction's address, s_setpc goes to an address, and s_swappc does both."""
    save = scalar_writer(Operand("off") if instruction.opcode == "s_setpc_b64" else instruction.operands[0])
    target = None if instruction.opcode == "s_getpc_b64" else scalar_reader(instruction.operands[-1], "u64")

    def step(wave):
        following = wave.pc
        if target:
            wave.pc = target(wave)
        save(wave, following)

    return step


NARROW_LOADS = {"s_load_u8": np.uint8, "s_load_i8": np.int8, "s_load_u16": np.uint16, "s_load_i16": np.int16}


def _load(instruction):
    destination, base, offset = instruction.operands
    read_base, read_offset = scalar_reader(base, "u64"), scalar_reader(offset, "i32")
    displacement = instruction.take_number("offset")
    instruction.ignore("glc")
    element = np.dtype(NARROW_LOADS.get(instruction.opcode, np.uint32))

    def step(wave):
        address = (read_base(wave) + read_offset(wave) + displacement) & -element.itemsize
        words = wave.memory.view(address, element.itemsize * destination.words).view(element).astype(np.uint32)
        wave.s[destination.value : destination.value + destination.words] = words.tolist()

    return step


def _set_hardware_register(instruction):
    if instruction.take(SCHEDULING_MODE):
        return lambda wave: None
    if instruction.take(OVERFLOW_MODE):
        return lambda wave: setattr(wave, "saturates", bool(instruction.operands[0].value & 1))
    raise instruction.unknown("hardware register")


def _constant_step(outcome):
    def build(instruction):
        instruction.ignore_everything()
        return lambda wave: outcome

    return build


LOAD_SIZES = ("dword", "dwordx2", "dwordx4", "dwordx8", "dwordx16", "b32", "b64", "b96", "b128", "b256", "b512")
BUILDERS = {
    **dict.fromkeys(OPERATIONS, _arithmetic),
    **{f"s_{name}_saveexec_b{bits}": _save_exec for name in LOGIC for bits in (32, 64)},
    **dict.fromkeys(BRANCH_CONDITIONS, _branch),
    **dict.fromkeys(("s_getpc_b64", "s_setpc_b64", "s_swappc_b64"), _jump),
    **{f"s_load_{size}": _load for size in LOAD_SIZES},
    **dict.fromkeys(NARROW_LOADS, _load),
    **dict.fromkeys(WITHOUT_EFFECT, _constant_step(None)),
    **dict.fromkeys(("s_barrier", "s_barrier_wait"), _constant_step(AT_BARRIER)),
    "s_setreg_imm32_b32": _set_hardware_register,
    "s_endpgm": _constant_step(ENDED),
}
