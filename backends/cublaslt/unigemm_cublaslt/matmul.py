"""One cuBLASLt call: its descriptors, its candidate algorithms and its launch."""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from nvmath.bindings import cublasLt as lt

from unigemm import GemmSpec, Offer, Refusal
from unigemm.blas import BlasCall, Matrix
from unigemm.device import Device
from unigemm.dtypes import FP8
from unigemm.hookspec import Launch
from unigemm.spec import WORKSPACE
from unigemm_cublaslt.support import relu_keeps_nan, uses_tf32

_WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises from Hopper on
_CANDIDATES = 8

_DATA_TYPES = {
    "float32": 0,
    "float64": 1,
    "float16": 2,
    "int8": 3,
    "int32": 10,
    "bfloat16": 14,
    "float8_e4m3fn": 28,
    "float8_e5m2": 29,
}
_COMPUTE_TYPES = {"float32": 68, "float64": 70, "int32": 72}
_COMPUTE_TF32 = 77
_SCALE_MODES = {"vector": "OUTER_VEC_32F", "1x128": "VEC128_32F", "128x128": "BLK128x128_32F"}
_ACTIVATIONS = {"relu": "RELU", "gelu_tanh": "GELU"}
# The parts of an algorithm's name, after its id. Those that are 0 are left out.
_CONFIGURATION = {
    "stages": "STAGES_ID",
    "splitk": "SPLITK_NUM",
    "reduction": "REDUCTION_SCHEME",
    "swizzle": "CTA_SWIZZLING",
    "option": "CUSTOM_OPTION",
    "inner": "INNER_SHAPE_ID",
    "cluster": "CLUSTER_SHAPE_ID",
}
_TILE_NAMES = {tile.value: tile.name.removeprefix("TILE_") for tile in lt.MatmulTile}


class _Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", ctypes.c_uint64 * 8),
        ("workspace_bytes", ctypes.c_size_t),
        ("state", ctypes.c_int),
        ("waves", ctypes.c_float),
        ("reserved", ctypes.c_int * 4),
    )


@functools.cache
def _handle(device: Device) -> int:
    """A cuBLASLt handle keeps no stream and no workspace, so all the threads that use a device share one."""
    return int(lt.create())


def _set(kind: str, attributes: Any, target: int, **values: int) -> None:
    for name, value in values.items():
        attribute = attributes[name]
        held = np.array(value, getattr(lt, f"get_{kind}_attribute_dtype")(attribute))
        getattr(lt, f"{kind}_set_attribute")(target, attribute, held.ctypes.data, held.nbytes)


_set_operation = functools.partial(_set, "matmul_desc", lt.MatmulDescAttribute)
_set_layout = functools.partial(_set, "matrix_layout", lt.MatrixLayoutAttribute)
_set_preference = functools.partial(_set, "matmul_preference", lt.MatmulPreferenceAttribute)


@functools.lru_cache(1024)
def _algorithm_name(algorithm: bytes) -> str:
    held = ctypes.create_string_buffer(algorithm)

    def read(name: str) -> int:
        attribute = lt.MatmulAlgoConfigAttribute[name]
        value, written = np.zeros(1, lt.get_matmul_algo_config_attribute_dtype(attribute)), ctypes.c_size_t()
        where = value.ctypes.data, value.nbytes, ctypes.addressof(written)
        lt.matmul_algo_config_get_attribute(ctypes.addressof(held), attribute, *where)
        return int(value[0])

    tile = read("TILE_ID")
    parts = {"id": read("ID"), "tile": tile and _TILE_NAMES.get(tile, tile)}
    parts |= {label: read(name) for label, name in _CONFIGURATION.items()}
    return " ".join(f"{label}={value}" for label, value in parts.items() if value or label == "id")


class Matmul:
    """The descriptors of one call."""

    def __init__(self, spec: GemmSpec, call: BlasCall, device: Device) -> None:
        self._spec, self._whole, self._handle = spec, call, _handle(device)
        self._arch = device.hardware.arch
        self._call = call.first() if call.needs_loop else call
        # The descriptor holds the pointers to scales and bias, so a launch keeps this from setting to using them.
        self._lock = threading.Lock()
        self._pointer_slots: dict[str, int] = {}

    def _own(self, handle: int, destroy: Callable[[int], None]) -> int:
        weakref.finalize(self, destroy, handle).atexit = False
        return handle

    def _layout(self, matrix: Matrix) -> int:
        created = lt.matrix_layout_create(_DATA_TYPES[matrix.dtype], matrix.rows, matrix.cols, matrix.ld)
        layout = self._own(created, lt.matrix_layout_destroy)
        if self._call.batch > 1:
            _set_layout(layout, BATCH_COUNT=self._call.batch, STRIDED_BATCH_OFFSET=matrix.batch_stride)
        return layout

    def _describe(self) -> None:
        spec, call = self._spec, self._call
        compute = _COMPUTE_TF32 if uses_tf32(spec) else _COMPUTE_TYPES[spec.accumulator]
        self._operation = self._own(
            lt.matmul_desc_create(compute, _DATA_TYPES[spec.accumulator]), lt.matmul_desc_destroy
        )
        parts = [_ACTIVATIONS[call.activation]] if call.activation else []
        epilogue = lt.Epilogue["_".join(parts + ["BIAS"] * bool(call.bias)) or "DEFAULT"]
        values = {"TRANSA": int(call.a.transposed), "TRANSB": int(call.b.transposed), "EPILOGUE": epilogue}
        if call.bias:
            values["BIAS_DATA_TYPE"] = _DATA_TYPES[call.bias.dtype]
            self._pointer_slots["BIAS_POINTER"] = call.bias.slot
        for name, scale in (("A", call.a_scale), ("B", call.b_scale)):
            if scale:
                self._pointer_slots[f"{name}_SCALE_POINTER"] = scale.slot
                if scale.mode != "scalar":
                    values[f"{name}_SCALE_MODE"] = lt.MatmulMatrixScale[_SCALE_MODES[scale.mode]]
        if call.d_scale_slot is not None:
            self._pointer_slots["D_SCALE_POINTER"] = call.d_scale_slot
        if spec.a.dtype in FP8 and spec.precision == "fast" and not spec.scales_vary_along_k:
            values["FAST_ACCUM"] = 1
        # The heuristic looks at whether these pointers are set and how they are aligned, but does not follow them.
        _set_operation(self._operation, **values, **dict.fromkeys(self._pointer_slots, 16))

        c = call.c or call.d
        if not call.c and call.d.dtype in FP8:  # the unused C of an fp8 result must still have a 16-bit type
            c = c._replace(dtype=call.bias.dtype if call.bias else "bfloat16")
        self._matrices = call.a, call.b, c, call.d
        self._layouts = [self._layout(matrix) for matrix in self._matrices]

    def _heuristics(self) -> Sequence[_Heuristic]:
        preference = self._own(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        # Partial sums of a split k are never rounded to a narrow result type.
        schemes = (
            lt.ReductionScheme.MASK if self._call.d.dtype == self._spec.accumulator else lt.ReductionScheme.COMPUTE_TYPE
        )
        alignments = {
            f"MIN_ALIGNMENT_{name}_BYTES": m.alignment for name, m in zip("ABCD", self._matrices, strict=True)
        }
        _set_preference(preference, MAX_WORKSPACE_BYTES=_WORKSPACE_BYTES, REDUCTION_SCHEME_MASK=schemes, **alignments)
        results, count = (_Heuristic * _CANDIDATES)(), ctypes.c_int()
        where = ctypes.addressof(results), ctypes.addressof(count)
        lt.matmul_algo_get_heuristic(self._handle, self._operation, *self._layouts, preference, _CANDIDATES, *where)
        return [result for result in results[: count.value] if not result.state]

    def offers(self, time_us: float) -> list[Offer] | Refusal:
        """The heuristic's candidates, in its order."""
        try:
            self._describe()
            found = self._heuristics()
        except (lt.cuBLASLtError, OverflowError) as error:
            return Refusal(f"it has no algorithm for this layout and these types ({error})")
        offers = [
            Offer(
                _algorithm_name(bytes(result.algorithm)),
                time_us * (1 + rank / 100),
                functools.partial(self._launcher, result),
                result.workspace_bytes,
            )
            for rank, result in enumerate(found)
        ]
        if offers and self._call.activation == "relu":
            offers = [offer for offer in offers if relu_keeps_nan(self._arch, offer.kernel)]
            return offers or Refusal("its ReLU may turn NaN into 0 in the kernels for this layout")
        return offers or Refusal("it has no algorithm for this layout and these types")

    def _launcher(self, chosen: _Heuristic) -> Launch:
        call, handle, operation, lock = self._call, self._handle, self._operation, self._lock
        a_layout, b_layout, c_layout, d_layout = self._layouts
        a, b, c, d = (matrix.slot for matrix in self._matrices)
        has_c = bool(call.c) or call.d.dtype not in FP8
        factors = np.array([call.alpha, call.beta]).astype(self._spec.accumulator)
        alpha, beta = factors.ctypes.data, factors[1:].ctypes.data
        algorithm, workspace_bytes = ctypes.addressof(chosen), chosen.workspace_bytes
        attributes = [(int(lt.MatmulDescAttribute[name]), slot) for name, slot in self._pointer_slots.items()]
        staged = ctypes.c_uint64()
        staged_at, set_attribute, matmul = ctypes.addressof(staged), lt.matmul_desc_set_attribute, lt.matmul

        def launch(pointers: Sequence[int], stream: int, _alive: object = (self, chosen, factors)) -> None:
            with lock:
                for attribute, slot in attributes:
                    staged.value = pointers[slot]
                    set_attribute(operation, attribute, staged_at, 8)
                matmul(
                    handle, operation, alpha, pointers[a], a_layout, pointers[b], b_layout,
                    beta, pointers[c] if has_c else 0, c_layout, pointers[d], d_layout,
                    algorithm, pointers[WORKSPACE], workspace_bytes, stream,
                )  # fmt: skip

        return self._whole.one_by_one(launch) if self._whole.needs_loop else launch
