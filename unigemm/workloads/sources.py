"""Reads any source of problems, which it knows by its content."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from unigemm.errors import InvalidProblem
from unigemm.workloads.listed import from_list
from unigemm.workloads.logs import LineReader
from unigemm.workloads.model_types import ModelTypes, section
from unigemm.workloads.models import model_problems
from unigemm.workloads.recipes import named_recipe
from unigemm.workloads.suites import DEFAULT_TOKENS, SUITES, suite
from unigemm.workloads.text import (
    MOST_PROBLEMS,
    blaming,
    item_lines,
    json_text,
    numbered_lines,
    opened,
    parse_json,
    printable,
)
from unigemm.workloads.workload import Found, Workload

_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*["}]|\[\s*[\[\]{"])')
_LONGEST_LABEL = 100


class Choices(NamedTuple):
    """What a source leaves open."""

    tokens: Sequence[int] = ()  # of a model or a suite; by default its own
    tensor_parallel: int = 1
    dtype: str | None = None  # of a model, a suite, or a list without types


def holds_json(file: Any) -> bool:
    """Whether an open text file starts as JSON does. Nothing is consumed, so it may be a pipe."""
    return bool(_JSON_START.match(file.buffer.peek(io.DEFAULT_BUFFER_SIZE)))


def _listed_in(content: Any, text: str) -> Iterator[Found] | None:
    """The problems of a JSON value, unless it is a model's config."""
    if isinstance(content, list):
        return from_list(content, item_lines(text))
    if "unigemm_results" in content:
        from unigemm.benching.results import Results

        return (Found(row.spec, row.count, row.label) for row in Results.from_json(content).rows.values())
    return from_list([content], [1]) if {"m", "n", "k"} <= content.keys() else None


def _of_model(content: dict[str, Any], path: Path, choices: Choices) -> Iterator[Found]:
    config = content | section(content, "text_config")
    types = ModelTypes(config, path, choices.dtype)
    return model_problems(config, types, choices.tokens or DEFAULT_TOKENS, choices.tensor_parallel)


def _gathered(problems: Iterable[Found], workload: Workload) -> Workload:
    for found in problems:
        workload.take(found._replace(label=printable(found.label[:_LONGEST_LABEL])) if found.label else found)
        if len(workload.entries) > MOST_PROBLEMS:
            raise InvalidProblem(f"it has more than {MOST_PROBLEMS:,} distinct problems; split it")
    if not workload.entries:
        advice = "a table needs a header with m, n and k, and any file must be saved as UTF-8"
        raise InvalidProblem("; ".join(["it holds no product that unigemm reads", *workload.skips()[:3], advice]))
    return workload


def read_lines(file: TextIO, path: Path, dtype: str | None = None) -> Workload:
    """The workload in an open file that is not JSON."""
    workload = Workload()
    return _gathered(LineReader(path, dtype, workload).read(numbered_lines(file)), workload)


def read_workload(source: str | os.PathLike[str], choices: Choices = Choices()) -> Workload:  # noqa: B008
    """The workload in a file, in a model's folder, or of a built-in suite."""
    recipe = named_recipe(choices.dtype) if choices.dtype else None
    if source in SUITES and not os.path.isfile(source):
        return _gathered(suite(str(source), *choices), Workload())
    if not os.path.exists(source):
        raise InvalidProblem(f"there is no file {source}; name one, or one of the suites {', '.join(SUITES)}")
    path = Path(source, "config.json") if os.path.isdir(source) else Path(source)
    with opened(path) as file, blaming(path):
        listed = None
        if holds_json(file):
            content = parse_json(text := json_text(file))
            if (listed := _listed_in(content, text)) is None:
                return _gathered(_of_model(content, path, choices), Workload())
        if choices.tokens or choices.tensor_parallel != 1:
            raise InvalidProblem("it is no model's config, so its sizes are fixed; leave out --tokens and --tp")
        workload = _gathered(listed, Workload()) if listed else read_lines(file, path, choices.dtype)
    if recipe and any(spec.b.dtype != recipe.get("b", recipe["a"]) for spec in workload.entries):
        workload.note(["--dtype is not used where the source gives its own types"])
    return workload
