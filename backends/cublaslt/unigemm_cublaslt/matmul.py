"""One cuBLASLt call: its descriptors, its candidate algorithms and its launch."""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from nvmath.bindings import cublasLt as lt

from unigemm import GemmSpec, Offer, Refusal
from unigemm.blas import BlasCall, Matrix
from unigemm.device import Device
from unigemm.dtypes import FP8
from unigemm.hookspec import Launch
from unigemm.spec import WORKSPACE
from unigemm_cublaslt.algorithms import Algorithm, Settings, enumerate_settings, parse_settings
from unigemm_cublaslt.faults import fault_of, loses_tail
from unigemm_cublaslt.support import uses_tf32

_WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises from Hopper on
_CANDIDATES = 8
_MOST_IDS = 128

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
        self._types = compute, _DATA_TYPES[spec.accumulator], *(_DATA_TYPES[matrix.dtype] for matrix in self._matrices)

    def _heuristics(self) -> Sequence[Algorithm]:
        preference = self._own(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        # Partial sums of a split k are never rounded to a narrow result type.
        schemes = (
            lt.ReductionScheme.MASK if self._call.d.dtype == self._spec.accumulator else lt.ReductionScheme.COMPUTE_TYPE
        )
        alignments = {
            f"MIN_ALIGNMENT_{name}_BYTES": m.alignment for name, m in zip("ABCD", self._matrices, strict=True)
        }
        _set_preference(preference, MAX_WORKSPACE_BYTES=_WORKSPACE_BYTES, REDUCTION_SCHEME_MASK=schemes, **alignments)
        results, count = (Algorithm * _CANDIDATES)(), ctypes.c_int()
        where = ctypes.addressof(results), ctypes.addressof(count)
        lt.matmul_algo_get_heuristic(self._handle, self._operation, *self._layouts, preference, _CANDIDATES, *where)
        found = [result for result in results[: count.value] if not result.state]
        for algorithm in found:
            # Fewer parts need less workspace, and run as fast as the split that was proposed.
            while (settings := algorithm.settings).splitk > 2 and loses_tail(self._spec.k, settings.splitk):
                algorithm.configure(settings._replace(splitk=settings.splitk - 1))
        return found

    def _fault(self, settings: Settings) -> str | None:
        return fault_of(self._spec, self._call, self._arch, settings.id, settings.splitk, settings.reduction)

    def _fresh(self, algorithm_id: int) -> Algorithm:
        algorithm = Algorithm()
        lt.matmul_algo_init(self._handle, *self._types, algorithm_id, ctypes.addressof(algorithm))
        return algorithm

    def _preset(self, settings: Settings) -> Algorithm | Refusal:
        """The algorithm with these settings, if it can serve the call."""
        if fault := self._fault(settings):
            return Refusal(fault)
        try:
            algorithm, checked = self._fresh(settings.id), Algorithm()
            algorithm.configure(settings)
            where = ctypes.addressof(algorithm), ctypes.addressof(checked)
            lt.matmul_algo_check(self._handle, self._operation, *self._layouts, *where)
            needs = [algorithm.capability(f"MIN_ALIGNMENT_{name}_BYTES")[0] for name in "ABCD"]
        except lt.cuBLASLtError as error:
            return Refusal(f"it rejects {settings} for this problem ({error})")
        for matrix, need in zip(self._matrices, needs, strict=True):  # the check above does not see the pointers
            if (matrix.alignment | matrix.batch_bytes) % max(1, need):
                return Refusal(f"{settings} needs arrays that are aligned to {need} bytes")
        if checked.workspace_bytes > _WORKSPACE_BYTES:
            return Refusal(
                f"{settings} needs {checked.workspace_bytes:,} bytes of workspace, over {_WORKSPACE_BYTES:,}"
            )
        algorithm.workspace_bytes = checked.workspace_bytes
        return algorithm

    def _offer(self, name: str, algorithm: Algorithm, time_us: float) -> Offer:
        return Offer(name, time_us, functools.partial(self._launcher, algorithm), algorithm.workspace_bytes)

    def offers(self, time_us: float, algo: str | None) -> list[Offer] | Refusal:
        """The heuristic's candidates in its order, or only the algorithm that `algo` names."""
        pinned = None if algo is None else parse_settings(algo)
        if isinstance(pinned, Refusal):
            return pinned
        try:
            self._describe()
            found = self._heuristics()
        except (lt.cuBLASLtError, OverflowError) as error:
            return Refusal(f"it has no algorithm for this layout and these types ({error})")
        sound = [algorithm for algorithm in found if not self._fault(algorithm.settings)]
        if algo and pinned:
            chosen = next((algorithm for algorithm in sound if algorithm.settings == pinned), None)
            chosen_or_refused = self._preset(pinned) if chosen is None else chosen
            if isinstance(chosen_or_refused, Refusal):
                return chosen_or_refused
            return [self._offer(algo, chosen_or_refused, time_us)]
        if not sound:
            return Refusal(next(filter(None, (self._fault(x.settings) for x in found)), "it has no algorithm for this"))
        return [self._offer(str(x.settings), x, time_us * (1 + rank / 100)) for rank, x in enumerate(sound)]

    def all_algorithms(self) -> Iterator[str | None]:
        """The names of the algorithms that can serve the call, the likeliest first. None stands for a miss."""
        self._describe()
        ids = lt.matmul_algo_get_ids(self._handle, *self._types, _MOST_IDS)
        for settings in enumerate_settings(self._heuristics(), [self._fresh(int(number)) for number in ids]):
            yield None if isinstance(self._preset(settings), Refusal) else str(settings)

    def _launcher(self, chosen: Algorithm) -> Launch:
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

        def multiply(pointers: Sequence[int], stream: int, _alive: object = (self, chosen, factors)) -> None:
            matmul(
                handle, operation, alpha, pointers[a], a_layout, pointers[b], b_layout,
                beta, pointers[c] if has_c else 0, c_layout, pointers[d], d_layout,
                algorithm, pointers[WORKSPACE], workspace_bytes, stream,
            )  # fmt: skip

        def point_and_multiply(pointers: Sequence[int], stream: int) -> None:
            with lock:
                for attribute, slot in attributes:
                    staged.value = pointers[slot]
                    set_attribute(operation, attribute, staged_at, 8)
                multiply(pointers, stream)

        launch: Launch = point_and_multiply if attributes else multiply
        return self._whole.one_by_one(launch) if self._whole.needs_loop else launch
