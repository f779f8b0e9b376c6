"""Where cuBLASLt gives a wrong result and reports success. The conformance matrix has a case for each."""

from unigemm import GemmSpec
from unigemm.blas import BlasCall

# By architecture, the algorithm ids that are known to give NaN for the ReLU of NaN. Others give 0 for some sizes.
_RELU_KEEPS_NAN = {"sm_90": {10, 11, 13, 14, 16, 20, 22, 55, 66}}
# Older kernels may leave the epilogue to a second pass over a result that is already rounded: these at any time,
# and all but the newest when they split k.
_ROUND_BEFORE_THE_BIAS = {11, 12, 13, 14, 23, 24}
_SPLIT_AND_ROUND_ONCE = {66}
_SMALLEST_K_TILE = 16
_FULL_PRECISION_REDUCTIONS = {0, 2}  # none, and in the compute type


def loses_tail(k: int, splits: int) -> bool:
    """Whether a split of k may leave out its last terms.

    Each part is `k // splits` rounded up to a tile. If that is a whole number of tiles already, the remainder is lost.
    """
    return k % splits != 0 and k // splits % _SMALLEST_K_TILE == 0 and k >= splits * _SMALLEST_K_TILE


def fault_of(spec: GemmSpec, call: BlasCall, arch: str, algorithm_id: int, splits: int, reduction: int) -> str | None:
    """Why an algorithm must not serve a call, if there is a reason."""
    if call.activation == "relu" and algorithm_id not in _RELU_KEEPS_NAN.get(arch, ()):
        return "its ReLU may turn NaN into 0"
    rounds_early = algorithm_id in _ROUND_BEFORE_THE_BIAS or (splits != 1 and algorithm_id not in _SPLIT_AND_ROUND_ONCE)
    if rounds_early and (call.bias or call.activation) and spec.d.itemsize < 4:
        return "it may round the sums before its epilogue"
    if loses_tail(spec.k, splits):
        return f"its split of k={spec.k} into {splits} may lose the last terms"
    if splits != 1 and reduction not in _FULL_PRECISION_REDUCTIONS and spec.d.dtype != spec.accumulator:
        return f"its reduction rounds partial sums to {spec.d.dtype}"
    return None
