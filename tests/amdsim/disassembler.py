"""Turns machine code into assembly text, one instruction at a time, with LLVM's own disassembler."""

import ctypes

from .errors import UnknownInstruction
from .system import debian_library

LONGEST_INSTRUCTION_BYTES = 16
# In CDNA's encoding: the top byte of a 64-bit comparison, and the bit that makes it a v_cmpx.
LONG_COMPARISON, WRITES_EXEC = 0xD0, 1 << 20


class Disassembler:
    def __init__(self, card):
        self._is_cdna = card.is_cdna
        llvm = debian_library("libLLVM.so.*")
        for part in ("TargetInfo", "TargetMC", "Disassembler"):
            getattr(llvm, f"LLVMInitializeAMDGPU{part}")()
        # With true16, the text names the half of a register that a 16-bit operand is: v1.l or v1.h.
        features = b"" if card.is_cdna else f"+wavefrontsize{card.wave_size},+real-true16".encode()
        create = llvm.LLVMCreateDisasmCPUFeatures
        create.restype = ctypes.c_void_p
        self._context = create(b"amdgcn-amd-amdhsa", card.arch.encode(), features, None, 0, None, None)
        self._decode = llvm.LLVMDisasmInstruction
        self._decode.argtypes = [
            ctypes.c_void_p,
            ctypes.c_char_p,
            *[ctypes.c_uint64] * 2,
            ctypes.c_char_p,
            ctypes.c_size_t,
        ]
        self._text = ctypes.create_string_buffer(512)

    def decode(self, code):
        """The text and the size in bytes of the instruction that `code` starts with."""
        word = int.from_bytes(code[:4], "little")
        if self._is_cdna and word >> 24 == LONG_COMPARISON and word >> 16 & 0xFF >= 0x20 and word & WRITES_EXEC:
            # LLVM 21 rejects a v_cmpx whose destination is not exec. It differs from its v_cmp in one bit.
            text, size = self.decode((word ^ WRITES_EXEC).to_bytes(4, "little") + code[4:])
            return text.replace("v_cmp_", "v_cmpx_"), size
        size = self._decode(self._context, code, len(code), 0, self._text, len(self._text))
        if not size:
            raise UnknownInstruction(f"LLVM cannot decode {code.hex(' ', 4)}")
        return self._text.value.decode().strip(), size
