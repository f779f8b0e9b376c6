"""The gemm_config.in of FasterTransformer and rtp-llm."""

import re
from pathlib import Path
from typing import NamedTuple

from unigemm.errors import InvalidProblem
from unigemm.spec import GemmSpec
from unigemm.workloads.hipblaslt import from_fields
from unigemm.workloads.recipes import E4M3
from unigemm.workloads.text import blaming, numbered_lines, one_of, opened, real, shown, whole

NOTE = "gemm_config.in records neither transposes nor calls, so no transpose is assumed and each problem counts once"
ROW = re.compile(r"^[\"\s]*\d[\d\s,;\"]*###")
_NUMBER_FIRST = re.compile(r"[\"\s]*\d")
_TYPES = {
    "0": ("float32", "float32"),
    "1": ("float16", "float16"),
    "2": ("bfloat16", "bfloat16"),
    "3": ("int8", "int32"),
    "4": (E4M3, "bfloat16"),
}


class Algorithm(NamedTuple):
    """The cuBLASLt configuration that a row names. With `stages` of -1, `algo_id` is one of cublasGemmEx's."""

    algo_id: int
    custom_option: int
    tile: int
    split_k: int
    swizzle: int
    reduction_scheme: int
    workspace_bytes: int
    stages: int


class ConfigRow(NamedTuple):
    """One row of the file."""

    spec: GemmSpec
    algorithm: Algorithm
    more_columns: tuple[int, ...]  # that builds on cuBLAS 11.11 put before the time
    time_ms: float


def config_row(line: str) -> ConfigRow:
    """The row in a line that matches ROW."""
    model, columns = (re.findall(r'[^\s;"]+' if ";" in line else r'[^\s,"]+', part) for part in line.split("###", 1))
    if not 13 <= len(columns) <= 16:
        raise InvalidProblem(f"it has {len(columns)} columns after ###, where gemm_config.in has 13 to 16")
    if wrong := [text for text in columns[4:-1] if not re.fullmatch(r"-?\d{1,19}", text)]:
        raise InvalidProblem(f"a column of the algorithm is {shown(wrong[0])}, not a whole number")
    operands, result = one_of("dataType", model[-1], _TYPES)
    # The file calls the first size n and the second m: they are the BLAS call's m and n.
    batch, m, n, k = map(whole, ("batchCount", "n", "m", "k"), columns)
    spec = from_fields({"batch_count": batch, "m": m, "n": n, "k": k, "d_type": result}, operands).spec
    numbers = tuple(map(int, columns[4:-1]))
    return ConfigRow(spec, Algorithm(*numbers[:8]), numbers[8:], real("the time", columns[-1]))


def read_gemm_config(path: Path) -> list[ConfigRow]:
    """Every row of a file. A line that starts with a number must be one."""
    rows = []
    with opened(path) as file:
        for number, line in numbered_lines(file):
            with blaming(f"{path}, line {number}"):
                if line is None or (_NUMBER_FIRST.match(line) and not ROW.match(line)):
                    raise InvalidProblem("it is no row of a gemm_config.in, which has numbers, ### and more numbers")
                if ROW.match(line):
                    rows.append(config_row(line))
    return rows
