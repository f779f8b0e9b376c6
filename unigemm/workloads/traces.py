"""The trace lines of cuBLASLt, and those of hipBLASLt, which follow them closely."""

import functools
import re

from unigemm.blas import BlasCall, Matrix, Scale, spec_of, stored_matrix
from unigemm.dtypes import DTYPES, FP8
from unigemm.errors import InvalidProblem
from unigemm.spec import BIAS, OUT_SCALE, A, B, C, D
from unigemm.workloads.text import LARGEST_COUNT, one_of, real, whole
from unigemm.workloads.workload import Found

_DESCRIPTOR = re.compile(r" ([a-d]|compute)desc=\[([^\]]*)\]")
_FACTOR = re.compile(r" (alpha|beta)=(\S+)")
_POINTER = re.compile(r"0x0*[1-9a-f][0-9a-f]*")
_TYPES = {
    "r_64f": "float64",
    "r_32f": "float32",
    "r_16f": "float16",
    "r_16bf": "bfloat16",
    "r_8f_e4m3": "float8_e4m3fn",
    "r_8f_e5m2": "float8_e5m2",
    "r_8f_e4m3_fnuz": "float8_e4m3fnuz",
    "r_8f_e5m2_fnuz": "float8_e5m2fnuz",
    "r_4f_e2m1": "float4_e2m1fn",
    "r_8i": "int8",
    "r_32i": "int32",
}
_SCALE_MODES = {
    "scalar_32f": "scalar",
    "outer_vec_32f": "vector",
    "vec128_32f": "1x128",
    "blk128x128_32f": "128x128",
    "vec32_ue8m0": "1x32",
    "vec16_ue4m3": "1x16",
}
_ACTIVATIONS = {"": None, "default": None, "relu": "relu", "gelu": "gelu_tanh", "swish_ext": "silu"}
_NULL = (None, "0", "0x0", "(nil)", "nullptr")

Descriptor = dict[str, str]


def _matrix(slot: int, given: Descriptor, operation: str = "op_n") -> Matrix:
    rows, cols = whole("rows", given.get("rows")), whole("cols", given.get("cols"))
    transposed = one_of("a transpose", operation, {"op_n": False, "op_t": True, "op_c": True})
    by_rows = one_of("order", given.get("order", "order_col"), {"order_col": False, "order_row": True})
    stride = given.get("stridedbatchoffset", given.get("batch_stride", "0"))
    steps = (whole(name, text, most=LARGEST_COUNT) for name, text in (("ld", given.get("ld")), ("the stride", stride)))
    shape = (cols, rows) if transposed else (rows, cols)
    return stored_matrix(slot, one_of("type", given.get("type"), _TYPES), shape, transposed != by_rows, *steps)


def _scale(role: str, compute: Descriptor) -> Scale | None:
    if compute.get(f"{role}scalepointer") in _NULL:
        return None
    mode = compute.get(f"{role}scalemode", "scalar_32f").rpartition("scale_")[2]
    return Scale(0, one_of(f"{role}ScaleMode", mode, _SCALE_MODES), 0)


@functools.lru_cache(4096)
def _found(descriptors: tuple[tuple[str, str], ...], alpha: str | None, beta: str | None) -> Found:
    given = {name: dict(re.findall(r"(\w+)=(\S+)", text)) for name, text in descriptors}
    if len(descriptors) > len(given):
        raise InvalidProblem("several calls are mixed in the line; give each process a log of its own")
    if len(given) < 5 or beta is None:
        raise InvalidProblem("the trace line is cut short")
    compute = given["compute"]
    a, b = (_matrix(slot, given[role], compute.get(f"trans{role}", "op_n")) for role, slot in (("a", A), ("b", B)))
    c, d = _matrix(C, given["c"]), _matrix(D, given["d"])
    epilogue = compute.get("epilogue", "").rpartition("epilogue_")[2].split("_")
    activation = one_of("epilogue", "_".join(word for word in epilogue if word not in ("bias", "aux")), _ACTIVATIONS)
    bias = None
    if "bias" in epilogue:
        narrow_result = DTYPES[d.dtype].bits < 16 or (a.dtype in FP8 and d.dtype == "float32")
        named = compute.get("biasdatatype", compute.get("biastype", ""))
        bias = stored_matrix(BIAS, _TYPES.get(named, "bfloat16" if narrow_result else d.dtype), (d.rows, 1))

    notes = ["alpha is not in the log, and is assumed to be 1"] * (alpha in (None, "?"))
    notes += ["beta is '?' in some lines, and is assumed to be 0"] * (beta == "?")
    factors = 1.0 if alpha in (None, "?") else real("alpha", alpha), 0.0 if beta == "?" else real("beta", beta)
    batch = whole("batchCount", given["d"].get("batchcount", given["d"].get("batch_count", 1)))
    d_scale = OUT_SCALE if d.dtype in FP8 and _scale("d", compute) else None
    call = BlasCall(batch, a, b, c, d, *factors, _scale("a", compute), _scale("b", compute), bias, activation, d_scale)
    fast = compute.get("fastaccumulationflag", "0") != "0" or re.search("fast|xf32", compute.get("computetype", ""))
    return Found(spec_of(call, "fast" if fast else "full"), notes=tuple(notes))


def from_trace(line: str) -> Found:
    """The problem of a line in lower case."""
    descriptors = _DESCRIPTOR.findall(line)
    if descriptors:
        # Without its addresses, a call that was seen before need not be parsed again.
        name, text = descriptors[-1]
        descriptors[-1] = name, _POINTER.sub("0x1", text)
    factors = dict(_FACTOR.findall(line))
    return _found(tuple(descriptors), factors.get("alpha"), factors.get("beta"))
