"""The state of one wavefront."""

import ml_dtypes
import numpy as np

from .instruction import EXEC, SCALAR_REGISTERS, VECTOR_REGISTERS
from .memory import POISON

WORD = 0xFFFFFFFF
POISON_WORD = POISON * 0x01010101


class Wave:
    def __init__(self, card, memory, lds, scratch_bytes=0):
        self.size = card.wave_size
        self.lanes = np.arange(self.size)
        self.memory, self.lds = memory, lds
        self.scratch = np.full((self.size, scratch_bytes), POISON, np.uint8)
        self.s = [POISON_WORD] * SCALAR_REGISTERS
        self.v = np.full((VECTOR_REGISTERS, self.size), POISON_WORD, np.uint32)
        self.pc = 0
        self.scc = False
        #: The FP16_OVFL mode, which Triton turns on in any kernel that converts to fp8.
        self.saturates = False
        self.set_scalar(EXEC, 2, (1 << self.size) - 1)

    def scalar(self, first, words):
        if words == 1:
            return self.s[first]
        return sum(self.s[first + i] << 32 * i for i in range(words))

    def set_scalar(self, first, words, value):
        for i in range(words):
            self.s[first + i] = value >> 32 * i & WORD
        if first >= EXEC:
            #: Which lanes execute, as booleans.
            self.active = self.to_lanes(self.scalar(EXEC, 2))
            self.all_active = bool(self.active.all())

    def set_vector(self, register, values):
        """Writes the active lanes of a register."""
        if self.all_active:
            self.v[register] = values
        else:
            np.copyto(self.v[register], values, where=self.active, casting="unsafe")

    def narrow(self, values, dtype):
        """Rounds to float16 or fp8. In the saturating mode, finite values stay finite."""
        if self.saturates:
            largest = float(ml_dtypes.finfo(dtype).max)
            values = np.where(np.isfinite(values), np.clip(values, -largest, largest), values)
        return values.astype(dtype)

    def to_lanes(self, mask):
        """A lane mask as one boolean for each lane."""
        mask_bytes = np.frombuffer(mask.to_bytes(8, "little"), np.uint8)
        return np.unpackbits(mask_bytes, count=self.size, bitorder="little").view(bool)

    def to_mask(self, booleans):
        """One boolean for each lane as a lane mask, in which inactive lanes are 0."""
        return int.from_bytes(np.packbits(booleans & self.active, bitorder="little"), "little")

    def bytes_of(self, operand):
        """One row for each lane, of the bytes that it holds in a range of vector registers."""
        return np.ascontiguousarray(self.v[operand.value : operand.value + operand.words].T).view(np.uint8)

    def set_bytes(self, operand, rows):
        for i, column in enumerate(rows.view(np.uint32).T):
            self.set_vector(operand.value + i, column)
