"""A CUDA device, through the driver API."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from cuda.bindings import driver

from unigemm import BackendError, OutOfMemory, Refusal, Unsupported
from unigemm.arrays.library import Library
from unigemm.device import Device, Hardware, KernelImage
from unigemm_cublaslt import INSTALL
from unigemm_cublaslt.hardware import flops_per_us

_MAX_PITCH = 2**31 - 1
_SUSTAINED_BANDWIDTH = 0.93  # of the memory's peak
_STARTED_IN = os.getpid()
_LIBC = ctypes.CDLL(None)
_LIBC.malloc.restype = ctypes.c_void_p
_SEMAPHORE_BYTES = 64  # more than any C library's sem_t


def check(returned: Sequence[Any]) -> Any:
    """The value that a driver call returned after its status."""
    status = returned[0]
    if not status:
        return returned[1] if len(returned) > 1 else None
    if os.getpid() != _STARTED_IN or status == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise BackendError('CUDA cannot be used after a fork; start child processes with the "spawn" method')
    kind = OutOfMemory if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else BackendError
    raise kind(f"the CUDA driver reports {status.name}")


@functools.cache
def _driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def find_devices() -> list[Device] | Refusal:
    """Every CUDA device, or why there is none."""
    try:
        check(driver.cuInit(0))
    except (OSError, RuntimeError, BackendError) as error:
        return Refusal(f"no NVIDIA GPU can be used: {error}", "it needs an NVIDIA GPU and its driver")
    return [CudaDevice(index) for index in range(check(driver.cuDeviceGetCount()))]


def _hardware(handle: Any) -> Hardware:
    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(driver.cuDeviceGetAttribute(which, handle)))

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    multiprocessors = attribute("MULTIPROCESSOR_COUNT")
    transfers_per_us = 2 * attribute("MEMORY_CLOCK_RATE") / 1000
    return Hardware(
        kind="cuda",
        model=check(driver.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode(),
        arch=f"sm_{capability}",
        units=multiprocessors,
        memory_bytes=check(driver.cuDeviceTotalMem(handle)),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        bytes_per_us=max(1e5, _SUSTAINED_BANDWIDTH * transfers_per_us * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8),
        flops_per_us=flops_per_us(capability, multiprocessors),
    )


def _take_if_posted(semaphore: ctypes.c_void_p) -> bool:
    posted = bool(_LIBC.sem_trywait(semaphore) == 0)
    if posted:
        _LIBC.free(semaphore)
    return posted


class CudaDevice(Device):
    """One GPU, in the primary context that torch and CuPy also use."""

    def __init__(self, index: int) -> None:
        self._handle = check(driver.cuDeviceGet(index))
        super().__init__(index, _hardware(self._handle))
        self._context = -1  # retained on first use, since a context takes memory on a GPU that may go unused
        self._functions: dict[KernelImage, Any] = {}  # never unloaded, since a graph may launch them at any time
        self._lock = threading.Lock()
        self._last_capture = -1

    @property
    def library(self) -> Library:
        try:
            from unigemm.arrays.cupy_library import LIBRARY
        except ImportError as error:
            raise Unsupported(f"new arrays on {self} need CuPy ({error}); {INSTALL}") from error
        return LIBRARY

    def enter(self) -> object:
        status, current = driver.cuCtxGetCurrent()
        if not status and int(current) == self._context:
            return None
        if self._context < 0:
            self._context = int(check(driver.cuDevicePrimaryCtxRetain(self._handle)))
        check(driver.cuCtxSetCurrent(self._context))
        # A thread that had no context keeps this one, as it would after a call to the CUDA runtime.
        return current if int(current) else None

    def leave(self, previous: object) -> None:
        check(driver.cuCtxSetCurrent(previous))

    @contextmanager
    def current(self) -> Iterator[None]:
        # Loading a module or making a handle would otherwise spoil a capture that is under way.
        with super().current():
            relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            mode = check(driver.cuThreadExchangeStreamCaptureMode(relaxed))
            try:
                yield
            finally:
                driver.cuThreadExchangeStreamCaptureMode(mode)

    def download(self, host: int, pointer: int, width: int, height: int, pitch: int, stream: int) -> None:
        if height == 1 or pitch > _MAX_PITCH:
            for run in range(height):
                check(driver.cuMemcpyDtoHAsync(host + run * width, pointer + run * pitch, width, stream))
        else:
            copy = driver.CUDA_MEMCPY2D()
            copy.srcMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
            copy.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_HOST
            copy.srcDevice, copy.srcPitch, copy.dstHost, copy.dstPitch = pointer, pitch, host, width
            copy.WidthInBytes, copy.Height = width, height
            check(driver.cuMemcpy2DAsync(copy, stream))
        self.synchronize(stream)

    def upload(self, pointer: int, host: int, nbytes: int, stream: int) -> None:
        check(driver.cuMemcpyHtoDAsync(pointer, host, nbytes, stream))
        self.synchronize(stream)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        check(driver.cuMemcpyDtoDAsync(target, source, nbytes, stream))

    def synchronize(self, stream: int) -> None:
        check(driver.cuStreamSynchronize(stream))

    def time_us(self, work: Callable[[], object], stream: int) -> float:
        with ExitStack() as events:
            start, end = (check(driver.cuEventCreate(0)) for _ in range(2))
            for event in (start, end):
                events.callback(driver.cuEventDestroy, event)
            check(driver.cuEventRecord(start, stream))
            work()
            check(driver.cuEventRecord(end, stream))
            check(driver.cuEventSynchronize(end))
            return 1000 * float(check(driver.cuEventElapsedTime(start, end)))

    def capturing(self, stream: int) -> bool:
        return bool(stream and check(driver.cuStreamIsCapturing(stream)))  # the default stream cannot be captured

    @contextmanager
    def graph_memory(self, nbytes: int, stream: int) -> Iterator[int]:
        pointer = check(driver.cuMemAllocAsync(nbytes, stream))
        try:
            yield int(pointer)
        finally:
            check(driver.cuMemFreeAsync(pointer, stream))

    def keep_for_graph(self, owner: object, stream: int) -> None:
        # The driver reports a graph's end from a thread of its own, where no Python may run. So it posts a semaphore,
        # and later captures release what has been posted.
        ended = ctypes.c_void_p(_LIBC.malloc(_SEMAPHORE_BYTES))  # C's, as a graph may outlive Python's clean-up
        _LIBC.sem_init(ended, 0, 0)
        with self.current(), self._lock:
            info = driver.cuStreamGetCaptureInfo(stream)
            check(info)
            if int(info[2]) != self._last_capture:
                self._last_capture = int(info[2])
                self._kept_for_graphs = [entry for entry in self._kept_for_graphs if not _take_if_posted(entry[0])]
            post = driver.CUhostFn(ctypes.cast(_LIBC.sem_post, ctypes.c_void_p).value)
            flags = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
            tie = check(driver.cuUserObjectCreate(ended.value, post, 1, flags))
            check(
                driver.cuGraphRetainUserObject(
                    info[3], tie, 1, driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
                )
            )
            self._kept_for_graphs.append((ended, owner))

    @contextmanager
    def new_stream(self) -> Iterator[int]:
        with self.current():
            stream = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            yield int(stream)
        finally:
            driver.cuStreamSynchronize(stream)
            driver.cuStreamDestroy(stream)

    @contextmanager
    def graph_of(self, work: Callable[[], object], stream: int) -> Iterator[Callable[[], None]]:
        with super().current(), ExitStack() as made:
            check(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
            try:
                work()
            finally:
                ended = driver.cuStreamEndCapture(stream)
                made.callback(driver.cuGraphDestroy, ended[1])
            executable = check(driver.cuGraphInstantiate(check(ended), 0))
            made.callback(driver.cuGraphExecDestroy, executable)
            yield lambda: check(driver.cuGraphLaunch(executable, stream))

    def _function(self, image: KernelImage) -> Any:
        with self._lock:
            if image not in self._functions:
                module = check(driver.cuModuleLoadData(image.binary))
                function = check(driver.cuModuleGetFunction(module, image.name.encode()))
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(driver.cuFuncSetAttribute(function, limit, image.shared_bytes))
                if image.overlaps:  # two kernels share a multiprocessor only if they divide its memory alike
                    carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
                    check(driver.cuFuncSetAttribute(function, carveout, 100))
                self._functions[image] = function
            return self._functions[image]

    def _configuration(self, image: KernelImage, blocks: int) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = image.threads, 1, 1
        config.sharedMemBytes = image.shared_bytes
        attributes = []
        if image.overlaps:
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            attributes.append(overlap)
        if image.cluster > 1:
            cluster = driver.CUlaunchAttribute()
            cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = image.cluster, 1, 1
            attributes.append(cluster)
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def fixed_launcher(self, image: KernelImage, blocks: int, parameters: int, stream: int) -> Callable[[], int]:
        config = self._configuration(image, blocks)
        config.hStream = stream
        # The binding would convert each argument again at each call. The driver refuses a function in a wrong context.
        addresses = config.getPtr(), int(self._function(image)), parameters, None
        call = functools.partial(_driver_library().cuLaunchKernelEx, *map(ctypes.c_void_p.from_param, addresses))
        vars(call)["config"] = config
        return call

    def launcher(self, image: KernelImage, blocks: int, parameters: int) -> Callable[[int], None]:
        config = self._configuration(image, blocks)
        call = functools.partial(driver.cuLaunchKernelEx, config, self._function(image), parameters, 0)
        last_stream = 0

        def launch(stream: int) -> None:
            nonlocal last_stream
            if stream != last_stream:
                config.hStream = last_stream = stream
            returned = call()
            if returned[0]:
                check(returned)

        return launch
