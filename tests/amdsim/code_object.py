"""Reads AMD code objects: the offload bundle, the ELF file in it, and its kernels' descriptors and metadata.

The formats are described in LLVM's "Clang Offload Bundler" and "User Guide for AMDGPU Backend".
"""

import ctypes
import struct
from dataclasses import dataclass, field
from functools import cached_property

import msgpack

from .errors import SimulationError
from .system import debian_library

PT_LOAD, SHT_NOTE, SHT_DYNSYM, NT_AMDGPU_METADATA = 1, 7, 11, 32
ELF_MAGIC, COMPRESSED_MAGIC, ZSTD_MAGIC = b"\x7fELF", b"CCOB", b"\x28\xb5\x2f\xfd"


def elf_at(address):
    """Copies an ELF file from host memory. HIP is given no length, but the section headers come last."""
    header = ctypes.string_at(address, 64)
    if not header.startswith(ELF_MAGIC):
        raise SimulationError("the module is not an ELF file")
    sections_at, count = struct.unpack_from("<40xQ12xH", header)
    return ctypes.string_at(address, sections_at + 64 * count)


def _decompress(data):
    zstd = debian_library("libzstd.so.1")
    zstd.ZSTD_getFrameContentSize.restype = zstd.ZSTD_decompress.restype = ctypes.c_size_t
    frame = data[data.index(ZSTD_MAGIC) :]
    frame_size = ctypes.c_size_t(len(frame))
    size = zstd.ZSTD_getFrameContentSize(frame, frame_size)
    plain = ctypes.create_string_buffer(size)
    if zstd.ZSTD_decompress(plain, ctypes.c_size_t(size), frame, frame_size) != size:
        raise SimulationError("the compressed code object is damaged")
    return plain.raw


def _unbundle(data):
    if data.startswith(COMPRESSED_MAGIC):
        data = _decompress(data)
    if data.startswith(ELF_MAGIC):
        return data
    (count,), at = struct.unpack_from("<24xQ", data), 32
    for _ in range(count):
        offset, size, target_size = struct.unpack_from("<QQQ", data, at)
        at += 24 + target_size
        if b"gfx" in data[at - target_size : at]:
            return data[offset : offset + size]
    raise SimulationError("the bundle holds no GPU code")


def _round_to_word(size):
    return (size + 3) // 4 * 4


@dataclass
class Kernel:
    """A loaded kernel: what its descriptor and metadata say about starting it."""

    name: str
    entry: int
    lds_bytes: int
    scratch_bytes: int
    argument_bytes: int
    resources: int  # COMPUTE_PGM_RSRC2
    properties: int
    preload: int
    arguments: list
    #: The instructions decoded so far, by address.
    steps: dict = field(default_factory=dict)
    #: Their opcodes. An instruction is decoded when a wave first reaches it, so all of these were executed.
    opcodes: set = field(default_factory=set)

    @property
    def wave_size(self):
        return 32 if self.properties >> 10 & 1 else 64


class CodeObject:
    """A module. It is unpacked on first use, since hipBLASLt loads many that it never runs."""

    def __init__(self, data, memory):
        self._data, self._memory = data, memory

    def kernel(self, name):
        """The kernel of that name, or None."""
        if f"{name}.kd" not in self._symbols:
            return None
        descriptor = self._base + self._symbols[f"{name}.kd"]
        lds, scratch, argument_bytes, entry, *flags = struct.unpack(
            "<III4xq28xIHH4x", self._memory.view(descriptor, 64)
        )
        return Kernel(name, descriptor + entry, lds, scratch, argument_bytes, *flags, self._arguments[name])

    @cached_property
    def _elf(self):
        return _unbundle(self._data)

    @cached_property
    def _base(self):
        """Loads the segments into device memory, where kernels find their code and constants."""
        table, count = struct.unpack_from("<32xQ16xH", self._elf)
        headers = struct.iter_unpack("<I4xQQ8xQQ8x", self._elf[table : table + 56 * count])
        segments = [header[1:] for header in headers if header[0] == PT_LOAD]
        image = bytearray(max(address + size for _, address, _, size in segments))
        for offset, address, stored, _ in segments:
            image[address : address + stored] = self._elf[offset : offset + stored]
        return self._memory.store_new(image)

    @cached_property
    def _sections(self):
        """Type, contents and linked section of each."""
        table, count = struct.unpack_from("<40xQ12xH", self._elf)
        headers = struct.iter_unpack("<4xI16xQQI20x", self._elf[table : table + 64 * count])
        return [(kind, memoryview(self._elf)[offset : offset + size], link) for kind, offset, size, link in headers]

    @cached_property
    def _symbols(self):
        ((table, link),) = ((contents, link) for kind, contents, link in self._sections if kind == SHT_DYNSYM)
        names = bytes(self._sections[link][1])
        return {names[at : names.index(0, at)].decode(): value for at, value in struct.iter_unpack("<I4xQ8x", table)}

    @cached_property
    def _arguments(self):
        arguments = {}
        for kind, notes, _ in self._sections:
            while kind == SHT_NOTE and notes:
                name_size, size, note_type = struct.unpack_from("<III", notes)
                body = notes[12 + _round_to_word(name_size) :]
                if note_type == NT_AMDGPU_METADATA:
                    for kernel in msgpack.unpackb(body[:size])["amdhsa.kernels"]:
                        arguments[kernel[".name"]] = kernel.get(".args", [])
                notes = body[_round_to_word(size) :]
        return arguments
