"""Tables with columns m, n and k: lists of shapes, and the output of hipblaslt-bench."""

import re
from typing import Any

from unigemm.errors import InvalidProblem
from unigemm.workloads.hipblaslt import from_fields, with_types
from unigemm.workloads.recipes import DEFAULT_DTYPE, DTYPE_NAMES, linear, named_recipe
from unigemm.workloads.text import LARGEST_COUNT, cells, delimiter_of, microseconds, one_of, real, truth, whole
from unigemm.workloads.workload import ForeignTiming, Found

TOOL = "hipblaslt-bench"
_SYNONYMS = {
    synonym: name
    for name, synonyms in {
        "batch_count": "batch batchcount batch_size",
        "call_count": "count calls",
        "label": "name layer set",
        "dtype": "type data_type",
        "a_type": "a_dtype",
        "b_type": "b_dtype",
        "d_type": "out_dtype d_dtype",
        "transa": "a_t trans_a",
        "transb": "b_t trans_b",
        "bias_vector": "bias",
        "activation_type": "activation",
    }.items()
    for synonym in synonyms.split()
}
_ROW_MAJOR = {*"mnk", *_SYNONYMS.values()}
_HAS_K = re.compile(r"(?<![a-z0-9])k(?![a-z0-9])")
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?")
_COLUMN_MAJOR_NOTE = "the table has transposes, so it is read as column-major: its m is our n"


def _column(title: str) -> str:
    """A title as the name of a field, without hipblaslt-bench's prefix, a comment sign or a remark in brackets."""
    name = re.sub(r"[\s-]+", "_", re.sub(r"^.*\[\d+\]:|^#|\(.*", "", title.lower()).strip())
    return _SYNONYMS.get(name, name)


class Table:
    """The rows that follow one header."""

    def __init__(self, columns: list[str], delimiter: str, dtype: str | None) -> None:
        self.columns, self.delimiter, self.dtype = columns, delimiter, dtype
        self.column_major = "transa" in columns or "transb" in columns
        if repeated := [name for name in sorted(_ROW_MAJOR - {"label"}) if columns.count(name) > 1]:
            raise InvalidProblem(f"the header has two columns for {repeated[0]}; keep one")
        unused = [name for name in columns if name and name not in _ROW_MAJOR and not self.column_major]
        self.notes = (_COLUMN_MAJOR_NOTE,) * self.column_major
        self.notes += (f"columns that are not used: {', '.join(unused)[:200]}",) * bool(unused)

    @classmethod
    def from_header(cls, line: str, dtype: str | None) -> "Table | None":
        """The table that starts with `line`, if that is a header."""
        if not _HAS_K.search(line.lower()):
            return None
        delimiter = delimiter_of(line) if delimiter_of(line) in line else " "
        columns = [_column(title) for title in cells(line, delimiter)]
        return cls(columns, delimiter, dtype) if set("mnk") <= set(columns) else None

    def row(self, line: str) -> Found | None:
        """The problem in a line, or None if the line has no number where the sizes belong, or holds totals."""
        values = cells(line, self.delimiter)
        fields: dict[str, Any] = {name: value for name, value in zip(self.columns, values, strict=False) if value}
        if line.startswith("#") or not any(re.fullmatch(r"[-+\d][\d\s.,eE+']*", fields.get(x, "")) for x in "mnk"):
            return None
        if any(_TOTAL.fullmatch(value.lower()) for value in values):
            return None
        # A person may leave out empty cells at the end. A program's row of timings lacks some only if it was cut.
        cut_short = self.column_major and "us" in self.columns[len(values) :]
        if cut_short or any(values[len(self.columns) :]):
            raise InvalidProblem(f"it has {len(values)} cells, but the header has {len(self.columns)}")
        if missing := [name for name in "mnk" if name not in fields]:
            raise InvalidProblem(f"{missing[0]} is empty")
        stated = fields.get("dtype") or (fields.get("precision") if self.column_major else None)
        notes, dtype = self.notes, stated or self.dtype or fields.get("a_type")
        if not dtype:
            dtype = DEFAULT_DTYPE
            notes += (f"the table gives no types, so {DEFAULT_DTYPE} is assumed; --dtype names another",)
        found = _blas_row(fields, dtype) if self.column_major else _linear_row(fields, dtype)
        return found._replace(label=fields.get("label", ""), notes=notes + found.notes)


def _blas_row(fields: dict[str, Any], dtype: str) -> Found:
    found = from_fields(fields if fields.keys() >= {"a_type", "b_type", "d_type"} else with_types(fields, dtype))
    if "us" not in fields or (time_us := microseconds("us", fields["us"])) <= 0:
        return found
    error = real("norm_error", fields["norm_error"]) if "norm_error" in fields else None
    return found._replace(timing=ForeignTiming(TOOL, time_us, fields.get("kernel_name", ""), error))


def _linear_row(fields: dict[str, Any], dtype: str) -> Found:
    types = {
        role: one_of(f"the dtype of {role}", fields[f"{role}_type"], DTYPE_NAMES)
        for role in "abd"
        if f"{role}_type" in fields
    }
    recipe = types if "a" in types else named_recipe(dtype) | types
    m, n, k = (whole(name, fields[name]) for name in "mnk")
    more: dict[str, Any] = {"batch": whole("batch", fields.get("batch_count", 1))}
    if truth("bias", fields.get("bias_vector", False)):
        more["bias"] = linear(m, n, k, recipe).d.dtype
    if (activation := fields.get("activation_type", "none").lower()) != "none":
        more["activation"] = activation
    return Found(linear(m, n, k, recipe, **more), whole("count", fields.get("call_count", 1), most=LARGEST_COUNT))
