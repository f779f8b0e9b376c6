"""A mock of a vendor library on the CPU: column-major, aligned, and with fp8 only along k.

It reads memory only as `BlasCall` describes it, so it tests that mapping and the rewrites that lead to it.
"""

import ctypes

import numpy as np
from oracle import ACTIVATIONS

from unigemm import Offer, Refusal, hookimpl
from unigemm.blas import blas_call
from unigemm.host_numbers import round_to


def memory(pointer, dtype, count):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(pointer), dtype)


def stored(matrix, pointers, item):
    size = np.dtype(matrix.dtype).itemsize
    pointer = pointers[matrix.slot] + item * matrix.batch_stride * size
    assert pointer % 16 == 0
    flat = memory(pointer, matrix.dtype, matrix.ld * (matrix.cols - 1) + matrix.rows)
    return np.lib.stride_tricks.as_strided(
        flat.view(f"u{size}"), (matrix.rows, matrix.cols), (size, matrix.ld * size)
    ).view(matrix.dtype)


def scales(scale, pointers, lines, k):
    """[lines, k] scales, from the layouts in cuBLASLt's manual."""
    if scale is None:
        return 1
    line, group, groups = np.arange(lines)[:, None], np.arange(k) // 128, -(-k // 128)
    padded = -(-groups // 4) * 4
    index, count = {
        "scalar": (0, 0),
        "vector": (line, lines),
        "1x128": (group * lines + line, groups * lines),
        "128x128": (line // 128 * padded + group, -(-lines // 128) * padded),
    }[scale.mode]
    assert pointers[scale.slot] % 16 == 0
    return memory(pointers[scale.slot], "float32", max(count, 1))[index]


def multiply(call, pointers):
    for item in range(call.batch):
        a, b = (stored(x, pointers, item).astype(float) for x in (call.a, call.b))
        a, b = a.T if call.a.transposed else a, b.T if call.b.transposed else b
        a = a * scales(call.a_scale, pointers, *a.shape)
        b = (b.T * scales(call.b_scale, pointers, *b.T.shape)).T
        x = call.alpha * (a @ b)
        x += call.beta * stored(call.c, pointers, item).astype(float) if call.c else 0
        x += stored(call.bias, pointers, item).astype(float) if call.bias else 0
        x = ACTIVATIONS[call.activation](x)
        x *= 1 if call.d_scale_slot is None else memory(pointers[call.d_scale_slot], "float32", 1)
        stored(call.d, pointers, item)[...] = round_to(x, call.d.dtype)


@hookimpl
def unigemm_offers(spec, device):
    call = blas_call(spec)
    if isinstance(call, Refusal):
        return call
    matrices = [matrix for matrix in (call.a, call.b, call.c, call.d) if matrix]
    counts = [(x, np.dtype(m.dtype).itemsize) for m in matrices for x in (m.rows, m.ld, m.batch_stride)]
    if any(matrix.alignment < 16 for matrix in matrices) or any(count * size % 16 for count, size in counts):
        return Refusal("unaligned")
    if spec.a.dtype in device.hardware.fp8 and spec.b.dtype in device.hardware.fp8:
        if not call.a.transposed or call.b.transposed:
            return Refusal("fp8 must be contiguous along k")
    elif spec.a.dtype != spec.b.dtype or spec.a.dtype.startswith("float8"):
        return Refusal("these operand types")
    elif any(array.dtype not in (spec.a.dtype, spec.accumulator) for array in (spec.c, spec.bias, spec.d) if array):
        return Refusal("these result types")
    if spec.activation == "silu":
        return Refusal("silu")

    def launch(pointers, stream):
        multiply(call.first() if call.needs_loop else call, pointers)

    whole = call.one_by_one(launch) if call.needs_loop else launch
    return [Offer("mock", device.hardware.ideal_us(spec) + 1, lambda: whole)]
