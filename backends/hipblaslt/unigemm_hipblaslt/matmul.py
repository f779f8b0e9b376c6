"""One BLAS call as hipBLASLt describes it: its descriptors, the heuristic's algorithms, and the launch."""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from rocm.bindings import hip, hipblas, hipblaslt

from unigemm.blas import BlasCall, Matrix
from unigemm.spec import WORKSPACE
from unigemm_hipblaslt.calls import call
from unigemm_hipblaslt.handles import Handle

WORKSPACE_LIMIT_BYTES = 128 << 20

_TYPE = hip.hipDataType
_DATA_TYPES = {
    "float64": _TYPE.HIP_R_64F,
    "float32": _TYPE.HIP_R_32F,
    "float16": _TYPE.HIP_R_16F,
    "bfloat16": _TYPE.HIP_R_16BF,
    "float8_e4m3fn": _TYPE.HIP_R_8F_E4M3,
    "float8_e5m2": _TYPE.HIP_R_8F_E5M2,
    "float8_e4m3fnuz": _TYPE.HIP_R_8F_E4M3_FNUZ,
    "float8_e5m2fnuz": _TYPE.HIP_R_8F_E5M2_FNUZ,
    "int8": _TYPE.HIP_R_8I,
    "int32": _TYPE.HIP_R_32I,
}
# For each way to sum: the compute type, and the type of alpha and beta on the device and on the host.
_COMPUTE = hipblas.hipblasComputeType_t
_COMPUTE_TYPES: dict[str, tuple[Any, Any, Any]] = {
    "float64": (_COMPUTE.HIPBLAS_COMPUTE_64F, _TYPE.HIP_R_64F, ctypes.c_double),
    "float32": (_COMPUTE.HIPBLAS_COMPUTE_32F, _TYPE.HIP_R_32F, ctypes.c_float),
    "tf32": (_COMPUTE.HIPBLAS_COMPUTE_32F_FAST_TF32, _TYPE.HIP_R_32F, ctypes.c_float),
    "int32": (_COMPUTE.HIPBLAS_COMPUTE_32I, _TYPE.HIP_R_32I, lambda value: ctypes.c_int32(int(value))),
}
# Without and with a bias.
_EPILOGUES = {
    None: ("DEFAULT", "BIAS"),
    "gelu_tanh": ("GELU", "GELU_BIAS"),
    "silu": ("SWISH_EXT", "SWISH_BIAS_EXT"),
}
_DESCRIPTION = hipblaslt.hipblasLtMatmulDescAttributes_t
_LAYOUT = hipblaslt.hipblasLtMatrixLayoutAttribute_t
_ROW_AND_COLUMN_SCALES = hipblaslt.hipblasLtMatmulMatrixScale_t.HIPBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
# The heuristic asks only whether a pointer is set.
_ANY_POINTER = 256


class Algorithm(ctypes.Structure):
    """hipblasLtMatmulHeuristicResult_t. It starts with the algorithm itself, and that with its number."""

    _fields_ = (
        ("index", ctypes.c_int32),
        ("opaque", ctypes.c_uint8 * 20),
        ("workspace_bytes", ctypes.c_size_t),
        ("status", ctypes.c_int32),
        ("waves", ctypes.c_float),
        ("reserved", ctypes.c_int32 * 4),
    )


def _set(setter: Any, descriptor: Any, attribute: Any, value: Any) -> None:
    call(setter, descriptor, attribute, ctypes.addressof(value), ctypes.sizeof(value))


class Matmul:
    """The descriptors of one call. Layouts stay column-major, since hipBLASLt accepts ORDER_ROW and ignores it."""

    def __init__(self, blas: BlasCall, compute: str) -> None:
        compute_type, scale_type, host_scalar = _COMPUTE_TYPES[compute]
        self._alpha, self._beta = host_scalar(blas.alpha), host_scalar(blas.beta)
        self._description = self._own(
            call(hipblaslt.hipblasLtMatmulDescCreate, compute_type, scale_type), hipblaslt.hipblasLtMatmulDescDestroy
        )
        # The library refuses a null C even when beta is 0.
        matrices = blas.a, blas.b, blas.c or blas.d, blas.d
        self._slots = [matrix.slot for matrix in matrices]
        self._layouts = [self._layout(matrix, blas.batch) for matrix in matrices]
        # Pointers that live in the description, which is why launches take turns.
        self._pointer_slots: dict[str, int] = {}
        self._lock = threading.Lock()
        self._describe(blas)

    def _own(self, descriptor: Any, destroy: Any) -> Any:
        weakref.finalize(self, destroy, descriptor).atexit = False
        return descriptor

    def _layout(self, matrix: Matrix, batch: int) -> Any:
        create, setter = hipblaslt.hipblasLtMatrixLayoutCreate, hipblaslt.hipblasLtMatrixLayoutSetAttribute
        layout = call(create, _DATA_TYPES[matrix.dtype], matrix.rows, matrix.cols, matrix.ld)
        self._own(layout, hipblaslt.hipblasLtMatrixLayoutDestroy)
        if batch > 1:
            _set(setter, layout, _LAYOUT.HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT, ctypes.c_int32(batch))
            stride = ctypes.c_int64(matrix.batch_stride)
            _set(setter, layout, _LAYOUT.HIPBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride)
        return layout

    def _put(self, name: str, value: Any) -> None:
        attribute = _DESCRIPTION[f"HIPBLASLT_MATMUL_DESC_{name}"]
        _set(hipblaslt.hipblasLtMatmulDescSetAttribute, self._description, attribute, value)

    def _describe(self, blas: BlasCall) -> None:
        operation = hipblas.hipblasOperation_t
        for name, matrix, scale in (("A", blas.a, blas.a_scale), ("B", blas.b, blas.b_scale)):
            self._put(f"TRANS{name}", ctypes.c_int32(operation[f"HIPBLAS_OP_{'T' if matrix.transposed else 'N'}"]))
            if scale:
                self._pointer_slots[f"{name}_SCALE_POINTER"] = scale.slot
                if scale.mode == "vector":
                    self._put(f"{name}_SCALE_MODE", ctypes.c_int32(_ROW_AND_COLUMN_SCALES))
        epilogue = f"HIPBLASLT_EPILOGUE_{_EPILOGUES[blas.activation][blas.bias is not None]}"
        self._put("EPILOGUE", ctypes.c_uint32(hipblaslt.hipblasLtEpilogue_t[epilogue]))
        if blas.bias:
            self._pointer_slots["BIAS_POINTER"] = blas.bias.slot
            self._put("BIAS_DATA_TYPE", ctypes.c_int32(_DATA_TYPES[blas.bias.dtype]))
        if blas.d_scale_slot is not None:
            self._pointer_slots["D_SCALE_POINTER"] = blas.d_scale_slot
        for name in self._pointer_slots:
            self._put(name, ctypes.c_void_p(_ANY_POINTER))

    def algorithms(self, handle: Handle, most: int) -> list[Algorithm]:
        """What the heuristic proposes, the best first: nothing, if this card and build cannot do the call."""
        preference = self._own(
            call(hipblaslt.hipblasLtMatmulPreferenceCreate), hipblaslt.hipblasLtMatmulPreferenceDestroy
        )
        limit = hipblaslt.hipblasLtMatmulPreferenceAttributes_t.HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES
        _set(hipblaslt.hipblasLtMatmulPreferenceSetAttribute, preference, limit, ctypes.c_uint64(WORKSPACE_LIMIT_BYTES))
        found = (Algorithm * most)()
        with self._lock, handle.lock:
            status, count = hipblaslt.hipblasLtMatmulAlgoGetHeuristic(
                handle.raw, self._description, *self._layouts, preference, most, ctypes.addressof(found)
            )
        # After an error the count is garbage.
        return [] if status else [algorithm for algorithm in found[:count] if not algorithm.status]

    def launch(self, handle: Handle, algorithm: Algorithm, pointers: Sequence[int], stream: int) -> None:
        a, b, c, d = zip([pointers[slot] for slot in self._slots], self._layouts, strict=True)
        alpha, beta = ctypes.addressof(self._alpha), ctypes.addressof(self._beta)
        workspace = pointers[WORKSPACE] if algorithm.workspace_bytes else 0, algorithm.workspace_bytes
        arguments = alpha, *a, *b, beta, *c, *d, ctypes.addressof(algorithm), *workspace, stream
        with self._lock, handle.lock:
            for name, slot in self._pointer_slots.items():
                self._put(name, ctypes.c_void_p(pointers[slot]))
            call(hipblaslt.hipblasLtMatmul, handle.raw, self._description, *arguments)
