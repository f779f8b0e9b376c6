"""torch tensors, on the CPU, on CUDA and on ROCm."""

import functools
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from unigemm.arrays.library import Allocator, Described, Library, Watch
from unigemm.device import Device
from unigemm.dtypes import DTYPES
from unigemm.errors import InvalidProblem
from unigemm.layout import ArraySpec, Shape, alignment_of
from unigemm.plugins import find_device

_GPU_KIND = "hip" if torch.version.hip else "cuda"
_grad_enabled = torch.is_grad_enabled
_MOST_RENEWALS = 8  # of a guard, since for callers that keep changing modes a new one costs more than it saves


def _torch_device(device: Device) -> Any:
    return torch.device("cpu") if device.kind == "cpu" else torch.device("cuda", device.index)


def _layout(tensor: Any) -> object:
    return tensor.dtype, tensor.shape, tensor.stride()


def _guard_of(tensors: list[Any]) -> tuple[Callable[..., bool], bool]:
    """A test of all their layouts in one call, and whether one needs gradients.

    The test also fails on what does not matter here, such as a change of autocast or inference mode.
    """
    guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check, any(tensor.requires_grad for tensor in tensors)


def _has_tangent(tensor: Any) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


class TorchLibrary(Library):
    captures_allocations = True

    def read(self, array: Any, held: list[Any], pointers: list[int], slot: int) -> Hashable:
        try:
            pointers[slot] = pointer = array.data_ptr()
            # Whatever `describe` refuses must not look like a tensor that it has accepted.
            refused = (
                (array.requires_grad and _grad_enabled())
                or pointer <= 8 * array.storage_offset()  # its storage has been freed, as FSDP does
                or array.is_neg()
                or (forward_ad._current_level >= 0 and _has_tangent(array))
            )
            return array.dtype, array.shape, array.stride(), array.device, pointer & 15, refused
        except RuntimeError:
            return "no memory of its own"

    def watch(self, arrays: Mapping[int, Any]) -> Watch:
        slots, layouts = tuple(arrays), [_layout(tensor) for tensor in arrays.values()]
        guard, renewals = _guard_of(list(arrays.values())), _MOST_RENEWALS

        def changed(held: list[Any], pointers: list[int]) -> bool:
            """`resize_`, `t_` and `Module.to` change a tensor in place, and gradient mode can end before a launch."""
            nonlocal guard, renewals
            tensors = []
            for slot in slots:
                tensor = held[slot]
                if tensor.data_ptr() != pointers[slot]:
                    return True
                tensors.append(tensor)
            all_alike, needs_grad = guard
            if all_alike(*tensors):
                return needs_grad and _grad_enabled()
            for tensor, layout in zip(tensors, layouts, strict=True):
                if _layout(tensor) != layout or (tensor.requires_grad and _grad_enabled()):
                    return True
            if renewals > 0:
                guard, renewals = _guard_of(tensors), renewals - 1
            return False

        return changed

    def write_notice(self) -> Callable[[Any], object]:
        # Autograd then refuses a backward pass that needs the old values.
        notice: Callable[[Any], object] = torch.autograd.graph.increment_version
        return notice

    def describe(self, array: Any, name: str) -> Described:
        if array.layout != torch.strided or array.is_nested or array.device.type not in ("cpu", "cuda"):
            raise InvalidProblem(f"{name} is a {array.layout} tensor on {array.device}; pass a dense CPU or GPU tensor")
        if (array.requires_grad and _grad_enabled()) or _has_tangent(array):
            raise InvalidProblem(
                f"{name} requires gradients, which would be lost; pass {name}.detach() or call under torch.no_grad()"
            )
        if array.is_neg():
            raise InvalidProblem(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
        try:
            pointer, storage = array.data_ptr(), array.untyped_storage()
            room = storage.data_ptr() and storage.data_ptr() + storage.nbytes() - pointer
        except RuntimeError:  # as under `vmap`
            pointer = room = 0
        dtype = str(array.dtype).removeprefix("torch.")
        spec = ArraySpec.strided(dtype, array.shape, array.stride(), alignment_of(pointer))
        if spec.size and dtype in DTYPES and spec.span[1] > room:
            raise InvalidProblem(f"{name} is a {type(array).__name__} without its memory; pass a plain, whole tensor")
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
