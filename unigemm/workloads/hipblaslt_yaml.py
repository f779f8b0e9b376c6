"""hipBLASLt's YAML files: tests with lists of values, sequences of layers, and lists of calls."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from unigemm.errors import InvalidProblem
from unigemm.workloads.hipblaslt import from_fields, with_types
from unigemm.workloads.text import MOST_PROBLEMS, blaming, opened, printable, shown, whole_text
from unigemm.workloads.workload import Found, Workload

_LARGEST = 1 << 20  # with its includes
_MOST_INCLUDES = 32
_MOST_KEYS = 1000
_DEEPEST = 8
_INCLUDE = re.compile(r"^include\s*:\s*([^#\s]+).*$", re.MULTILINE)
_DOCUMENT_MARK = re.compile(r"^(---|\.\.\.)[ \t]*$", re.MULTILINE)
# The keys that tell one problem from another. Lists under any other only repeat it.
_DESCRIBING = re.compile(
    r"[mnk]|trans[ab]|ld[a-d]|stride_[a-d]|([a-d]|bias|compute|activation)_type|alpha|beta|(batch|call)_count"
    r"|scale[abd]|bias_vector|grouped_gemm|gradient|scalealpha_vector"
)
_LAYER_KEYS = {f"datatype{role}": f"{role}_type" for role in "abcd"} | {
    "computetype": "compute_type",
    "transposea": "transa",
    "transposeb": "transb",
}

Choices = list[dict[str, Any]]


class _Loader(yaml.SafeLoader):
    """Reads an alias whose anchor is in a missing file as an empty mapping, and remembers its name."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.unresolved: dict[str, None] = {}
        self.lines: dict[int, int] = {}  # where each mapping starts, by its id

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        made = super().construct_object(node, deep)
        if isinstance(made, dict):
            self.lines[id(made)] = node.start_mark.line + 1
        return made

    def compose_node(self, parent: Any, index: Any) -> Any:
        loader: Any = self
        event = loader.peek_event()
        if isinstance(event, yaml.AliasEvent) and event.anchor not in self.anchors:
            self.unresolved[loader.get_event().anchor] = None
            return yaml.MappingNode("tag:yaml.org,2002:map", [], loader.get_mark())
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # a later anchor of the same name takes over, as YAML allows
        return super().compose_node(parent, index)

    def flatten_mapping(self, node: Any) -> None:
        super().flatten_mapping(node)
        if len(node.value) > _MOST_KEYS:  # merges of merges grow exponentially
            raise InvalidProblem(f"line {node.start_mark.line + 1} has a mapping of over {_MOST_KEYS} keys")


def _texts(path: Path, seen: set[Path], workload: Workload) -> Iterator[tuple[Path, str]]:
    """The files that `path` includes, and then itself."""
    seen.add(path.resolve())
    if len(seen) > _MOST_INCLUDES:
        raise InvalidProblem(f"it includes more than {_MOST_INCLUDES} files")
    with opened(path) as file:
        text = whole_text(file, _LARGEST, "a YAML test file")
    for name in _INCLUDE.findall(text):
        included = path.parent / printable(name)[:255]
        if included.suffix not in (".yaml", ".yml") or not included.is_file():
            workload.note([f"the included file {shown(name)} is missing"])
        elif included.resolve() not in seen:
            yield from _texts(included, seen, workload)
    yield path, _DOCUMENT_MARK.sub("", _INCLUDE.sub("", text))


def _load(path: Path, workload: Workload) -> tuple[Any, list[str], dict[int, int]]:
    """The file's own content, the aliases in it that nothing defines, and its mappings' lines."""
    anchors: dict[Any, Any] = {}
    for source, text in _texts(path, set(), workload):
        try:
            loader: Any = _Loader(text)
            loader.anchors = anchors
            # Composing a whole document would forget its anchors, which the next file needs.
            while loader.check_event(yaml.StreamStartEvent, yaml.DocumentStartEvent):
                loader.get_event()
            node = None if loader.check_event(yaml.StreamEndEvent) else loader.compose_node(None, None)
            while loader.check_event():
                loader.get_event()
            content = loader.construct_document(node) if node and source == path else None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InvalidProblem(f"line {line} of {source.name} is not valid YAML: {error.problem}") from None
        except InvalidProblem:
            raise
        except RecursionError:
            raise InvalidProblem(f"{source.name} nests too deeply") from None
        except (yaml.YAMLError, ValueError) as error:
            raise InvalidProblem(f"{source.name} is not valid YAML: {printable(str(error))}") from None
    return content, list(loader.unresolved), loader.lines


class _Expansion:
    """Turns lists of values into every combination, within a budget of work."""

    def __init__(self) -> None:
        self._left = MOST_PROBLEMS

    def _spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise InvalidProblem(f"its lists combine into more than {MOST_PROBLEMS:,} problems; split it")

    def choices(self, key: str, value: Any, depth: int = 0) -> Choices:
        self._spend(1)
        if depth > _DEEPEST:
            raise InvalidProblem("it nests too deeply")
        if isinstance(value, list):
            found = [choice for item in value for choice in self.choices(key, item, depth + 1)]
            return found if any(found) else [{}]
        if not isinstance(value, dict):
            return [{key: value} if _DESCRIBING.fullmatch(key) and value is not None else {}]
        factors = [self.choices(str(name).lower(), inner, depth + 1) for name, inner in value.items()]
        self._spend(math.prod(map(len, factors)))
        return [{name: x for part in parts for name, x in part.items()} for parts in itertools.product(*factors)]


def _layer(layer: dict[str, Any]) -> dict[str, Any]:
    """A layer of a sequence file, in the words of a test."""
    size = layer.get("size")
    if not (isinstance(size, list) and len(size) == 4):
        raise InvalidProblem(f"Size is {shown(size)}; write [m, n, k, batch]")
    renamed = {_LAYER_KEYS.get(name, name): value for name, value in layer.items() if name != "size"}
    epilogue = str(layer.get("epilogue")).lower()
    activation = next((name for name in ("relu", "gelu") if name in epilogue), "none")
    fused = {"bias_vector": "bias" in epilogue, "activation_type": activation}
    return renamed | fused | dict(zip(("m", "n", "k", "batch_count"), size, strict=True))


def _lower_keys(mapping: Any) -> dict[str, Any]:
    if not isinstance(mapping, dict):
        raise InvalidProblem(f"it is {shown(mapping)}, not a mapping")
    return {str(name).lower(): value for name, value in mapping.items()}


def read_yaml(path: Path, dtype: str | None, workload: Workload) -> Iterator[Found]:
    """The problems of a file. `dtype` serves where it gives no types."""
    if not path.is_file():  # its first lines have been read, and a pipe does not give them again
        raise InvalidProblem("YAML cannot be read from a pipe; save it as a file")
    content, unresolved, lines = _load(path, workload)
    sections = {"tests": content} if isinstance(content, list) else _lower_keys(content)
    tests = sections.get("tests") or sections.get("layers")
    if not isinstance(tests, list):
        raise InvalidProblem("it has no list under Tests or Layers")
    workload.note(f"the alias *{printable(name)[:60]} is not defined here, and is left out" for name in unresolved[:9])
    expansion, default = _Expansion(), dtype or "float16"
    for position, given in enumerate(tests, 1):
        line = f"line {lines[id(given)]}, " if isinstance(given, dict) else ""
        with blaming(f"{line}entry {position}"):
            test = _lower_keys(given)
            if str(test.get("layertype", "gemm")).lower() != "gemm":
                workload.note(["layers that are not GEMM are left out"])
                continue
            name = test.get("name")
            for fields in expansion.choices("", _layer(test) if "layertype" in test else test):
                if unresolved and not fields.keys() >= set("mnk"):
                    raise InvalidProblem("its sizes are behind an alias; put the included files where it names them")
                if untyped := "a_type" not in fields:
                    workload.note([f"where no types are given, {default} is assumed; --dtype names another"])
                found = from_fields(with_types(fields, default) if untyped else fields, default)
                yield found._replace(label=name if isinstance(name, str) else "")
