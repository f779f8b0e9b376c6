"""The HIP runtime as the stand-in library presents it. Methods named like HIP's functions receive their calls."""

import atexit
import ctypes
import enum
import itertools
import threading
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

from .code_object import CodeObject, elf_at
from .dispatch import Dispatcher, Launch
from .errors import SimulationError
from .memory import ADDRESSES, GlobalMemory
from .streams import Mark, Stream
from .system import home


class Status(enum.IntEnum):
    """The values of hipError_t that are used here."""

    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    FILE_NOT_FOUND = 301
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    LAUNCH_FAILURE = 719
    CAPTURE_UNSUPPORTED = 900


class Refused(Exception):
    """A call that the real runtime would refuse too, with this status."""


class Streams(dict):
    def __missing__(self, handle):
        raise Refused(Status.INVALID_HANDLE)


class CardDescription(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char * 64) for name in ("arch", "name")),
        *((name, ctypes.c_uint64) for name in ("wave_size", "compute_units", "lds_bytes", "memory_bytes")),
    )


HANDLER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int)
# While any stream is being captured, the first may not be called, and the second only by a thread in the relaxed mode.
FORBIDDEN_IN_CAPTURE = {"hipFree", "hipMemcpy", "hipMemset", "hipDeviceSynchronize"}
NEED_RELAXED_MODE = {"hipMalloc", "hipHostMalloc"}
GLOBAL_MODE, RELAXED_MODE = 0, 2


def _put(address, value, ctype=ctypes.c_uint64):
    ctype.from_address(address).value = value


def _word_at(address):
    return ctypes.c_uint64.from_address(address).value


class Runtime:
    """Creating one attaches it to the stand-in library, for the rest of the process."""

    def __init__(self, card, device_count=1):
        self.card, self.device_count = card, device_count
        self.memory = GlobalMemory()
        #: Every launch so far, how often each HIP function was called, and what went wrong inside the simulator.
        self.launches, self.calls, self.faults = [], Counter(), []
        self._dispatcher = Dispatcher(card, self.memory)
        self._streams, self._objects, self._handles = Streams({0: Stream()}), {}, itertools.count(0x1000, 16)
        self._lock, self._thread = threading.RLock(), threading.local()
        self._handler = HANDLER(self._handle)
        library = ctypes.CDLL(str(home() / "runtime/libamdhip64.so"), ctypes.RTLD_GLOBAL)
        sizes = card.wave_size, card.compute_units, card.lds_bytes, card.memory_bytes
        description = CardDescription(card.arch.encode(), f"simulated {card.arch}".encode(), *sizes)
        library.amdsim_attach(self._handler, ctypes.byref(description))
        atexit.register(library.amdsim_attach, None, None)

    def _handle(self, function, arguments, count):
        name = function.decode()
        with self._lock:
            self.calls[name] += 1
            if not self.device_count and name != "hipGetDeviceCount":
                return Status.NO_DEVICE
            if self._is_forbidden(name) and any(stream.capture is not None for stream in self._streams.values()):
                return Status.CAPTURE_UNSUPPORTED
            try:
                getattr(self, name)(*arguments[:count])
            except Refused as refusal:
                return refusal.args[0]
            except Exception as error:  # An exception cannot pass through the C caller.
                traceback.print_exception(error, limit=0 if isinstance(error, SimulationError) else None)
                self.faults.append(error)
                return Status.LAUNCH_FAILURE
        return Status.SUCCESS

    def _is_forbidden(self, name):
        relaxed = getattr(self._thread, "capture_mode", GLOBAL_MODE) == RELAXED_MODE
        return name in FORBIDDEN_IN_CAPTURE or (name in NEED_RELAXED_MODE and not relaxed)

    def _register(self, address, thing, table=None):
        handle = next(self._handles)
        (self._objects if table is None else table)[handle] = thing
        _put(address, handle)

    def _forget(self, handle):
        del self._objects[handle]

    hipEventDestroy = hipGraphDestroy = hipGraphExecDestroy = hipModuleUnload = _forget

    # Devices

    def hipGetDeviceCount(self, count):
        _put(count, self.device_count, ctypes.c_int)
        if not self.device_count:
            raise Refused(Status.NO_DEVICE)

    def hipGetDevice(self, device):
        _put(device, getattr(self._thread, "device", 0), ctypes.c_int)

    def hipSetDevice(self, device):
        if device >= self.device_count:
            raise Refused(Status.INVALID_DEVICE)
        self._thread.device = device

    def hipDeviceSynchronize(self):
        for stream in list(self._streams.values()):
            stream.run()

    # Memory

    def hipMemGetInfo(self, free, total):
        _put(free, self.card.memory_bytes - self.memory.used_bytes)
        _put(total, self.card.memory_bytes)

    def hipMalloc(self, pointer, size):
        if size > self.card.memory_bytes - self.memory.used_bytes:
            raise Refused(Status.OUT_OF_MEMORY)
        _put(pointer, self.memory.allocate(size) if size else 0)

    def hipHostMalloc(self, pointer, size):
        block = np.zeros(size, np.uint8)
        self._objects[block.ctypes.data] = block
        _put(pointer, block.ctypes.data)

    def hipMallocAsync(self, pointer, size, stream):
        self.hipMalloc(pointer, size)

    def hipFree(self, pointer):
        self.hipDeviceSynchronize()
        if pointer and self._objects.pop(pointer, None) is None:
            self.memory.free(pointer)

    def hipFreeAsync(self, pointer, stream):
        # What a graph allocates is the graph's own, and is there again at each of its launches.
        if self._streams[stream].capture is None:
            self._streams[stream].submit(lambda: self.memory.free(pointer))

    def _bytes_at(self, address, size):
        if address in ADDRESSES:
            return self.memory.view(address, size)
        return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)

    def hipMemsetAsync(self, to, byte, size, stream):
        self._streams[stream].submit(lambda: self.memory.view(to, size).fill(byte & 0xFF))

    def hipMemcpyAsync(self, to, source, size, stream):
        self._streams[stream].submit(lambda: np.copyto(self._bytes_at(to, size), self._bytes_at(source, size)))

    def hipMemcpy2DAsync(self, to, to_pitch, source, source_pitch, width, height, stream):
        if width > min(to_pitch, source_pitch):
            raise Refused(Status.INVALID_VALUE)
        for row in range(height):
            self.hipMemcpyAsync(to + row * to_pitch, source + row * source_pitch, width, stream)

    def hipMemset(self, to, byte, size):
        self.hipMemsetAsync(to, byte, size, 0)
        self.hipStreamSynchronize(0)

    def hipMemcpy(self, to, source, size):
        self.hipMemcpyAsync(to, source, size, 0)
        self.hipStreamSynchronize(0)

    # Streams, graphs and events. No stream waits for the default one unless it is told to.

    def hipStreamCreateWithFlags(self, stream):
        self._register(stream, Stream(), self._streams)

    def hipStreamDestroy(self, stream):
        self._streams.pop(stream).run()

    def hipStreamSynchronize(self, stream):
        if self._streams[stream].capture is not None:
            raise Refused(Status.CAPTURE_UNSUPPORTED)
        self._streams[stream].run()

    def hipStreamWaitEvent(self, stream, event):
        self._streams[stream].submit(self._objects[event].wait)

    def hipStreamIsCapturing(self, stream, status):
        _put(status, self._streams[stream].capture is not None, ctypes.c_int)

    def hipStreamBeginCapture(self, stream):
        self._streams[stream].capture = []

    def hipThreadExchangeStreamCaptureMode(self, mode):
        cell = ctypes.c_int.from_address(mode)
        self._thread.capture_mode, cell.value = cell.value, getattr(self._thread, "capture_mode", GLOBAL_MODE)

    def hipStreamEndCapture(self, stream, graph):
        self._register(graph, self._streams[stream].capture)
        self._streams[stream].capture = None

    def hipGraphInstantiateWithFlags(self, executable, graph):
        self._register(executable, self._objects[graph])

    def hipGraphLaunch(self, executable, stream):
        for work in self._objects[executable]:
            self._streams[stream].submit(work)

    def hipEventCreate(self, event):
        self._register(event, None)

    def hipEventRecord(self, event, stream):
        self._objects[event] = Mark(self._streams[stream])

    def hipEventSynchronize(self, event):
        self._objects[event].wait()

    def hipEventElapsedTime(self, time_ms, start, stop):
        """The time that the simulation took, which says nothing about a card."""
        _put(time_ms, 1000 * (self._objects[stop].reached_at - self._objects[start].reached_at), ctypes.c_float)

    # Modules

    def hipModuleLoad(self, module, path):
        file = Path(ctypes.string_at(path).decode())
        if not file.exists():
            raise Refused(Status.FILE_NOT_FOUND)
        self._register(module, CodeObject(file.read_bytes(), self.memory))

    def hipModuleLoadData(self, module, image):
        self._register(module, CodeObject(elf_at(image), self.memory))

    def hipModuleGetFunction(self, function, module, name):
        kernel = self._objects[module].kernel(ctypes.string_at(name).decode())
        if kernel is None:
            raise Refused(Status.NOT_FOUND)
        self._register(function, kernel)

    def hipModuleLaunchKernel(self, function, *rest):
        *sizes, lds_bytes, stream, parameters, extra = rest
        kernel = self._objects[function]
        if 0 in sizes or kernel.lds_bytes + lds_bytes > self.card.lds_bytes:
            raise Refused(Status.INVALID_VALUE)
        arguments = _argument_bytes(kernel, parameters, extra)
        launch = Launch(kernel, tuple(sizes[:3]), tuple(sizes[3:]), lds_bytes, arguments)
        self.launches.append(launch)
        self._streams[stream].submit(lambda: self._dispatcher.run(launch))


def _argument_bytes(kernel, parameters, extra):
    """HIP takes either one pointer for each argument, or a list that names a packed buffer and its size."""
    explicit = [argument for argument in kernel.arguments if not argument[".value_kind"].startswith("hidden_")]
    if extra:
        _, buffer, _, size, _ = (_word_at(extra + 8 * i) for i in range(5))
        return ctypes.string_at(buffer, _word_at(size))
    if not parameters:
        raise SimulationError(f"{kernel.name} is launched without arguments")
    packed = b""
    for i, argument in enumerate(explicit):
        packed = packed.ljust(argument[".offset"], b"\0") + ctypes.string_at(
            _word_at(parameters + 8 * i), argument[".size"]
        )
    return packed
