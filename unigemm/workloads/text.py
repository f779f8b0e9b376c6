"""Lines, cells and numbers, as people's files hold them."""

import csv
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeVar

from unigemm.errors import InvalidProblem

LONGEST_LINE = 1 << 16
LARGEST_SIZE = 2**31 - 1  # that BLAS libraries take
LARGEST_COUNT = 2**53
MOST_PROBLEMS = 200_000
_LARGEST_JSON = 64 << 20
_DELIMITERS = ",;\t|"
# Three zeros after a point or a comma may be a thousand.
_WHOLE = re.compile(r"\+?(\d{1,19}|\d{1,3}(?:[ _'\u00a0\u202f]\d{3}){1,5})(?:[.,](?!000$)0+)?", re.ASCII)
_SCIENTIFIC = re.compile(r"(\d)[.,]?(\d*)[eE]\+?(\d{1,2})", re.ASCII)
_BEFORE_ITEM = re.compile(r"\s*[\[,]\s*")

T = TypeVar("T")


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """A text file. Logs hold stray bytes, which spoil only their own line."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            yield file
    except OSError as error:
        raise InvalidProblem(f"{path} cannot be read: {error.strerror}") from error


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Puts `place` in front of any complaint from within the block."""
    try:
        yield
    except InvalidProblem as error:
        raise InvalidProblem(f"{place}: {error}") from None


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str | None]]:
    """The lines that are not blank, stripped. One that is too long to hold a product comes as None."""
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
        if len(line) == LONGEST_LINE and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = file.readline(LONGEST_LINE)
            yield number, None
        elif line.strip(_DELIMITERS + ' \n"'):
            yield number, line.strip(" \n\ufeff")


def whole_text(file: TextIO, most: int, kind: str) -> str:
    """The rest of a file that has to be read in one piece."""
    text = file.read(most + 1)
    if len(text) > most:
        raise InvalidProblem(f"it is over {most >> 20} MiB, too large for {kind}; split it")
    return text


def json_text(file: TextIO) -> str:
    return whole_text(file, _LARGEST_JSON, "JSON")


def load_json(file: TextIO) -> Any:
    """The JSON value in a file."""
    return parse_json(json_text(file))


def item_lines(text: str) -> Iterator[int]:
    """The line on which each item of a valid JSON list starts."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while gap := _BEFORE_ITEM.match(text, end):
        line += text.count("\n", start, gap.end())
        yield line
        start, end = gap.end(), decoder.raw_decode(text, gap.end())[1]


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidProblem(f"line {error.lineno} is not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise InvalidProblem("it nests too deeply, or holds a number of thousands of digits") from None


def delimiter_of(line: str) -> str:
    return max(_DELIMITERS, key=line.count)


def cells(line: str, delimiter: str | None = None) -> list[str]:
    """The cells of one row."""
    row = next(csv.reader([line], delimiter=delimiter or delimiter_of(line), skipinitialspace=True))
    return [cell.strip() for cell in row]


def shown(value: object) -> str:
    """A value from a file, short and harmless enough for a message."""
    if isinstance(value, list | dict):
        return f"a {type(value).__name__}"
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def printable(text: str) -> str:
    """`text` on one line, with nothing that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def whole(name: str, value: object, least: int = 0, most: int = LARGEST_SIZE) -> int:
    """A whole number, from text or from JSON."""
    text = str(value).strip() if isinstance(value, str | int | float) else ""
    # A spreadsheet shows 12288 as 1.23E+04, so an exponent counts only with every digit beside it.
    if (scientific := _SCIENTIFIC.fullmatch(text)) and len(scientific[2]) == int(scientific[3]):
        text = scientific[1] + scientific[2]
    match = _WHOLE.fullmatch(text)
    number = int(re.sub(r"\D", "", match[1])) if match else None
    if number is None or not least <= number <= most:
        raise InvalidProblem(f"{name} is {shown(value)}; write a whole number from {least} to {most}, in digits only")
    return number


def real(name: str, value: object) -> float:
    """A finite number, with a decimal point or a decimal comma."""
    try:
        number = float(str(value).replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InvalidProblem(f"{name} is {shown(value)}; write a finite number")
    return number


def microseconds(name: str, value: object, unit_us: float = 1) -> float:
    """The time of one call. Tools write 0 or less where they have none."""
    time_us = real(name, value) * unit_us
    if time_us > 0 and not 1e-6 <= time_us <= 1e12:
        raise InvalidProblem(f"{name} is {shown(value)}, which no call takes")
    return time_us


def one_of(name: str, value: object, meanings: Mapping[str, T]) -> T:
    """What a word means, in any letter case."""
    word = str(value).lower()
    if word not in meanings:
        raise InvalidProblem(f"{name} is {shown(value)}; unigemm reads {', '.join(filter(None, meanings))}")
    return meanings[word]


def truth(name: str, value: object) -> bool:
    yes, no = ("true", "1", "yes"), ("false", "0", "no")
    return one_of(name, value, dict.fromkeys(yes, True) | dict.fromkeys(no, False))
