"""An array library on a device, with the few things that tests need from it."""

import contextlib
import functools
import importlib.util

import numpy as np
import pytest

from unigemm.arrays import library_of
from unigemm.plugins import find_device, registry
from unigemm.random_problems import random_problem
from unigemm.transfer import upload

VENDOR_BACKENDS = {"cpu": "reference", "cuda": "cublaslt", "hip": "hipblaslt"}


class Place:
    def __init__(self, device, sample):
        self.device, self.array_type, self.library = device, type(sample), library_of(sample, "sample")
        self.gpu = device != "cpu"
        self.vendor_backend = VENDOR_BACKENDS[device.partition(":")[0]]
        self.backends = [self.vendor_backend, "triton"] if self.gpu else [self.vendor_backend]

    @property
    def hardware(self):
        return find_device(self.device).hardware

    def array(self, values, dtype=None):
        return upload(np.asarray(values, dtype), self.library, find_device(self.device))

    def random(self, spec, seed=0, init="normal"):
        return random_problem(spec, self.device, seed, init, self.library)


class NumpyPlace(Place):
    negative_strides = True

    def __init__(self):
        super().__init__("cpu", np.empty(1))


class TorchPlace(Place):
    negative_strides = False

    def __init__(self, device):
        self.torch = pytest.importorskip("torch")
        super().__init__(device, self.torch.empty(1))

    def new_stream(self):
        return self.torch.cuda.Stream()

    def using(self, stream):
        return self.torch.cuda.stream(stream)

    def delay(self):
        self.torch.cuda._sleep(50_000_000)

    def capture(self, work, stream=None):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph, stream=stream):
            result = work()
        return result, graph.replay

    def synchronize(self):
        self.torch.cuda.synchronize()


class CupyPlace(Place):
    negative_strides = True

    def __init__(self, device):
        self.cupy = pytest.importorskip("cupy")
        super().__init__(device, self.cupy.empty(1))

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def delay(self):
        source = 'extern "C" __global__ void spin() { long long t = clock64(); while (clock64() - t < 50000000); }'
        self.cupy.RawKernel(source, "spin")((1,), (1,), ())

    def capture(self, work, stream=None):
        self.synchronize()
        with stream or self.new_stream() as stream, contextlib.ExitStack() as failure:
            stream.begin_capture()
            failure.callback(stream.end_capture)
            result = work()
            failure.pop_all()
            graph = stream.end_capture()
        return result, lambda: graph.launch()

    def synchronize(self):
        self.cupy.cuda.Device().synchronize()


class HipPlace(Place):
    """unigemm's own arrays on an AMD GPU, real or simulated."""

    negative_strides = True

    def __init__(self):
        from rocm.bindings import hip

        from unigemm_hipblaslt.array import asarray
        from unigemm_hipblaslt.calls import call

        self.hip, self.call = hip, call
        super().__init__("hip:0", asarray(np.empty(1)))

    def new_stream(self):
        return int(self.call(self.hip.hipStreamCreateWithFlags, self.hip.hipStreamNonBlocking))

    def using(self, stream):
        return self.library.using(stream, find_device(self.device))

    def delay(self):
        device, nbytes = find_device(self.device), 1 << 28
        _array, pointer = self.library.allocate("uint8", (nbytes,), device, "a delay")
        # The simulator already runs work as late as it may.
        for _ in range(0 if self.hardware.simulated else 100):
            self.call(self.hip.hipMemsetAsync, pointer, 0, nbytes, self.library.stream_reader(device)())

    def capture(self, work, stream=None):
        hip, stream = self.hip, stream or self.new_stream()
        self.synchronize()
        self.call(hip.hipStreamBeginCapture, stream, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal)
        try:
            with self.using(stream):
                result = work()
        finally:
            graph = self.call(hip.hipStreamEndCapture, stream)
        executable = self.call(hip.hipGraphInstantiateWithFlags, graph, 0)
        return result, lambda: self.call(hip.hipGraphLaunch, executable, stream)

    def synchronize(self):
        self.call(self.hip.hipDeviceSynchronize)


PLACES = {
    "numpy-cpu": NumpyPlace,
    "torch-cpu": functools.partial(TorchPlace, "cpu"),
    "cupy-cuda": functools.partial(CupyPlace, "cuda:0"),
    "torch-cuda": functools.partial(TorchPlace, "cuda:0"),
    "rocm-hip": HipPlace,
    "cupy-hip": functools.partial(CupyPlace, "hip:0"),
    "torch-hip": functools.partial(TorchPlace, "hip:0"),
}


def _is_built_for(library, kind):
    if not importlib.util.find_spec(library):
        return False
    if kind != "hip" or library == "rocm":
        return True
    return importlib.import_module(f"unigemm.arrays.{library}_library").LIBRARY.serves(find_device(kind))


def default_places():
    kinds = {device.kind for device in registry().devices()}
    pairs = (name.split("-") for name in PLACES)
    return [f"{library}-{kind}" for library, kind in pairs if kind in kinds and _is_built_for(library, kind)]
