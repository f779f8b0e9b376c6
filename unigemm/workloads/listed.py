"""unigemm's own lists of specs."""

from collections.abc import Iterable, Iterator
from typing import Any

from unigemm.errors import InvalidProblem
from unigemm.spec import GemmSpec
from unigemm.workloads.text import LARGEST_COUNT, LARGEST_SIZE, MOST_PROBLEMS, blaming, shown, whole
from unigemm.workloads.workload import Found

_NOT_OF_THE_SPEC = ("count", "label", "porting")
_LONGEST_SPEC = 2000


def _within_reason(spec: GemmSpec) -> GemmSpec:
    for name in ("m", "n", "k", "batch"):
        whole(name, min(getattr(spec, name), 10 * LARGEST_SIZE))
    return spec


def checked_spec(fields: Any) -> GemmSpec:
    """The spec of a JSON form that anyone may have written."""
    if not isinstance(fields, dict):
        raise InvalidProblem(f'it is {shown(fields)}; write a spec, such as {{"m": 16, "n": 64, "k": 128}}')
    if len(repr(fields)) > _LONGEST_SPEC:
        raise InvalidProblem(f"it has over {_LONGEST_SPEC} characters, which no spec has")
    sizes = {name: whole(name, fields.get(name)) for name in "mnk"}
    if not isinstance(fields.get("batch", []), list):
        sizes["batch"] = whole("batch", fields["batch"])
    return _within_reason(GemmSpec.from_dict(fields | sizes)).replace(packing=None)


def from_text(line: str) -> Found:
    """A spec in its one-line form, perhaps with `count=`."""
    words = line[:_LONGEST_SPEC].split()
    counts = [whole("count", word[6:], most=LARGEST_COUNT) for word in words if word.startswith("count=")]
    spec = GemmSpec.parse(" ".join(word for word in words if not word.startswith("count=")))
    return Found(_within_reason(spec), counts[-1] if counts else 1)


def from_list(items: list[Any], lines: Iterable[int]) -> Iterator[Found]:
    """The problems of what `unigemm workload --json` prints, whose items start on these lines."""
    if len(items) > MOST_PROBLEMS:
        raise InvalidProblem(f"it lists more than {MOST_PROBLEMS:,} problems; split it")
    for position, (item, line) in enumerate(zip(items, lines, strict=False), 1):
        with blaming(f"line {line}, entry {position}"):
            if isinstance(item, str):
                yield from_text(item)
                continue
            fields = {name.lower(): value for name, value in item.items()} if isinstance(item, dict) else item
            extras = {name: fields.pop(name) for name in _NOT_OF_THE_SPEC if isinstance(item, dict) and name in fields}
            count, label = whole("count", extras.get("count", 1), most=LARGEST_COUNT), extras.get("label")
            yield Found(checked_spec(fields), count, label if isinstance(label, str) else "")
