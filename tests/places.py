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


class Place:
    def __init__(self, device, sample):
        self.device, self.array_type, self.library = device, type(sample), library_of(sample, "sample")
        self.gpu = device != "cpu"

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

    def capture(self, work):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            result = work()
        return result, graph.replay

    def synchronize(self):
        self.torch.cuda.synchronize()


class CupyPlace(Place):
    negative_strides = True

    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        super().__init__("cuda:0", self.cupy.empty(1))

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def delay(self):
        source = 'extern "C" __global__ void spin() { long long t = clock64(); while (clock64() - t < 50000000); }'
        self.cupy.RawKernel(source, "spin")((1,), (1,), ())

    def capture(self, work):
        self.synchronize()
        with self.new_stream() as stream, contextlib.ExitStack() as failure:
            stream.begin_capture()
            failure.callback(stream.end_capture)
            result = work()
            failure.pop_all()
            graph = stream.end_capture()
        return result, lambda: graph.launch()

    def synchronize(self):
        self.cupy.cuda.Device().synchronize()


PLACES = {
    "numpy-cpu": NumpyPlace,
    "torch-cpu": functools.partial(TorchPlace, "cpu"),
    "cupy-cuda": CupyPlace,
    "torch-cuda": functools.partial(TorchPlace, "cuda:0"),
}


def default_places():
    kinds = {device.kind for device in registry().devices()}
    pairs = (name.split("-") for name in PLACES)
    return [f"{library}-{kind}" for library, kind in pairs if kind in kinds and importlib.util.find_spec(library)]
