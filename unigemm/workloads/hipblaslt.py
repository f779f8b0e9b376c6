"""hipblaslt-bench's description of a call, which its commands, its YAML and its output share."""

import functools
import re
import shlex
from collections.abc import Mapping

from unigemm.blas import BlasCall, Matrix, Scale, blas_call, spec_of, stored_matrix
from unigemm.dtypes import DTYPES, FOUR_BIT, FP8
from unigemm.errors import InvalidProblem
from unigemm.hookspec import Refusal
from unigemm.layout import FULL_ALIGNMENT
from unigemm.spec import BIAS, OUT_SCALE, A, B, C, D, GemmSpec
from unigemm.workloads.recipes import DTYPE_NAMES, linear, named_recipe
from unigemm.workloads.text import LARGEST_COUNT, one_of, real, truth, whole
from unigemm.workloads.workload import Entry, Found

Fields = Mapping[str, object]  # by the names of the tool's flags, in lower case

_DEFAULT_SIZE = 128
_TRANSPOSES = dict.fromkeys(("t", "c", "true", "1", "yes"), True) | dict.fromkeys(("n", "false", "0", "no"), False)
_ACTIVATIONS = {"none": None, "relu": "relu", "gelu": "gelu_tanh", "swish": "silu", "silu": "silu"}
# The flag has been bare, then a letter, then a number.
_SCALE_MODES = {
    **dict.fromkeys(("0", "none", "false")),
    **dict.fromkeys(("1", "s", "scalar", "true"), "scalar"),
    **dict.fromkeys(("2", "v", "vector"), "vector"),
    **dict.fromkeys(("3", "b", "block", "1001"), "1x32"),
}
_SYNONYMS = {"sizem": "m", "sizen": "n", "sizek": "k", "r": "precision"}
_TYPE_FLAGS = {dtype: name for name, dtype in DTYPE_NAMES.items() if name.endswith("_r")}
_FLAG = re.compile(r"(?<!\S)--?([a-z]\w*)(?:(?:=|\s+)(?!--?[a-z])([^\s#]+))?")
_SHELL_OPERATOR = re.compile(r"[|;&<>]|\s\d>")
_COUNT = re.compile(r"#\s*(\d+) calls?\b")
_PAIR = re.compile(r"(\w+)\s*:\s*['\"]?([^,{}'\"\s]*)")
_FP8_NOTE = "f8_r and bf8_r are read as OCP fp8; on gfx942 they may have been the fnuz types"


def _matrix(fields: Fields, role: str, slot: int, shape: tuple[int, int], default_type: object) -> Matrix:
    dtype = one_of(f"{role}_type", fields.get(f"{role}_type", default_type), DTYPE_NAMES)
    transposed = one_of(f"trans{role.upper()}", fields.get(f"trans{role}", "n"), _TRANSPOSES)
    ld, stride = (
        whole(name, fields[name], most=LARGEST_COUNT) if name in fields else None
        for name in (f"ld{role}", f"stride_{role}")
    )
    # An input with a batch stride of 0 is shared by the batch, which a result cannot be.
    return stored_matrix(slot, dtype, shape, transposed, ld, (stride or None) if slot == D else stride)


def from_fields(fields: Fields, default_type: str = "f16_r") -> Found:
    """The problem that the tool would run. What is not given has the tool's default."""
    for unsupported in ("grouped_gemm", "gradient", "scalealpha_vector"):
        if str(fields.get(unsupported, 0)).lower() not in ("0", "false"):
            raise InvalidProblem(f"it uses {unsupported}, which a spec cannot describe")
    m, n, k = (whole(name, fields.get(name, _DEFAULT_SIZE)) for name in "mnk")
    operands = fields.get("precision", default_type)
    a, b = _matrix(fields, "a", A, (m, k), operands), _matrix(fields, "b", B, (k, n), operands)
    d = _matrix(fields, "d", D, (m, n), fields.get("c_type", operands))
    beta = real("beta", fields.get("beta", 0))
    c = _matrix(fields, "c", C, (m, n), d.dtype) if beta else None

    bias = None
    if truth("bias_vector", fields.get("bias_vector", False)):
        usual = d.dtype if DTYPES[d.dtype].bits >= 16 else "float16"
        bias = stored_matrix(BIAS, DTYPE_NAMES.get(str(fields.get("bias_type")).lower(), usual), (m, 1))
    modes = (one_of(f"scale{role}", fields.get(f"scale{role.lower()}", 0), _SCALE_MODES) for role in "ABD")
    a_scale, b_scale, d_scale = (Scale(0, mode, 0) if mode else None for mode in modes)
    activation = one_of("activation_type", fields.get("activation_type", "none"), _ACTIVATIONS)
    batch, alpha = whole("batch_count", fields.get("batch_count", 1)), real("alpha", fields.get("alpha", 1))
    call = BlasCall(batch, a, b, c, d, alpha, beta, a_scale, b_scale, bias, activation, d_scale and OUT_SCALE)
    compute = str(fields.get("compute_type")).lower()
    fast = "xf32" in compute or (a.dtype == "float32" and "f16" in compute)
    notes = (_FP8_NOTE,) * any(str(fields.get(f"{role}_type")).lower() in ("f8_r", "bf8_r") for role in "ab")
    calls = whole("call_count", fields.get("call_count", 1), most=LARGEST_COUNT)
    return Found(spec_of(call, "fast" if fast else "full"), calls, notes=notes)


def with_types(fields: Fields, dtype: str) -> Fields:
    """`fields`, with the types that `--dtype` means in place of those that they leave open."""
    layer = linear(1, 1, 1, named_recipe(dtype))
    if layer.b.dtype in FOUR_BIT:
        raise InvalidProblem(f"a BLAS call has no {dtype} form; list the shapes as m, n and k, without transposes")
    scales = {"scalea": "scalar", "scaleb": "scalar"} if layer.a_scale and "a_type" not in fields else {}
    return {"precision": layer.a.dtype, "d_type": fields.get("c_type", layer.d.dtype), **scales, **fields}


@functools.lru_cache(4096)
def from_command(arguments: str) -> Found:
    """The problem of the words that follow `hipblaslt-bench`, in lower case."""
    # What follows a pipe has flags of its own, such as the -n of `tail -n 1`.
    words = _SHELL_OPERATOR.split(arguments.partition("#")[0], maxsplit=1)[0]
    flags = _FLAG.findall(words.replace('"', "").replace("'", ""))
    fields = {_SYNONYMS.get(name, name): value or "true" for name, value in flags}
    if not fields or fields.keys() & {"yaml", "h", "help", "version"}:
        raise InvalidProblem("the command names no product of its own")
    if any(re.fullmatch(r"[mnk]\d+", name) for name in fields):
        raise InvalidProblem("a size is joined to its flag; write it as -m 128")
    # The library logs --api_method first and --compute_type after the sizes, strides and types.
    typed_by_hand = "k" in fields and "lda" not in fields
    if arguments.startswith("--api_method") and "compute_type" not in fields and not typed_by_hand:
        raise InvalidProblem("the logged command is cut short")
    count = _COUNT.search(arguments)
    return from_fields(fields | ({"call_count": count[1]} if count else {}))


@functools.lru_cache(4096)
def from_profile_line(mapping: str) -> Found:
    """The problem of one line that HIPBLASLT_LOG_MASK=64 writes, in lower case."""
    return from_fields({name: value for name, value in _PAIR.findall(mapping) if value})


def _flags(spec: GemmSpec) -> list[object] | Refusal:
    call = blas_call(spec)
    if isinstance(call, Refusal):
        return call
    if any(scale and scale.mode not in ("scalar", "vector") for scale in (call.a_scale, call.b_scale)):
        return Refusal("it takes no scales in 128-wide blocks")
    if any(array.alignment < FULL_ALIGNMENT for array in spec.arrays.values()):
        return Refusal("it cannot misalign an array")
    c = call.c or call.d._replace(dtype="float16" if call.d.dtype in FP8 else call.d.dtype)
    matrices = {"a": call.a, "b": call.b, "c": c, "d": call.d}
    flags: list[object] = ["-m", call.d.rows, "-n", call.d.cols, "-k", spec.k]
    flags += ["--transA", "NT"[call.a.transposed], "--transB", "NT"[call.b.transposed]]
    for role, matrix in matrices.items():
        flags += [f"--{role}_type", _TYPE_FLAGS[matrix.dtype], f"--ld{role}", matrix.ld]
        flags += [f"--stride_{role}", matrix.batch_stride] * (call.batch > 1)
    # Without this flag the tool would raise a small batch stride, such as a broadcast's, to the packed size.
    overlapping = any(matrix.batch_stride < matrix.ld * matrix.cols for matrix in matrices.values())
    flags += ["--batch_count", call.batch, *["--any_stride"] * (call.batch > 1 and overlapping)]
    tf32 = spec.precision == "fast" and spec.a.dtype == "float32"
    flags += ["--compute_type", "xf32_r" if tf32 else _TYPE_FLAGS[spec.accumulator]]
    flags += ["--alpha", call.alpha, "--beta", call.beta]
    for name, scale in (("--scaleA", call.a_scale), ("--scaleB", call.b_scale)):
        flags += [name, 1 if scale.mode == "scalar" else 2] if scale else []
    flags += ["--scaleD"] * (call.d_scale_slot is not None)
    flags += ["--bias_vector", "--bias_type", _TYPE_FLAGS[call.bias.dtype]] if call.bias else []
    activation = next(name for name, ours in _ACTIVATIONS.items() if ours == call.activation)
    return flags + ["--activation_type", activation] * bool(call.activation)


def command(entry: Entry) -> str:
    """The command that runs a problem, or a comment on why there is none. No text from the source is in it."""
    flags = _flags(entry.spec)
    if isinstance(flags, Refusal):
        return f"# no command for {entry.spec}: {flags}"
    return shlex.join(["hipblaslt-bench", *map(str, flags)]) + f"  # {entry.count} calls" * (entry.count != 1)
