"""The CSV files of PyTorch's TunableOp."""

import re

from unigemm.errors import InvalidProblem
from unigemm.workloads.hipblaslt import from_fields
from unigemm.workloads.recipes import DTYPE_NAMES
from unigemm.workloads.text import microseconds, shown
from unigemm.workloads.workload import ForeignTiming, Found

TOOL = "TunableOp"
_OPERATION = re.compile(r"(gemm|gemmandbias|gemmstridedbatched|scaledgemm)tunableop_(\w+)_[nt]{2}")
_SIZES = re.compile(
    r"(?P<transa>[nt])(?P<transb>[nt])_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)(?:_b[a-z]*_(?P<batch_count>\d+))?"
    r"(?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldd>\d+))?(?P<rest>_.*)?"
)
# The longest names come first, since some begin with others.
_TYPE = "|".join(sorted((*DTYPE_NAMES, "tf32"), key=len, reverse=True))
_TYPES = re.compile(rf"({_TYPE})(?:_({_TYPE})_({_TYPE}))?")
_NOTE = "TunableOp files record no numbers of calls, so each problem counts once"


def from_row(row: list[str]) -> Found:
    """The problem of a row, with its time if it has one."""
    name, parameters, solution, time_ms = [*row, "", "", ""][:4]
    operation, sizes = _OPERATION.fullmatch(name.lower()), _SIZES.fullmatch(parameters.lower())
    types = operation and _TYPES.fullmatch(operation[2])
    if not (operation and types):
        raise InvalidProblem(f"the operation {shown(name)} is not one that unigemm reads")
    if not sizes:
        raise InvalidProblem(f"the sizes are {shown(parameters)}; TunableOp writes them as tn_m_n_k")
    fields: dict[str, object] = {key: value for key, value in sizes.groupdict().items() if value}
    a, b, d = (dtype or types[1] for dtype in types.groups())
    fields |= {"compute_type": "xf32_r"} if a == "tf32" else {"a_type": a, "b_type": b, "d_type": d}
    rest = sizes["rest"] or ""
    bias = re.search(rf"_bias_({_TYPE})", rest)
    fields |= {"bias_vector": operation[1] == "gemmandbias" or bool(bias), "bias_type": bias and bias[1]}
    if operation[1] == "scaledgemm":
        fields["scalea"] = fields["scaleb"] = "vector" if re.search(r"_(rw|ast)_1(_|$)", rest) else "scalar"
        if re.search(r"_[ab]st_[2-9]", rest):
            raise InvalidProblem("it has block scales, whose layout the row does not record")
    spec = from_fields(fields, "float32").spec
    time_us = 0.0 if time_ms.lower() in ("", "inf") else microseconds("the time", time_ms, unit_us=1000)
    timing = ForeignTiming(TOOL, time_us, solution) if time_us > 0 else None
    return Found(spec.replace(precision="fast") if "_fast_1" in rest else spec, notes=(_NOTE,), timing=timing)
