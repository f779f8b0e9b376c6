"""Runs a kernel over its grid: one workgroup after another, and in each one wave at a time, barrier to barrier."""

import itertools
import math
import struct
from dataclasses import dataclass, replace

import numpy as np

from .code_object import Kernel
from .disassembler import LONGEST_INSTRUCTION_BYTES, Disassembler
from .errors import SimulationError
from .instruction import EXEC, TTMP0
from .isa import build_step
from .memory import POISON
from .scalar import AT_BARRIER
from .wave import WORD, Wave

# The bits of a kernel's properties that ask for scalar registers, in the order in which these are filled.
USER_REGISTERS = (
    ("private segment buffer", 4),
    ("dispatch packet", 2),
    ("queue", 2),
    ("arguments", 2),
    ("dispatch id", 2),
    ("flat scratch", 2),
    ("private segment size", 1),
)
# A kernel with preloaded arguments starts with code that loads them, which hardware that preloads skips.
PRELOAD_PROLOGUE_BYTES = 256
# Scalar loads fetch whole blocks of arguments, so they may run past the last one.
ARGUMENT_PADDING_BYTES = 64


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple
    workgroup: tuple
    dynamic_lds_bytes: int
    arguments: bytes


def _argument_segment(launch):
    """The caller's arguments, and the hidden ones that the runtime adds."""
    segment = bytearray(launch.arguments.ljust(launch.kernel.argument_bytes, b"\0") + bytes(ARGUMENT_PADDING_BYTES))
    hidden = {}
    for axis, groups, size in zip("xyz", launch.grid, launch.workgroup, strict=True):
        hidden |= {f"hidden_block_count_{axis}": groups, f"hidden_group_size_{axis}": size}
    for argument in launch.kernel.arguments:
        if argument[".value_kind"] in hidden:
            at, size = argument[".offset"], argument[".size"]
            segment[at : at + size] = hidden[argument[".value_kind"]].to_bytes(size, "little")
    return segment


def _dispatch_packet(launch):
    threads = (groups * size for groups, size in zip(launch.grid, launch.workgroup, strict=True))
    return struct.pack("<2x4H2x3I40x", 3, *launch.workgroup, *threads)


class Dispatcher:
    def __init__(self, card, memory):
        self._memory = memory
        # RDNA runs each kernel with the wave size that its descriptor asks for.
        self._cards = {size: replace(card, wave_size=size) for size in (card.wave_size, 64)}
        self._disassemblers = {size: Disassembler(card) for size, card in self._cards.items()}

    def run(self, launch):
        segment = _argument_segment(launch)
        pointers = {
            "arguments": self._memory.store_new(segment),
            "dispatch packet": self._memory.store_new(_dispatch_packet(launch)),
        }
        user_registers = []
        for bit, (name, words) in enumerate(USER_REGISTERS):
            if launch.kernel.properties >> bit & 1:
                user_registers += [pointers.get(name, 0) >> 32 * i & WORD for i in range(words)]
        first_word, preloaded = divmod(launch.kernel.preload, 128)
        user_registers += struct.unpack_from(f"<{preloaded}I", segment, 4 * first_word)
        try:
            with np.errstate(all="ignore"):
                for group in itertools.product(*map(range, reversed(launch.grid))):
                    waves = list(self._start_waves(launch, group[::-1], user_registers))
                    while waves:
                        waves = [wave for wave in waves if self._run_wave(launch.kernel, wave) == AT_BARRIER]
        finally:
            for pointer in pointers.values():
                self._memory.free(pointer)

    def _start_waves(self, launch, group, user_registers):
        kernel, (width, height, _), threads = launch.kernel, launch.workgroup, math.prod(launch.workgroup)
        card = self._cards[kernel.wave_size]
        lds = np.full(kernel.lds_bytes + launch.dynamic_lds_bytes, POISON, np.uint8)
        group_ids = [index for axis, index in enumerate(group) if kernel.resources >> 7 + axis & 1]
        after_user_registers = kernel.resources >> 1 & 31
        for first_thread in range(0, threads, card.wave_size):
            wave = Wave(card, self._memory, lds, kernel.scratch_bytes)
            wave.pc = kernel.entry + (PRELOAD_PROLOGUE_BYTES if kernel.preload else 0)
            wave.s[: len(user_registers)] = user_registers
            wave.s[after_user_registers : after_user_registers + len(group_ids)] = group_ids
            if not card.is_cdna:
                x, y, z = group
                wave.s[TTMP0 + 7 : TTMP0 + 10] = y | z << 16, first_thread // wave.size << 25, x
            thread = first_thread + wave.lanes
            wave.v[0] = thread % width | thread // width % height << 10 | thread // (width * height) << 20
            wave.set_scalar(EXEC, 2, (1 << min(wave.size, threads - first_thread)) - 1)
            yield wave

    def _run_wave(self, kernel, wave):
        """Runs until the wave ends or reaches a barrier, and says which."""
        steps, text = kernel.steps, "the start"
        try:
            while True:
                step, wave.pc, text = steps.get(wave.pc) or self._decode(kernel, wave.pc)
                if stopped := step(wave):
                    return stopped
        except SimulationError as error:
            raise type(error)(f"{error}\n  at or after `{text}` in {kernel.name}") from None

    def _decode(self, kernel, address):
        code = self._memory.view(address, LONGEST_INSTRUCTION_BYTES).tobytes()
        text, size = self._disassemblers[kernel.wave_size].decode(code)
        opcode, step = build_step(text, self._cards[kernel.wave_size])
        kernel.opcodes.add(opcode)
        kernel.steps[address] = step, address + size, text
        return kernel.steps[address]
