"""What cuBLASLt's heuristic is expected to refuse, by its manual, for a card that is not here to ask."""

from unigemm import Refusal
from unigemm.blas import BlasCall, Matrix
from unigemm.dtypes import DTYPES, FP8
from unigemm.layout import FULL_ALIGNMENT


def _aligned(matrix: Matrix, nbytes: int) -> bool:
    itemsize = DTYPES[matrix.dtype].numpy.itemsize
    counts = matrix.rows, matrix.ld, matrix.batch_stride
    return matrix.alignment >= nbytes and all(count * itemsize % nbytes == 0 for count in counts)


def expected_refusal(call: BlasCall, arch: str) -> Refusal | None:
    if call.a.dtype == "int8" and not (_aligned(call.a, 4) and _aligned(call.b, 4)):
        return Refusal("it needs int8 rows and columns in multiples of 4 bytes")
    if call.a.dtype not in FP8:
        return None
    if call.a.dtype == call.b.dtype == "float8_e5m2":
        return Refusal("it does not multiply float8_e5m2 by float8_e5m2")
    if not all(_aligned(matrix, FULL_ALIGNMENT) for matrix in (call.a, call.b, call.c or call.d, call.d)):
        return Refusal(f"it needs the rows and columns of an fp8 product in multiples of {FULL_ALIGNMENT} bytes")
    if arch == "sm_90" and (not call.a.transposed or call.b.transposed):
        return Refusal("it needs both fp8 operands contiguous along k")
    if arch != "sm_90" and call.a_scale and call.a_scale.mode != "scalar":
        return Refusal(f"it takes float32 scales by row, column or block only on sm_90, not on {arch}")
    return None
