"""Compiles a kernel ahead of time, with no GPU, and launches it through the device's own driver binding."""

import contextlib
import ctypes
import functools
import struct
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from unigemm import BackendError
from unigemm.device import Device, Hardware, KernelImage
from unigemm.errors import warn_once
from unigemm.hookspec import Launch
from unigemm.layout import FULL_ALIGNMENT
from unigemm_triton.tensor_map import EncodedMap, TensorMap

_TRITON_SCRATCH_POINTERS = 2  # that it appends to every kernel's arguments
_MOST_POINTERS = 16
# An option of ours: in a run of multiply-adds, a warp lets others start matrix instructions. ptxas does it from 12.9.
YIELDING = "yielding"
_MARKED_PTX_VERSION = 87  # the default, but naming it tells such a kernel from others, in the cache and in the hook


class Pointer(NamedTuple):
    """An argument that each launch takes from its pointers."""

    slot: int
    element: str  # in Triton's spelling
    alignment: int = FULL_ALIGNMENT


class Number(NamedTuple):
    """An argument whose value is fixed for a launcher, but is not compiled in."""

    value: float
    type: str  # "i32", "i64", "fp32" or "fp64"
    multiple_of: int = 1


_Passed = Pointer | Number | TensorMap
_STRUCT_CODES = {"i32": "i", "i64": "q", "fp32": "f", "fp64": "d"}
_compiling = threading.Lock()  # Triton's front end is not safe from threads


def _leaves(argument: object, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], object]]:
    if isinstance(argument, tuple) and not isinstance(argument, _Passed):
        for position, item in enumerate(argument):
            yield from _leaves(item, (*path, position))
    else:
        yield path, argument


def _type_of(argument: object) -> object:
    if isinstance(argument, TensorMap):
        return argument.triton_type
    if isinstance(argument, Pointer | Number):
        return f"*{argument.element}" if isinstance(argument, Pointer) else argument.type
    if isinstance(argument, tuple):
        return getattr(type(argument), "_make", tuple)(map(_type_of, argument))
    return "constexpr"


def _target(kind: str, arch: str) -> Any:
    if kind == "cuda":
        return GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


def _assemble_as_for_blackwell(backend: Any, stages: dict[str, Any], options: Any, _: object, capability: int) -> None:
    """Triton 3.6 brings ptxas 12.9 too, but uses it only for Blackwell. Other threads' kernels also pass this hook."""
    if getattr(options, "ptx_version", None) == _MARKED_PTX_VERSION:
        newer = type(backend)(_target("cuda", "sm_100"))
        stages["cubin"] = lambda code, metadata: newer.make_cubin(code, metadata, options, capability)


@functools.cache
def _compile(
    kernel: Any, types: tuple[object, ...], constants: Any, multiples: Any, options: Any, kind: str, arch: str
) -> Any:
    source_type = ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        source_type = GluonASTSource
    wrapped = {path: triton.language.constexpr(value) for path, value in constants}
    attributes = {path: [["tt.divisibility", multiple]] for path, multiple in multiples}
    source = source_type(kernel, dict(zip(kernel.arg_names, types, strict=True)), wrapped, attributes)
    chosen = {"enable_fp_fusion": True, **dict(options)}
    with _compiling, contextlib.ExitStack() as stack:
        if chosen.pop(YIELDING, False) and triton.knobs.nvidia.ptxas.version == "12.8":
            stack.enter_context(triton.knobs.runtime.scope())
            triton.knobs.runtime.add_stages_inspection_hook = _assemble_as_for_blackwell
            chosen["ptx_version"] = _MARKED_PTX_VERSION
        try:
            return triton.compile(source, _target(kind, arch), chosen)
        except OSError as error:
            # Triton compiles only into a folder that it can write, which a read-only home does not give it.
            notice = f"compiled kernels are not saved in {triton.knobs.cache.dir}: {error.strerror}"
            stack.enter_context(triton.knobs.cache.scope())
            triton.knobs.cache.dir = stack.enter_context(tempfile.TemporaryDirectory())
            compiled = triton.compile(source, _target(kind, arch), chosen)
    warn_once(notice, f"{notice}; set TRITON_CACHE_DIR to a folder that can be written")
    return compiled


class KernelCall(NamedTuple):
    """A kernel with its arguments, in order: Pointers, Numbers, constants to compile in, and tuples of them all."""

    kernel: Any
    arguments: tuple[object, ...]
    blocks: int
    options: Mapping[str, object]  # Triton's, such as num_warps
    shared_bytes: int = 0  # for a kernel that lays out its shared memory itself
    cluster: int = 1

    def compile(self, hardware: Hardware) -> Any:
        """Triton's compiled kernel, which it also keeps on disk."""
        constants, multiples = [], []
        for path, leaf in _leaves(self.arguments, ()):
            if not isinstance(leaf, _Passed):
                constants.append((path, leaf))
            elif isinstance(leaf, TensorMap):
                continue
            elif (multiple := leaf.alignment if isinstance(leaf, Pointer) else leaf.multiple_of) > 1:
                multiples.append((path, multiple))
        types, options = tuple(map(_type_of, self.arguments)), tuple(self.options.items())
        return _compile(self.kernel, types, tuple(constants), tuple(multiples), options, hardware.kind, hardware.arch)

    def bind(self, device: Device) -> Launch:
        """Compiles and loads the kernel, and returns its launch."""
        if not self.blocks:
            return lambda pointers, stream: None
        compiled = self.compile(device.hardware)
        about = compiled.metadata
        shared = max(about.shared, self.shared_bytes)
        if shared > device.hardware.shared_bytes:
            raise BackendError(f"{about.name} needs {shared} bytes of shared memory, more than {device} has")
        threads, overlaps = about.num_warps * about.target.warp_size, bool(self.options.get("launch_pdl"))
        image = KernelImage(compiled.kernel, about.name, threads, shared, overlaps, self.cluster)

        passed = [leaf for _, leaf in _leaves(self.arguments, ()) if isinstance(leaf, _Passed)]
        with device.current():
            parameters = _Parameters(passed)
            start = device.launcher(image, self.blocks, parameters.address)
        lock = threading.Lock()

        def launch(pointers: Sequence[int], stream: int) -> None:
            with lock:
                if pointers != parameters.pointers:
                    parameters.point_to(pointers)
                start(stream)

        def fix(pointers: Sequence[int], stream: int) -> Callable[[], int]:
            with device.current():
                own = _Parameters(passed)
                own.point_to(pointers)
                fixed = device.fixed_launcher(image, self.blocks, own.address, stream)
            vars(fixed)["parameters"] = own  # which it knows only by their address
            return fixed

        vars(launch)["fix"] = fix
        return launch


class _Parameters:
    """A kernel's arguments as the driver reads them, through the `void *[]` at `address`."""

    __slots__ = ("_cells", "_maps", "_places", "address", "pointers")

    def __init__(self, passed: Sequence[_Passed]) -> None:
        # Each argument has a cell of eight bytes. The first cells take a launch's pointers, all in one step.
        self._cells = cells = (ctypes.c_uint64 * (_MOST_POINTERS + len(passed) + _TRITON_SCRATCH_POINTERS))()
        encoded = {leaf: EncodedMap(leaf) for leaf in passed if isinstance(leaf, TensorMap)}
        places = []
        for cell, leaf in enumerate([*passed, *[Number(0, "i64")] * _TRITON_SCRATCH_POINTERS], _MOST_POINTERS):
            if isinstance(leaf, Number):
                struct.pack_into(_STRUCT_CODES[leaf.type], cells, 8 * cell, leaf.value)
            place = ctypes.addressof(cells) + 8 * (leaf.slot if isinstance(leaf, Pointer) else cell)
            # Triton follows a map with its sizes and strides, which our kernels do not read.
            places += [encoded[leaf].address, *[place] * 4] if isinstance(leaf, TensorMap) else [place]
        self._maps, self._places = tuple(encoded.values()), (ctypes.c_void_p * len(places))(*places)
        self.address = ctypes.addressof(self._places)
        self.pointers: list[int] = []  # that the arguments now hold

    def point_to(self, pointers: Sequence[int]) -> None:
        self.pointers = []  # so that an error here leaves none that look stored
        _POINTER_STORES[len(pointers)](self._cells, 0, *pointers)
        for each in self._maps:
            if pointers[each.slot] != each.pointer:
                each.move_to(pointers[each.slot])
        self.pointers = list(pointers)


_POINTER_STORES = [struct.Struct(f"{count}Q").pack_into for count in range(_MOST_POINTERS + 1)]
