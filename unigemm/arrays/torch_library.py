"""torch tensors, on the CPU, on CUDA and on ROCm."""

import functools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch

from unigemm.arrays.library import Allocator, Described, Library
from unigemm.device import Device
from unigemm.errors import InvalidProblem
from unigemm.layout import ArraySpec, Shape, alignment_of
from unigemm.plugins import find_device

_GPU_KIND = "hip" if torch.version.hip else "cuda"
_grad_enabled = torch.is_grad_enabled


def _torch_device(device: Device) -> Any:
    return torch.device("cpu") if device.kind == "cpu" else torch.device("cuda", device.index)


def _changed(tensor: Any, pointer: int) -> bool:
    """`resize_`, `set_` and `Module.to` replace a tensor's memory, and gradient mode can end before a launch."""
    return bool(tensor.data_ptr() != pointer or (tensor.requires_grad and _grad_enabled()))


class TorchLibrary(Library):
    captures_allocations = True

    def read(self, array: Any, held: list[Any], pointers: list[int], slot: int) -> Hashable:
        try:
            pointers[slot] = pointer = array.data_ptr()
            refused = (array.requires_grad and _grad_enabled()) or array.is_neg() or not pointer
            return array.dtype, array.shape, array.stride(), array.device, pointer & 15, refused
        except RuntimeError:  # sparse and nested tensors; `describe` says so
            return "no strides"

    def watch(self, array: Any) -> Callable[[Any, int], bool]:
        return _changed

    def describe(self, array: Any, name: str) -> Described:
        if array.layout != torch.strided or array.is_nested or array.device.type not in ("cpu", "cuda"):
            raise InvalidProblem(f"{name} is a {array.layout} tensor on {array.device}; pass a dense CPU or GPU tensor")
        if array.requires_grad and _grad_enabled():
            raise InvalidProblem(
                f"{name} requires gradients, which would be lost; pass {name}.detach() or call under torch.no_grad()"
            )
        if array.is_neg():
            raise InvalidProblem(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
        pointer = array.data_ptr()
        if not pointer and array.numel():
            raise InvalidProblem(f"{name} is a {type(array).__name__} with no memory of its own; pass a plain tensor")
        dtype = str(array.dtype).removeprefix("torch.")
        spec = ArraySpec.strided(dtype, array.shape, array.stride(), alignment_of(pointer))
        return Described(pointer, spec, find_device(self.device_name(array.device)))

    def allocator(self, dtype: str, shape: Shape, device: Device) -> Allocator:
        # `empty_strided` and `empty` parse their arguments more slowly than `new_empty` does.
        new_empty = torch.empty(0, dtype=getattr(torch, dtype), device=_torch_device(device)).new_empty

        def allocate() -> tuple[Any, int]:
            array = new_empty(shape)
            return array, array.data_ptr()

        return allocate

    def view(self, memory: Any, spec: ArraySpec, offset: int) -> Any:
        return memory.view(getattr(torch, spec.dtype)).as_strided(spec.shape, spec.strides, offset // spec.itemsize)

    def stream_reader(self, device: Device) -> Callable[[], int]:
        if device.kind == "cpu":
            return super().stream_reader(device)
        # The public `current_stream` builds a Stream object, which costs as much as a launch.
        return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)

    def using(self, stream: int, device: Device) -> AbstractContextManager[object]:
        if device.kind == "cpu":
            return super().using(stream, device)
        place = _torch_device(device)
        wrapped = torch.cuda.ExternalStream(stream, place) if stream else torch.cuda.default_stream(place)
        context: AbstractContextManager[object] = torch.cuda.stream(wrapped)
        return context

    def serves(self, device: Device) -> bool:
        return device.kind == "cpu" or (device.kind == _GPU_KIND and torch.cuda.is_available())

    def device_name(self, name: object) -> object:
        return str(name).replace("cuda", _GPU_KIND)


LIBRARY = TorchLibrary()
