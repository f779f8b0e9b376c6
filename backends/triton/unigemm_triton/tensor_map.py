"""Kernel arguments that describe a matrix to NVIDIA's copy engine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from unigemm import BackendError

_SWIZZLE_BYTES = 128
_PLACEHOLDER = 256  # any aligned address serves until the first launch


class TensorMap(NamedTuple):
    """A row-major matrix that each launch takes from its pointers. It moves in swizzled boxes 128 bytes wide."""

    slot: int
    itemsize: int  # 1 or 2
    rows: int
    cols: int
    row_bytes: int
    box_rows: int

    @property
    def triton_type(self) -> str:
        """One type for all maps: kernels use them only in PTX, so nothing about them is compiled in."""
        return f"tensordesc<i8[8,{_SWIZZLE_BYTES}],NVMMASharedLayout({_SWIZZLE_BYTES}, 8, 2)>"


def _check(returned: Sequence[Any]) -> Any:
    if returned[0]:
        raise BackendError(f"the CUDA driver reports {returned[0].name} for a tensor map")
    return returned[-1]


class EncodedMap:
    """The driver's form of a TensorMap, which lies at `address` on the host."""

    __slots__ = ("_encoded", "_replace", "address", "pointer", "slot")

    def __init__(self, matrix: TensorMap) -> None:
        from cuda.bindings import driver

        types = driver.CUtensorMapDataType
        self._encoded = _check(
            driver.cuTensorMapEncodeTiled(
                types.CU_TENSOR_MAP_DATA_TYPE_UINT8 if matrix.itemsize == 1 else types.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                2,
                _PLACEHOLDER,
                [driver.cuuint64_t(matrix.cols), driver.cuuint64_t(matrix.rows)],
                [driver.cuuint64_t(matrix.row_bytes)],
                [driver.cuuint32_t(_SWIZZLE_BYTES // matrix.itemsize), driver.cuuint32_t(matrix.box_rows)],
                [driver.cuuint32_t(1), driver.cuuint32_t(1)],
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        self._replace = driver.cuTensorMapReplaceAddress
        self.address: int = self._encoded.getPtr()
        self.slot, self.pointer = matrix.slot, _PLACEHOLDER

    def move_to(self, pointer: int) -> None:
        """Makes it describe the matrix at `pointer`."""
        _check(self._replace(self._encoded, pointer))
        self.pointer = pointer
