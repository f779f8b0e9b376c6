"""Reads a file line by line. Each line is known by itself, so a log may hold anything else between its products."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from unigemm.errors import InvalidProblem
from unigemm.spec import GemmSpec
from unigemm.workloads import gemm_config, hipblaslt, traces, tunableop
from unigemm.workloads.listed import from_text
from unigemm.workloads.tables import Table
from unigemm.workloads.text import LONGEST_LINE, blaming, cells
from unigemm.workloads.workload import DEVICE, Found, Workload

_NO_PRODUCT = "no product"
_TRACE = re.compile(r"\[trace\]\[\w*matmul\]")
_COMMAND = re.compile(r"hipblaslt-bench(?:\.exe)?[\"']?\s+(?=[\"']?-)")
_PROFILE = re.compile(r"-\s*\{(?=.*\bfunction\s*:\s*[\"']?matmul)")
_YAML = re.compile(r"(tests|layers)\s*:\s*\[\s*([{*#]|$)|(-\s+)?function\s*:\s*matmul$")
_YAML_KEY = re.compile(r"(tests|layers)\s*:\s*(#.*)?$")
_YAML_ITEM = re.compile(r"-\s*([{*&<#]|[\"']?\w+[\"']?\s*:|$)")
_CARD = re.compile(r"Device ID \d+ : (.+?)(?: gfx\S*)?$")
_SPEC = re.compile(r"m=\d+ n=\d+ k=\d+( |$)")


class LineReader:
    """Holds what earlier lines have said of later ones."""

    def __init__(self, path: Path, dtype: str | None, workload: Workload) -> None:
        self.path, self.dtype, self.workload = path, dtype, workload
        self._table: Table | None = None
        self._tuned: set[GemmSpec] = set()

    def read(self, lines: Iterable[tuple[int, str | None]]) -> Iterator[Found]:
        """Every problem. A log's damaged line is skipped and counted, but a fault in a table is an error."""
        workload, previous = self.workload, ""
        for number, line in _continued(lines):
            if line is None:
                workload.skip(number, f"over {LONGEST_LINE:,} characters")
                continue
            lower = line.lower()
            if not workload.entries and _starts_yaml(previous, lower):
                from unigemm.workloads.hipblaslt_yaml import read_yaml

                workload.skipped.clear()
                yield from read_yaml(self.path, self.dtype, workload)
                return
            previous = previous if lower.startswith("#") else lower
            try:
                found = self._logged(line, lower)
            except InvalidProblem as error:
                workload.skip(number, str(error))
                continue
            if found is None:
                with blaming(f"line {number}"):
                    found = self._listed(number, line)
            if isinstance(found, Found):
                yield found

    def _logged(self, line: str, lower: str) -> Found | bool | None:
        """The problem that a program wrote in a line, True for a line that says something else of use, or None."""
        if "desc=[" in lower:
            if not _TRACE.search(lower):
                raise InvalidProblem("not a Trace line of a product, so it would count a call twice")
            return traces.from_trace(lower)
        if "hipblaslt-bench" in lower and not lower.startswith("#") and (command := _COMMAND.search(lower)):
            if _COMMAND.search(lower, command.end()):
                raise InvalidProblem("it holds several commands; put each on a line of its own")
            return hipblaslt.from_command(lower[command.end() :])
        if "function" in lower and (profile := _PROFILE.search(lower)):
            if "}" not in lower:
                raise InvalidProblem("the line is cut short")
            return hipblaslt.from_profile_line(lower[profile.end() :])
        if "tunableop_" in lower and not lower.startswith("#"):
            return tunableop.from_row(cells(line))
        if "validator" in lower[:10] and len(row := cells(line)) > 2 and len(self.workload.versions) < 20:
            self.workload.versions[row[1].upper()] = row[2]
            return True
        if card := _CARD.match(line):  # hipblaslt-bench lists every card of its machine, and uses the first
            self.workload.versions.setdefault(DEVICE, card[1])
            return True
        if "###" in lower and gemm_config.ROW.match(lower):
            spec = gemm_config.config_row(line).spec
            if spec in self._tuned:
                raise InvalidProblem("an earlier row has the same problem")
            self._tuned.add(spec)
            return Found(spec, notes=(gemm_config.NOTE,))
        return True if "### batchcount" in lower else None

    def _listed(self, number: int, line: str) -> Found | None:
        """The problem in a row of a table or in a spec's own text."""
        if _SPEC.match(line) and not self._table:
            return from_text(line)
        if table := Table.from_header(line, self.dtype):
            self._table = table
            return None
        found = self._table.row(line) if self._table else None
        if found is None:
            self.workload.skip(number, _NO_PRODUCT)
        return found


def _starts_yaml(previous: str, line: str) -> bool:
    """Whether a line shows that its file must be read whole, as YAML. "Layers:" alone may be a title."""
    wrapped = line.startswith("- {") and line.endswith(",")
    return wrapped or bool(_YAML.match(line) or (_YAML_KEY.match(previous) and _YAML_ITEM.match(line)))


def _continued(lines: Iterable[tuple[int, str | None]]) -> Iterator[tuple[int, str | None]]:
    """Joins the lines of a hipblaslt-bench command that a script has broken with backslashes."""
    start, head = 0, ""
    for number, line in lines:
        if line and line.endswith("\\") and (head or "hipblaslt-bench" in line) and len(head) < LONGEST_LINE:
            start, head = start or number, head + line[:-1] + " "
        else:
            yield start or number, line and head + line
            start, head = 0, ""
    if head:
        yield start, head
